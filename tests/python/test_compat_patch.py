"""longwave.compat beside FLA, as far as that goes without running FLA's kernels."""

import importlib
import inspect
import sys
import types
import warnings

import pytest
import reference
import torch
from comba_cases import assert_results_accurate, states_for
from compat_cases import BASED_NAMES, COMBA_NAMES, DELTA_NAMES, LATER_KEYWORDS, layer_arguments
from reference import inputs
from reference.accuracy import assert_accurate
from torch.testing import assert_close

from longwave import compat

pytest.importorskip("fla.models")

import fla
from fla.models.utils import Cache
from fla.ops.based.naive import naive_parallel_based
from fla.ops.gated_delta_rule import naive_recurrent_gated_delta_rule

NAMES = COMBA_NAMES + DELTA_NAMES + BASED_NAMES


def bindings():
    """Every name in FLA for one of the functions, whether FLA's or a stand-in."""
    modules = {n: m for n, m in sys.modules.items() if n.startswith("fla.")}
    return {
        f"{module_name}.{name}": value
        for module_name, module in modules.items()
        for name, value in vars(module).items()
        if inspect.isfunction(value) and value.__name__ in NAMES
    }


def is_ours(function):
    return function.__module__.startswith("longwave.")


@pytest.mark.parametrize("name", NAMES)
def test_signatures_are_flas(name):
    """The named parameters are those of FLA 0.5.2. Later ones are taken by keyword."""

    def parameters(module):
        named = inspect.signature(getattr(module, name)).parameters.values()
        other = {"kwargs", "head_first", *LATER_KEYWORDS}
        return [(x.name, x.kind, x.default) for x in named if x.name not in other]

    want = parameters(fla.ops)
    assert parameters(compat) == want
    with compat.patch():
        assert parameters(fla.ops) == want


def test_results_are_those_of_flas_definitions():
    args = q, k, v, _, beta, g = inputs.comba(2, 40, 2, 32, 64, dtype=torch.float32)
    options = {"beta": beta, "g": g, "initial_state": states_for(args), "output_final_state": True}
    want = naive_recurrent_gated_delta_rule(q, k, v, **options)
    assert_results_accurate(compat.chunk_gated_delta_rule(q, k, v, **options), want)

    args = inputs.based(2, 40, 40, 16, 64, dtype=torch.float32)
    assert_accurate(
        compat.parallel_based(*args, head_first=True), naive_parallel_based(*args), 1e-4
    )


def test_a_patch_replaces_every_name_until_the_block_ends():
    before = bindings()
    assert {"fla.layers.comba.chunk_comba", "fla.ops.chunk_gdn"} <= before.keys()
    assert not any(map(is_ours, before.values()))
    with compat.patch():
        assert all(map(is_ours, bindings().values()))
    assert bindings() == before


def test_a_module_imported_under_the_patch_is_restored_too():
    name = "fla.ops.gated_delta_product.chunk_ref"
    sys.modules.pop(name, None)
    with compat.patch():
        module = importlib.import_module(name)
        assert is_ours(module.chunk_gated_delta_rule)
    assert not is_ours(module.chunk_gated_delta_rule)


@pytest.mark.parametrize("order", [1, -1])
def test_the_last_undo_restores_fla(order):
    before = bindings()
    first, last = [compat.patch(), compat.patch()][::order]
    first.undo()
    first.undo()
    assert all(map(is_ours, bindings().values()))
    last.undo()
    assert bindings() == before


@pytest.mark.parametrize("imported", ["before", "under"])
def test_a_patch_reaches_transformers_and_leaves_it_again(imported, monkeypatch):
    name = "transformers.models.qwen3_next.modeling_qwen3_next"
    monkeypatch.delitem(sys.modules, name, raising=False)
    if imported == "before":
        importlib.import_module(name)
    q, k, v, _, beta, g = inputs.comba(1, 5, 2, 16, 16)
    want, _ = compat.chunk_gated_delta_rule(q, k, v, g, beta)
    with compat.patch(fallback=False):
        module = importlib.import_module(name)
        functions = module.torch_chunk_gated_delta_rule, module.torch_recurrent_gated_delta_rule
        for function in functions:
            assert torch.equal(function(q, k, v, g=g, beta=beta, use_cache=True)[0], want)
    # Where the `kernels` package is installed, a Module stands around each function.
    closures = [inspect.getclosurevars(getattr(type(x), "forward", x)).nonlocals for x in functions]
    closures = [inspect.getclosurevars(x["func"]).nonlocals if "func" in x else x for x in closures]
    held = [x["implementation"] for x in closures]
    assert held == [fla.ops.chunk_gated_delta_rule, fla.ops.fused_recurrent_gated_delta_rule]
    assert not any(map(is_ours, held))


def test_a_strict_patch_names_the_modules_that_keep_flas_functions(monkeypatch):
    module = types.ModuleType("my_model")
    module.delta = fla.ops.chunk_gated_delta_rule
    monkeypatch.setitem(sys.modules, "my_model", module)
    with pytest.warns(RuntimeWarning, match=r"my_model\.delta"), compat.patch(fallback=False):
        assert not is_ours(module.delta)


@pytest.fixture
def wide_call(monkeypatch):
    """A call past the limits. FLA's kernel, which needs a GPU, is made to return ("o", "state")."""
    module = sys.modules["fla.ops.comba.fused_recurrent"]
    monkeypatch.setattr(module, "fused_recurrent_comba_fwd", lambda **_: ("o", "state"))
    return inputs.comba(1, 2, 1, 16, 520)._asdict()


def test_what_longwave_lacks_goes_to_fla_with_a_warning(wide_call):
    with compat.patch(), pytest.warns(RuntimeWarning, match="fused_recurrent_comba to FLA. v: "):
        assert fla.ops.fused_recurrent_comba(**wide_call) == ("o", "state")


def test_the_latest_patch_can_forbid_that(wide_call):
    with compat.patch():
        with compat.patch(fallback=False), pytest.raises(ValueError, match="V of at most 512"):
            fla.ops.fused_recurrent_comba(**wide_call)
        with pytest.warns(RuntimeWarning):
            fla.ops.fused_recurrent_comba(**wide_call)


def test_a_mistake_is_not_left_to_fla(wide_call):
    with compat.patch(), pytest.raises(ValueError, match=r"^v: expected"):
        fla.ops.fused_recurrent_comba(**wide_call | {"v": torch.zeros(1, 3, 1, 16)})


def test_a_function_kept_from_a_patch_is_flas_after_it(wide_call):
    with compat.patch(fallback=False):
        kept = fla.ops.fused_recurrent_comba
    assert kept(**wide_call) == ("o", "state")


def test_a_patched_function_compiles_as_one_graph():
    arguments = layer_arguments("chunk_gated_delta_rule", 70)
    with compat.patch():
        compiled = torch.compile(
            lambda: fla.ops.chunk_gdn(**arguments), fullgraph=True, backend="aot_eager"
        )
        assert all(map(torch.equal, compiled(), compat.chunk_gated_delta_rule(**arguments)))


@pytest.mark.filterwarnings("ignore:The correction_factor")
@pytest.mark.parametrize("kind", ["Comba", "GatedDeltaNet"])
@pytest.mark.parametrize("masked", [False, True], ids=["dense", "masked"])
@torch.no_grad()
def test_flas_layers_decode_what_they_prefill(kind, masked):
    """On the CPU, where none of FLA's own kernels could run."""
    torch.manual_seed(0)
    layer = getattr(fla.layers, kind)(hidden_size=32, head_dim=16, num_heads=2, layer_idx=0).eval()
    x, cache = torch.randn(2, 73, 32), Cache()
    mask = torch.ones(2, 73, dtype=torch.long) if masked else None
    with compat.patch(fallback=False):
        whole = layer(x)[0]
        parts = [layer(part, mask, cache, use_cache=True)[0] for part in x.split([2, 68, 2, 1], 1)]
    assert_accurate(torch.cat(parts, 1)[:, :, None], whole[:, :, None], 1e-4)


def test_flas_convolution_and_norm_compute_their_definitions():
    torch.manual_seed(0)
    x, gate = torch.randn(2, 1, 9, 8)
    bounds = torch.tensor([0, 2, 9])
    convolution = fla.modules.ShortConvolution(8, 4, bias=True)
    norm = fla.modules.FusedRMSNormGated(8, activation="sigmoid", eps=0.1)
    with compat.patch():
        y, state = convolution(x, output_final_state=True, cu_seqlens=bounds)
        normed = norm(x, gate)
    want = reference.short_conv(x, convolution.weight[:, 0], convolution.bias, cu_seqlens=bounds)
    assert_close(y, want.float())
    assert_close(state.mT, torch.stack([torch.cat([0 * x[0, :2], x[0, :2]]), x[0, 5:]]))
    assert_close(normed, torch.rms_norm(x, (8,), norm.weight, 0.1) * gate.sigmoid())


def test_a_norm_that_longwave_lacks_goes_to_fla_without_a_word(monkeypatch):
    norm, x = fla.modules.FusedRMSNormGated(8), torch.ones(2, 8)
    module = sys.modules[type(norm).__module__]
    monkeypatch.setattr(module.LayerNormGatedFunction, "apply", lambda *_: "FLA's")
    with compat.patch(fallback=False), warnings.catch_warnings(action="error"):
        assert norm(x, x, residual=x) == "FLA's"
