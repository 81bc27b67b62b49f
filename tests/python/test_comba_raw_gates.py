"""Gates that the kernels activate themselves, from `A_log`, `dt_bias` and `beta_max`."""

from itertools import product

import pytest
import reference
import torch
from comba_cases import assert_results_accurate, every_dtype, every_read
from compat_cases import exact, layer_arguments
from operators import COMBA, one_thread
from reference import inputs
from serving_cases import (
    TOKEN_NAMES,
    activated,
    assert_same_bits,
    batch,
    check,
    each_tensor,
    every_call,
    every_order,
    on,
    tokens,
)
from test_comba_gradients import assert_gradients_accurate
from test_layouts import every_other_element, fused, misaligned
from torch.autograd import DeviceType
from torch.profiler import profile

import longwave

PER_HEAD = ("A_log", "dt_bias")
GATES = ("beta", "g", *PER_HEAD)
FORMS = {
    "all raw": {},
    "no dt_bias": {"dt_bias": None},
    "steps up to 2": {"beta_max": 2},
    "only g": {"beta_max": None},
    "only beta": {"A_log": None, "dt_bias": None},
}

every_form = pytest.mark.parametrize("form", FORMS)


def in_form(arguments, form):
    """Gates that the form takes as they are get activated beforehand."""
    made, changes = activated(arguments), dict(FORMS[form])
    if form == "only g":
        changes["beta"] = made["beta"].float()
    elif form == "only beta":
        changes["g"] = made["g"].float()
    elif form == "no dt_bias":
        changes["g"] = arguments["g"] - 4
    return arguments | changes


def with_states(arguments, count=None):
    rows, _, heads, value_dim = arguments["v"].shape
    shape = (count or rows, heads, arguments["k"].shape[3], value_dim)
    return arguments | {"initial_state": inputs.Random("cpu", seed=1).normal(*shape)}


def far_out(arguments):
    """Head 0 has a huge rate times a tiny softplus. The others have gates that wipe or vanish."""
    arguments["A_log"][0], arguments["dt_bias"][0] = 14, -18
    for t, value in {1: 100, 2: -100, 5: 30, 6: -30, 66: 1e4, 67: -1e4}.items():
        arguments["g"][:, t, 1:] = arguments["beta"][:, t + 1] = value
    return arguments


@one_thread()
def check_forward(arguments, device):
    got = longwave.comba(**on(device, arguments), output_final_state=True)
    want = reference.comba(**activated(arguments), output_final_state=True)
    assert_results_accurate([x.cpu() for x in got], want)


@every_form
@every_dtype
@pytest.mark.parametrize(("length", "key_dim"), [(1, 128), (150, 128), (70, 256)])
def test_forward(length, key_dim, dtype, form, device):
    arguments = tokens(2, length, (1, key_dim, 64), raw=True, values_per_key=3, dtype=dtype)
    check_forward(with_states(in_form(arguments, form)), device)


@every_call
@every_form
def test_on_a_pool(form, call, dtype, device):
    check(call, in_form(batch([3, 70, 1], device, raw=True, values_per_key=2, dtype=dtype), form))


@pytest.mark.parametrize("length", [2, 70])
def test_each_gate_has_a_dtype_of_its_own(length, dtype, device):
    arguments = with_states(tokens(1, length, raw=True, dtype=dtype))
    for dtypes in product([dtype, torch.float32], repeat=len(GATES)):
        mix = {name: arguments[name].to(x) for name, x in zip(GATES, dtypes, strict=True)}
        check_forward(arguments | mix, device)


@every_dtype
def test_far_out_values(dtype, device):
    check_forward(with_states(far_out(tokens(1, 130, raw=True, dtype=dtype))), device)
    check(longwave.comba_step, far_out(batch([4, 66], device, raw=True, dtype=dtype)))


def test_a_long_sequence_with_few_heads(device):
    arguments = tokens(1, 4200, raw=True)
    arguments["dt_bias"] -= 4
    arguments["beta"] -= 3
    check_forward(with_states(arguments), device)


def gradients(comba, arguments, dtype):
    """By the name of the input, on the CPU. `dtype` rounds the gradient of the output."""
    leaves = {
        name: x.detach().requires_grad_()
        for name, x in arguments.items()
        if torch.is_tensor(x) and x.is_floating_point()
    }
    o, state = comba(**arguments | leaves, output_final_state=True)
    random = inputs.Random("cpu", seed=3)
    d_outputs = random.normal(*o.shape, dtype=dtype).to(o), random.normal(*state.shape).to(state)
    found = torch.autograd.grad((o, state), [*leaves.values()], d_outputs)
    return on("cpu", dict(zip(leaves, found, strict=True)))


def ours(arguments, device):
    return gradients(longwave.comba, on(device, arguments), arguments["v"].dtype)


@one_thread()
def exact_terms(arguments):
    """The gradients in float64. Those of A_log and dt_bias are not yet summed over the tokens."""
    wide = each_tensor(arguments, lambda x: x.double() if x.is_floating_point() else x)
    wide = each_tensor(wide, lambda x: x.expand(wide["g"].shape), PER_HEAD)
    return gradients(lambda **x: reference.comba(**activated(x)), wide, arguments["v"].dtype)


def assert_all_accurate(got, want):
    """A head's sum can cancel, so its error is measured against the size of its terms."""
    assert got.keys() == want.keys()
    limit = 2 * COMBA.limits[got["v"].dtype]
    for name in got.keys() & PER_HEAD:
        error = (got[name] - want[name].sum((0, 1))).abs() / want[name].abs().sum((0, 1))
        assert (error <= limit).all(), f"d_{name}: errors {error}, limit {limit:.0e}"
    assert_gradients_accurate(but_per_head(got), but_per_head(want))


def but_per_head(found):
    return {name: x for name, x in found.items() if name not in PER_HEAD}


@every_form
@every_dtype
def test_gradients(dtype, form, device):
    arguments = tokens(2, 100, (1, 64, 64), raw=True, values_per_key=3, dtype=dtype)
    arguments = with_states(in_form(arguments, form))
    assert_all_accurate(ours(arguments, device), exact_terms(arguments))


@every_dtype
def test_the_rate_of_a_head_that_forgets_at_once_has_an_accurate_gradient(dtype, device):
    arguments = tokens(1, 150, (1, 64, 64), raw=True, values_per_key=2, dtype=dtype)
    arguments["g"].div_(8)
    arguments["A_log"].fill_(2.75)
    arguments["dt_bias"].fill_(0.5)
    both = ours(arguments, device), exact_terms(arguments)
    assert_all_accurate(*({name: x[name] for name in ("v", *PER_HEAD)} for x in both))


@pytest.mark.parametrize("narrow", [(), ("beta", "A_log"), ("g", "dt_bias"), GATES], ids=str)
def test_gradients_have_the_dtypes_of_their_gates(narrow, dtype, device):
    arguments = each_tensor(tokens(1, 70, raw=True, dtype=dtype), torch.Tensor.float, GATES)
    arguments = each_tensor(arguments, lambda x: x.to(dtype), narrow)
    got = ours(arguments, device)
    assert [got[name].dtype for name in GATES] == [arguments[name].dtype for name in GATES]
    assert_all_accurate(got, exact_terms(arguments))


@every_read
@every_dtype
def test_padding_past_the_last_sequence_adds_nothing_to_gradients(dtype, read, device):
    arguments = with_states(tokens(1, 200, raw=True, has_p=False, dtype=dtype), 3)
    arguments |= {"cu_seqlens": torch.tensor([0, 70, 70, 150]), "read": read, "l2norm": True}
    want, names = exact_terms(arguments), [name for name in TOKEN_NAMES if name != "p"]
    for name in names:
        arguments[name][:, 150:] = torch.nan
    got = ours(arguments, device)
    assert not any(got[name][:, 150:].any() for name in names)
    assert_all_accurate(got, want)


@every_dtype
def test_gradients_at_far_out_values(dtype, device):
    arguments = far_out(tokens(1, 130, raw=True, dtype=dtype))
    got = ours(arguments, device)
    assert all(x.isfinite().all() for x in got.values())
    assert_gradients_accurate(but_per_head(got), but_per_head(exact_terms(arguments)))


@pytest.mark.parametrize(("rows", "length"), [(0, 5), (2, 0)])
def test_without_tokens_the_gradients_of_a_head_are_zero(rows, length, device):
    got = ours(tokens(rows, length, raw=True), device)
    assert_same_bits([got[name] for name in PER_HEAD], [torch.zeros(2)] * 2)


@pytest.mark.parametrize("layout", [fused, every_other_element, misaligned])
def test_the_strides_of_gates_change_no_bit(layout, device):
    arguments = on(device, tokens(2, 70, raw=True, values_per_key=2))
    strided = each_tensor(arguments, layout, GATES)
    assert_same_bits(longwave.comba(**strided)[0], longwave.comba(**arguments)[0])
    assert_same_bits(ours(strided, device), ours(arguments, device))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("A_log", {"A_log": torch.zeros(3)}),
        ("A_log", {"A_log": torch.zeros(2).half()}),
        ("dt_bias", {"dt_bias": torch.zeros(1, 2)}),
        ("dt_bias", {"dt_bias": torch.zeros(2).double()}),
        ("dt_bias", {"A_log": None}),
        ("beta_max", {"beta_max": 0}),
        ("beta_max", {"beta_max": 1.5}),
    ],
)
def test_an_option_that_does_not_fit(name, changes, device):
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        longwave.comba(**on(device, tokens(1, 3, raw=True) | changes))


@every_order
@pytest.mark.parametrize("bounds", [None, [0, 1, 2, 3]], ids=["dense", "packed"])
def test_a_decoding_call_of_compat_is_one_kernel(bounds, v_first, device, monkeypatch):
    name = "fused_recurrent_gated_delta_rule"
    arguments = layer_arguments(name, 3 if bounds else 1, bounds=bounds, device=device)
    if not v_first:
        state = arguments["initial_state"].mT.contiguous()
        arguments |= {"initial_state": state, "state_v_first": False}
    call = getattr(longwave.compat, name)
    assert_results_accurate(call(**arguments), exact(name)(**arguments))

    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    with profile() as trace:
        _, state = call(**arguments)
        if device == "cuda":
            torch.cuda.synchronize()
    kernels = [x.name for x in trace.events() if x.device_type == DeviceType.CUDA]
    assert len(kernels) == (device == "cuda"), kernels
    assert "aten::copy_" not in [x.name for x in trace.events()]
    assert state.is_contiguous()
