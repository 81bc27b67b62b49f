"""What `comba_step` and `comba_prefill` share: pools, padding, `out`, graphs and refusals."""

import pytest
import torch
from comba_cases import every_dtype, every_read
from serving_cases import (
    BAD_VALUES,
    TOKEN_NAMES,
    assert_refused,
    assert_same_bits,
    assert_served,
    batch,
    check,
    check_bad_values,
    each_tensor,
    every_call,
    every_order,
    every_pool_type,
    expect,
    with_indices,
)
from test_layouts import every_other_element, fused, head_major, misaligned, odd_rows

from longwave import comba_prefill, comba_step

LENGTHS = {comba_step: [3, 0, 1, 8], comba_prefill: [70, 0, 1, 130]}


@every_call
@every_order
@every_pool_type
@pytest.mark.parametrize(
    "sizes", [(2, 128, 128), (2, 20, 33), (1, 256, 72), (1, 64, 512), (1, 136, 40)], ids=str
)
def test_pools(sizes, pool_type, v_first, call, device):
    check(call, batch(LENGTHS[call], device, sizes, pool_type=pool_type, v_first=v_first))


@every_order
@every_pool_type
@pytest.mark.parametrize("sizes", [(2, 128, 128), (2, 20, 33), (1, 256, 512), (1, 40, 24)], ids=str)
def test_decoding_single_tokens(sizes, pool_type, v_first, dtype, device):
    pool = {"pool_type": pool_type, "v_first": v_first}
    options = {"raw": True, "has_p": False, "values_per_key": 2, "dtype": dtype}
    arguments = batch([1] * 3, device, sizes, is_packed=False, **pool, **options)
    check(comba_step, with_indices(arguments, state_indices=[4, -1, 0]) | {"l2norm": True})


@every_call
@every_order
@every_pool_type
@pytest.mark.parametrize("gap", [3, 64])
def test_gaps_between_slots_are_left_alone(gap, pool_type, v_first, call, device):
    arguments = batch(LENGTHS[call], device, pool_type=pool_type, v_first=v_first, gap=gap)
    check(call, arguments)
    assert arguments["state"]._base[:, -gap:].isnan().all()


@every_call
@every_read
@every_dtype
@every_pool_type
@pytest.mark.parametrize("has_p", [False, True], ids=["no p", "p"])
def test_options_combine(has_p, pool_type, dtype, read, call, device):
    options = {"has_p": has_p, "dtype": dtype, "values_per_key": 2, "memory": 10}
    pool = {"pool_type": pool_type, "v_first": True}
    arguments = batch(LENGTHS[call], device, (1, 128, 64), **pool, **options)
    arguments["k"] *= 3
    check(call, arguments | {"read": read, "l2norm": True, "scale": 0.3})


@every_call
@every_dtype
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_padding_gives_zeros_and_changes_nothing(index_type, dtype, call, device):
    arguments = batch([66, 5, 0, 70, 1], device, tail=7, dtype=dtype)
    bounds = arguments["cu_seqlens"].tolist()
    indices = {"state_indices": [-1, 0, 1, 5, -1], "cu_seqlens": bounds}
    for name in TOKEN_NAMES:
        arguments[name][:, :66] = arguments[name][:, 141:] = torch.nan
    check(call, with_indices(arguments, index_type, **indices))


@every_call
@pytest.mark.parametrize(
    ("lengths", "tail"), [([], 0), ([], 70), ([0, 0], 0), ([0, 0], 70)], ids=str
)
def test_a_batch_with_nothing_to_do(lengths, tail, call, device):
    assert not check(call, batch(lengths, device, tail=tail)).any()


@every_call
@every_order
@pytest.mark.parametrize("requests", [4, 72])
def test_nan_in_one_request_harms_no_other(requests, v_first, call, dtype, device):
    arguments = batch([30, 40, 3, 2] + [1] * (requests - 4), device, v_first=v_first, dtype=dtype)
    pool, (first, _, third, *others) = arguments["state"], arguments["state_indices"].tolist()
    before = pool.to("cpu", copy=True)
    want = expect(with_indices(arguments, state_indices=[-1, first - 1, -1, *others]))
    for name in TOKEN_NAMES:
        arguments[name][:, :30] = torch.nan
    pool[third] = torch.nan
    o, pool = call(**arguments).cpu(), pool.cpu()
    o[:, :30] = o[:, 70:73] = 0
    pool[[first, third]] = before[[first, third]]
    assert_served(call, o, pool, before, want)


@every_call
@pytest.mark.parametrize("layout", [fused, odd_rows, every_other_element, misaligned, head_major])
def test_out_receives_the_output_and_nothing_around_it(layout, call, device):
    arguments = with_indices(batch(LENGTHS[call], device, tail=5), state_indices=[0, 1, -1, 3])
    out = layout(torch.full_like(arguments["v"], torch.nan))
    assert check(call, arguments | {"out": out}) is out
    assert (~out._base.isnan()).sum() == out.numel()


def replayable(function, device):
    """Captures a graph on a GPU. On the CPU each replay is a new call."""
    if device == "cpu":
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = function()

    def replay():
        graph.replay()
        return o

    return replay


def check_replays(call, arguments, rounds, device):
    """Each round gives new values to the same index tensors."""
    arguments = with_indices(arguments, **rounds[0])
    replay = replayable(lambda: call(**arguments), device)
    for values in rounds:
        fresh = with_indices(arguments, **values)
        for name in values:
            arguments[name].copy_(fresh[name])
        check(call, arguments, replay)


def test_a_graph_of_a_step_follows_its_indices(device):
    arguments = batch([2, 2, 2], device, raw=True, spare=4, v_first=True)
    names = ("cu_seqlens", "state_indices", "write_indices")
    rounds = [
        ([0, 2, 4, 6], [6, 5, 4], [[0, 6, 1, 2, -1, 4]]),
        ([0, 0, 5, 6], [1, 0, -1], [[2, 3, -1, 5, 0, -1]]),
        ([0, 1, 2, 2], [3, 2, 1], [[3, 6, -1, -1, -1, -1]]),
    ]
    check_replays(comba_step, arguments, [dict(zip(names, x, strict=True)) for x in rounds], device)


@pytest.mark.parametrize("length", [300, 4500], ids=["short", "split"])
@pytest.mark.parametrize("idle", [0, 70], ids=["few requests", "many requests"])
def test_a_graph_of_a_prefill_follows_its_indices(idle, length, device):
    arguments = batch([length] + [0] * (2 + idle), device, raw=True, spare=4, v_first=True)
    rounds = [
        ([0, length, length, length], [6, 5, 4], [0, 1, 1], [[64, 0], [256, 1]]),
        ([0, 1, 9, length - 3], [0, -1, 1], [1, 1, 1], [[201, 2], [0, -1]]),
        ([0, 0, 130, 131], [3, 2, 6], [0, 1, 0], [[0, -1], [0, -1]]),
    ]
    rounds = [
        {
            "cu_seqlens": bounds + bounds[-1:] * idle,
            "state_indices": slots + [-1] * idle,
            "has_state": has_state + [0] * idle,
            "checkpoints": checkpoints,
        }
        for bounds, slots, has_state, checkpoints in rounds
    ]
    check_replays(comba_prefill, arguments, rounds, device)


@every_call
@pytest.mark.parametrize("has_out", [False, True], ids=["", "out"])
@pytest.mark.parametrize("transposed", ["inside", "outside"])
def test_compiles_with_a_transposed_pool(transposed, has_out, call, device):
    def serve(pool, arguments):
        return call(**arguments | {"state": pool.mT if transposed == "inside" else pool})

    torch.compiler.reset()
    arguments = batch(LENGTHS[call], device, (2, 64, 32), raw=True, v_first=True)
    if call is comba_prefill:
        arguments = with_indices(arguments, has_state=[0, 1, 1, 1], checkpoints=[[135, 0]])
    else:
        arguments = with_indices(arguments, write_indices=[[0, -1, 5, 3] + [-1] * 7 + [1]])
    if has_out:
        arguments["out"] = fused(torch.full_like(arguments["v"], torch.nan))
    pool = arguments["state"].mT if transposed == "inside" else arguments["state"]
    rest = {name: x for name, x in arguments.items() if name != "state"}
    compiled = torch.compile(serve, fullgraph=True, backend="aot_eager")
    o = check(call, arguments, lambda: compiled(pool, rest))
    if has_out:
        assert_same_bits(arguments["out"], o)


@every_call
def test_compiles_for_any_batch(call, device):
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in ([5, 70, 1], [3, 0, 9, 64, 2]):
        arguments = batch(lengths, device, raw=True)
        check(call, arguments, lambda arguments=arguments: compiled(**arguments))


@every_call
def test_autocast_casts_neither_the_pool_nor_raw_gates(call, dtype, device):
    arguments, plain = (batch(LENGTHS[call], device, raw=True, dtype=dtype) for _ in range(2))
    with torch.autocast(device, dtype):
        o = call(**each_tensor(arguments, torch.Tensor.float, ("q", "k", "v", "p")))
    assert_same_bits((o, arguments["state"]), (call(**plain), plain["state"]))


@every_call
def test_autograd_learns_that_out_has_changed(call, device):
    arguments = batch(LENGTHS[call], device)
    out = torch.zeros_like(arguments["v"])
    loss = (torch.ones_like(out).requires_grad_() * out).sum()
    call(**arguments, out=out)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@every_call
def test_no_gradient_is_dropped_at_out(call, device):
    arguments = batch(LENGTHS[call], device)
    arguments["k"].requires_grad_()
    o = call(**arguments, out=torch.zeros_like(arguments["v"]))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        o.sum().backward()


@pytest.mark.parametrize("case", BAD_VALUES)
def test_bad_values_raise_on_the_cpu(case):
    check_bad_values(case, "cpu")


def with_every_tensor(call, device):
    arguments = batch([64, 2], device, (2, 8, 16), raw=True)
    arguments["out"] = torch.zeros_like(arguments["v"])
    if call is comba_step:
        return with_indices(arguments, write_indices=[[-1] * 65 + [0]])
    return with_indices(arguments, has_state=[1, 0], checkpoints=[[64, 0]])


@every_call
@pytest.mark.parametrize(
    "spoil", [lambda x: x[..., None], torch.Tensor.double], ids=["extra axis", "float64"]
)
def test_every_tensor_is_checked(spoil, call, device):
    arguments = with_every_tensor(call, device)
    for name in filter(lambda name: torch.is_tensor(arguments[name]), arguments):
        assert_refused(call, each_tensor(arguments, spoil, [name]), name)
    check(call, arguments)


@pytest.mark.parametrize(
    ("call", "name", "spoil"),
    [
        (comba_prefill, "state", lambda pool: pool.mT),
        (comba_prefill, "state", torch.Tensor.int),
        (comba_prefill, "state_indices", lambda x: x[:1]),
        (comba_prefill, "has_state", lambda x: x[:1]),
        (comba_prefill, "has_state", torch.Tensor.int),
        (comba_prefill, "checkpoints", lambda x: x[:, :1]),
        (comba_prefill, "out", torch.Tensor.half),
        (comba_prefill, "out", lambda x: x[:, :1].expand_as(x)),
        (comba_step, "out", lambda x: x[:, 1:]),
        (comba_step, "state_indices", lambda x: x[:1]),
        (comba_step, "write_indices", lambda x: x[:, 1:]),
    ],
)
def test_an_argument_that_does_not_fit(call, name, spoil, device):
    assert_refused(call, each_tensor(with_every_tensor(call, device), spoil, [name]), name)


@pytest.mark.gpu
@every_call
def test_a_tensor_left_on_the_cpu(call):
    arguments = with_every_tensor(call, "cuda")
    for name in arguments.keys() - {"q", "beta_max"}:
        assert_refused(call, each_tensor(arguments, torch.Tensor.cpu, [name]), name)
