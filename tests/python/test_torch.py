"""The operators behave as PyTorch's own do."""

import pytest
import torch
from operators import COMBA, VIDEO, every_operator, mapped, tensors

RAW_GATES = [torch.zeros(2), torch.ones(2), 2.0]


@every_operator
def test_scale(operator, device):
    operator.check(operator.sample(100, device=device), scale=0.3)


@every_operator
def test_inputs_are_left_untouched(operator, device):
    args = operator.sample(100, device=device)
    before = mapped(args, torch.clone)
    operator.call(*args)
    torch.testing.assert_close(tensors(args), tensors(before), rtol=0, atol=0, equal_nan=True)


@every_operator
def test_the_same_inputs_give_the_same_bits(operator, device):
    args = operator.sample(300, device=device)
    first = operator.call(*args)
    assert all(torch.equal(operator.call(*args), first) for _ in range(3))


@every_operator
def test_autocast_casts_activations_and_nothing_else(operator, dtype, device):
    args = operator.sample(70, dtype=dtype, device=device)
    with torch.autocast(device, dtype):
        o = operator.call(*mapped(args, torch.Tensor.float, operator.activations))
    assert o.dtype == dtype
    assert torch.equal(o, operator.call(*args))


@every_operator
def test_inference_mode(operator, device):
    with torch.inference_mode():
        operator.check(operator.sample(70, device=device))


@every_operator
def test_a_backward_pass_reaches_every_input(operator, device):
    args = operator.sample(8, device=device)
    for name, x in tensors(args).items():
        if x.is_floating_point():
            leaf = x.clone().requires_grad_()
            operator.call(*args._replace(**{name: leaf})).square().sum().backward()
            assert leaf.grad.isfinite().all(), name
            assert leaf.grad.any(), name


@pytest.mark.parametrize(
    ("name", "operator", "options"),
    [
        ("comba", COMBA, [None, False, False, None, False, None]),
        ("comba", COMBA, [1.0, True, True, torch.ones(2, 2, 64, 64), True, None]),
        ("comba", COMBA, [None, False, False, None, True, None, True]),
        ("comba_step", COMBA, [None, False, False, torch.ones(3, 2, 64, 64), torch.tensor([2, 0])]),
        ("comba", COMBA, [None, False, False, None, False, None, False, *RAW_GATES, True]),
        ("causal_video_cache_attention", VIDEO, [None, False, None]),
        ("causal_video_cache_attention", VIDEO, [1.0, True, None]),
    ],
    ids=[
        "comba",
        "comba with states",
        "comba V-first",
        "comba_step",
        "comba with raw gates",
        "video",
        "video with lse",
    ],
)
def test_the_schema_and_the_fake_kernel_tell_the_truth(name, operator, options, device):
    # opcheck would take a NaN in an unused slot for an input that changed.
    args = mapped(operator.sample(70, device=device), torch.nan_to_num)
    options = [x.to(device) if torch.is_tensor(x) else x for x in options]
    registered = getattr(torch.ops.longwave, name).default
    checks = ("test_schema", "test_faketensor")
    verdicts = torch.library.opcheck(registered, (*args, *options), test_utils=checks)
    assert verdicts == dict.fromkeys(checks, "SUCCESS")


@pytest.mark.parametrize("has_out", [False, True], ids=["", "out"])
def test_the_schema_and_the_fake_kernel_of_a_prefill_tell_the_truth(has_out, device):
    args = mapped(COMBA.sample(70, device=device), lambda x: x[:1])
    pool = [torch.ones(3, 2, 64, 64), torch.tensor([2, 0])]
    batch = [torch.tensor([0, 65, 70]), torch.tensor([True, False]), torch.tensor([[64, 1]])]
    out = torch.zeros_like(args.v) if has_out else None
    options = [None, False, False, *pool, *RAW_GATES, *batch, False, out]
    options = [x.to(device) if torch.is_tensor(x) else x for x in options]
    registered, checks = (
        torch.ops.longwave.comba_prefill.default,
        ("test_schema", "test_faketensor"),
    )
    verdicts = torch.library.opcheck(registered, (*args, *options), test_utils=checks)
    assert verdicts == dict.fromkeys(checks, "SUCCESS")


@every_operator
def test_compiles_as_one_graph_for_any_length(operator, device):
    compiled = torch.compile(operator.call, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (70, 129):
        args = operator.sample(length, device=device)
        assert torch.equal(compiled(*args), operator.call(*args))


def test_compiles_with_lse_and_frame_bias(device):
    args = VIDEO.sample(70, device=device)
    options = {"return_lse": True, "frame_bias": torch.ones(2, 3, device=device)}
    compiled = torch.compile(VIDEO.call, fullgraph=True, backend="aot_eager")
    got, want = compiled(*args, **options), VIDEO.call(*args, **options)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
