"""The functions of longwave.compat that have FLA's names. Nothing here needs FLA."""

import subprocess
import sys
from functools import partial

import pytest
import reference
import torch
from comba_cases import assert_results_accurate, every_dtype, states_for
from compat_cases import (
    BASED_NAMES,
    COMBA_NAMES,
    DELTA_NAMES,
    LATER_KEYWORDS,
    every_recurrence,
    exact,
    layer_arguments,
)
from reference import inputs
from reference.accuracy import BASED_LIMITS, COMBA_LIMITS, assert_accurate, relative_error
from torch.overrides import TorchFunctionMode

import longwave
from longwave import compat

decoding_and_prefill = pytest.mark.parametrize("length", [1, 70])


def call(name, arguments):
    return getattr(compat, name)(**arguments)


def check(name, arguments, limit=None):
    got = call(name, arguments)
    assert_results_accurate(got, exact(name)(**arguments), limit)
    return got


def floats(arguments):
    return {n: x for n, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()}


def test_importing_longwave_leaves_fla_alone():
    script = "import sys, longwave; longwave.compat.patch; sys.exit('fla' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@every_recurrence
@every_dtype
@pytest.mark.parametrize(
    ("length", "bounds"), [(1, None), (5, None), (70, None), (3, [0, 2, 2, 3]), (90, [0, 70, 90])]
)
def test_takes_what_a_layer_passes_and_changes_none_of_it(name, length, bounds, dtype, device):
    arguments = layer_arguments(name, length, bounds=bounds, dtype=dtype, device=device)
    before = {n: x.clone() for n, x in floats(arguments).items()}
    o, final_state = check(name, arguments)
    assert o.dtype == dtype
    assert final_state.is_contiguous()
    assert all(torch.equal(arguments[n], x) for n, x in before.items())


@pytest.mark.parametrize("name", DELTA_NAMES)
@decoding_and_prefill
@pytest.mark.parametrize(
    "change",
    [{"dt_bias": None}, {"allow_neg_eigval": False}, {"initial_state": None}, {"scale": 0.3}],
    ids=str,
)
def test_options_of_the_delta_rule_are_independent(name, length, change):
    check(name, layer_arguments(name, length, dtype=torch.float32) | change)


@decoding_and_prefill
def test_positional_arguments_come_in_flas_orders(length):
    args = q, k, v, p, beta, g = inputs.comba(2, length, 2, 32, 32, dtype=torch.float32)
    rest = _, state, _ = (0.3, states_for(args), True)
    shared = {"scale": 0.3, "initial_state": state, "output_final_state": True, **args._asdict()}

    want = reference.comba(**shared, read="before_decay")
    assert_results_accurate(compat.chunk_comba(q, k, v, p, g, beta, *rest), want)
    assert_results_accurate(compat.fused_recurrent_comba(q, k, p, v, g, beta, *rest), want)

    want = reference.comba(**shared | {"p": None})
    assert_results_accurate(compat.chunk_gated_delta_rule(q, k, v, g, beta, *rest), want)
    got = compat.fused_recurrent_gated_delta_rule(q, k, v, g, None, None, beta, *rest)
    assert_results_accurate(got, want)


def test_missing_tensors_have_flas_defaults():
    q, k, v, _, _, g = inputs.comba(2, 20, 2, 32, 32, values_per_key=2, dtype=torch.float32)
    ones = torch.ones_like(g)
    want, _ = reference.comba(q, k, v, k, beta=ones, g=g, read="before_decay")
    assert_accurate(compat.fused_recurrent_comba(q, k, None, v, g)[0], want, 1e-4)
    want, _ = reference.comba(q, k, v, k, beta=ones, g=0 * g)
    assert_accurate(compat.fused_recurrent_gated_delta_rule(q, k, v)[0], want, 1e-4)


@every_recurrence
@decoding_and_prefill
@pytest.mark.parametrize("no", [False, None])
def test_the_final_state_comes_only_on_request(name, length, no):
    assert call(name, layer_arguments(name, length) | {"output_final_state": no})[1] is None


def test_hints_for_flas_kernels_change_nothing():
    name, bounds = "chunk_gated_delta_rule", [0, 30, 70]
    arguments = layer_arguments(name, 70, bounds=bounds)
    got = call(name, arguments | {"cu_seqlens_cpu": torch.tensor(bounds), "chunk_size": 32})
    assert all(map(torch.equal, got, call(name, arguments)))


@every_recurrence
@decoding_and_prefill
@pytest.mark.parametrize("autocast", [False, True])
def test_dtypes_may_be_mixed(name, length, autocast, device):
    """Under autocast, FLA's Comba layer itself passes q and p in fp32, and k and v in bf16."""
    arguments = layer_arguments(name, length, device=device)
    dtypes = {"q": torch.float32, "p": torch.float32, "beta": torch.float16}
    dtypes["initial_state"] = torch.bfloat16
    arguments |= {n: arguments[n].to(dtype) for n, dtype in dtypes.items() if n in arguments}
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        got = call(name, arguments)
    assert_results_accurate(got, exact(name)(**arguments), COMBA_LIMITS[torch.bfloat16])
    assert got[0].dtype == arguments["v" if name == DELTA_NAMES[1] else "q"].dtype


@every_recurrence
@pytest.mark.parametrize(("length", "bounds"), [(2, None), (70, None), (90, [0, 70, 90])])
def test_gradients_reach_every_tensor(name, length, bounds, device):
    arguments = layer_arguments(name, length, bounds=bounds, dtype=torch.float32, device=device)
    leaves = {n: x.requires_grad_() for n, x in floats(arguments).items()}

    def gradients(results):
        random = inputs.Random(device, seed=3)
        loss = sum((x * random.normal(*x.shape)).sum() for x in results)
        return torch.autograd.grad(loss, list(leaves.values()))

    got, want = gradients(call(name, arguments)), gradients(exact(name)(**arguments))
    errors = dict(zip(leaves, map(relative_error, got, want), strict=True))
    assert all(error < 2e-4 for error in errors.values()), errors


@every_recurrence
@decoding_and_prefill
def test_one_operator_serves_the_call_and_no_state_is_copied(name, length):
    called = []

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            called.append(str(function))
            return function(*args, **kwargs or {})

    arguments = layer_arguments(name, length)
    with Recorder():
        call(name, arguments)
    assert [x for x in called if x.startswith("longwave")] == ["longwave.comba.default"]
    assert not [x for x in called if "contiguous" in x or "clone" in x]


@decoding_and_prefill
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("compile_it", [False, True], ids=["eager", "compiled"])
def test_a_v_first_state_is_the_contiguous_transpose(compile_it, training, length, device):
    q, k, v, _, beta, g = inputs.comba(2, length, 2, 32, 16, device=device)
    state = inputs.Random(device, seed=0).normal(2, 2, 32, 16).requires_grad_(training)
    function = partial(compat.chunk_gated_delta_rule, q, k, v, g, beta, output_final_state=True)
    _, want = function(initial_state=state)
    if compile_it:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    _, got = function(initial_state=state.mT.contiguous(), state_v_first=True)
    assert got.is_contiguous()
    torch.testing.assert_close(got, want.mT)
    if training:
        torch.testing.assert_close(
            *(torch.autograd.grad(x.square().sum(), state) for x in (got, want))
        )


@every_recurrence
def test_compiles_as_one_graph(name, device):
    torch.compiler.reset()
    compiled = torch.compile(getattr(compat, name), fullgraph=True, backend="aot_eager")
    for length in (1, 70):
        arguments = layer_arguments(name, length, device=device)
        assert all(map(torch.equal, compiled(**arguments), call(name, arguments)))
    g = arguments["g"].requires_grad_()
    results = compiled(**arguments), call(name, arguments)
    got, want = (torch.autograd.grad(o.sum(), g)[0] for o, _ in results)
    assert relative_error(got, want) < 1e-2


@pytest.mark.gpu
@every_recurrence
@pytest.mark.parametrize(("length", "bounds"), [(1, None), (90, [0, 70, 90])])
def test_a_graph_replays_on_new_contents(name, length, bounds):
    arguments = layer_arguments(name, length, bounds=bounds, device="cuda")
    call(name, arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = call(name, arguments)
    arguments["v"].mul_(2)
    arguments["initial_state"].neg_()
    graph.replay()
    assert all(map(torch.equal, got, call(name, arguments)))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (DELTA_NAMES[0], {"cp_context": object()}),
        (DELTA_NAMES[0], {"chunk_size": 48}),
        (DELTA_NAMES[0], {"return_intermediate_states": True}),
        *((name, {"transpose_state_layout": True}) for name in DELTA_NAMES),
        (DELTA_NAMES[0], {"gk": torch.zeros(2, 3, 4, 32)}),
        (DELTA_NAMES[1], {"gk": torch.zeros(2, 3, 4, 32)}),
        (DELTA_NAMES[1], {"gv": torch.zeros(2, 3, 4, 64)}),
        (DELTA_NAMES[1], {"g": None}),
        *((name, {"head_first": True}) for name in DELTA_NAMES),
        *((name, {"A_log": None}) for name in DELTA_NAMES),
        *(
            (name, {"allow_neg_eigval": True, "use_beta_sigmoid_in_kernel": False})
            for name in DELTA_NAMES
        ),
        *(
            (name, change)
            for name in COMBA_NAMES + DELTA_NAMES
            for change in (
                {"beta": torch.zeros(2, 3, 4, 64)},
                {"q": torch.zeros(2, 3, 2, 257)},
                {"v": torch.zeros(2, 3, 4, 513)},
            )
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else next(iter(x)),
)
def test_a_refusal_names_the_argument(name, change):
    with pytest.raises(ValueError, match=f"^{next(iter(change))}: expected"):
        call(name, layer_arguments(name, 3) | change)


@every_recurrence
def test_the_widest_heads_are_served(name):
    args = inputs.comba(1, 2, 1, 256, 512)._asdict()
    if name in DELTA_NAMES:
        del args["p"]
    check(name, args | {"output_final_state": True})


@pytest.mark.parametrize("name", BASED_NAMES)
@pytest.mark.parametrize("options", [(), (1, False)], ids=["defaults", "options"])
def test_based_in_both_layouts(name, options, device):
    function, args = getattr(compat, name), inputs.based(2, 70, 3, 16, 64, device=device)
    o = function(*args, *options)
    assert_accurate(o, reference.parallel_based(*args, *options), BASED_LIMITS[o.dtype])
    head_major = (x.transpose(1, 2).contiguous() for x in args)
    assert torch.equal(function(*head_major, *options, head_first=True), o.transpose(1, 2))


@pytest.mark.parametrize("name", BASED_NAMES)
def test_based_compiles_and_differentiates_with_mixed_dtypes(name):
    q, k, v = inputs.based(1, 40, 2, 16, 64)
    q = q.float().requires_grad_()
    o = torch.compile(getattr(compat, name), fullgraph=True, backend="aot_eager")(q, k, v)
    want = longwave.parallel_based(q.bfloat16(), k, v).float()
    assert o.dtype == q.dtype
    assert torch.equal(o, want)
    assert torch.equal(*(torch.autograd.grad(x.sum(), q)[0] for x in (o, want)))


@every_recurrence
def test_later_keywords_and_the_old_name_of_the_state_layout(name):
    arguments = layer_arguments(name, 5)
    o, state = call(name, arguments)
    if not arguments.pop("state_v_first", False):
        arguments["initial_state"], state = arguments["initial_state"].mT, state.mT
    got = call(name, arguments | LATER_KEYWORDS | {"transpose_state_layout": True})
    assert all(map(torch.equal, got, (o, state)))
