"""`comba` with states, both read orders, l2norm and packed sequences."""

import pytest
import torch
from comba_cases import (
    LONG_MEMORY,
    assert_results_accurate,
    call,
    check,
    every_dtype,
    every_read,
    expect,
    packed,
    states_for,
)
from operators import COMBA, mapped, tensors
from reference import inputs
from reference.accuracy import relative_error
from reference.comba import by_chunk, by_token

import longwave

KEYS = ["q", "k", "p"]


@every_read
def test_the_chunked_reference_is_the_recurrence(read):
    args = inputs.comba(1, 300, 2, 8, 5, memory=30, dtype=torch.float32)
    args.g[:, [0, 40, 41, 128]] = -torch.inf
    tokens = [
        x.double().transpose(1, 2) for x in (*args[:4], args[4][..., None], args[5][..., None])
    ]
    state = states_for(args).double()
    got, want = by_chunk(*tokens, state, read), by_token(*tokens, state, read)
    torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-9)


@every_dtype
@pytest.mark.parametrize(
    ("length", "key_dim", "value_dim"),
    [
        (1, 128, 128),
        (130, 32, 16),
        (63, 60, 61),
        (200, 64, 192),
        (129, 129, 64),
        (170, 200, 100),
        (321, 256, 256),
        (150, 256, 512),
    ],
)
def test_sizes_with_states(length, key_dim, value_dim, dtype, device):
    args = inputs.comba(2, length, 2, key_dim, value_dim, memory=300, dtype=dtype, device=device)
    check(args, initial_state=states_for(args))


@every_read
@pytest.mark.parametrize("l2norm", [False, True], ids=["", "l2norm"])
@pytest.mark.parametrize("has_p", [False, True], ids=["no p", "p"])
@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("key_dim", [64, 128, 256])
def test_options_combine(key_dim, is_packed, has_p, l2norm, read, dtype, device):
    args = inputs.comba(1, 200, 1, key_dim, 128, values_per_key=2, dtype=dtype, device=device)
    args = args._replace(k=3 * args.k, p=args.p / 4) if l2norm else args
    options = packed(args, [0, 70, 70, 200]) if is_packed else {"initial_state": states_for(args)}
    check(args if has_p else args._replace(p=None), read=read, l2norm=l2norm, **options)


@every_dtype
def test_strong_gates_tell_the_read_orders_apart(dtype, device):
    args = inputs.comba(2, 200, 2, 32, 64, memory=1, dtype=dtype, device=device)
    after, before = (call(args, read=read)[0] for read in ("after_decay", "before_decay"))
    assert relative_error(before, after) > 3e-2
    check(args, read="after_decay")
    check(args, read="before_decay")


@every_read
@pytest.mark.parametrize("log_gate", [0.0, -27.0, -torch.inf])
def test_extreme_gates_with_states(log_gate, read, dtype, device):
    args = inputs.comba(1, 260, 2, 128, 128, memory=30, dtype=dtype, device=device)
    args.g[:, [0, 37, 90, 91, 127, 192, 259]] = log_gate
    check(args, read=read, initial_state=states_for(args))


@every_dtype
@pytest.mark.parametrize("norm", [1e-4, 1e-2, 1e3])
def test_l2norm_of_tiny_and_large_rows(norm, dtype, device):
    args = inputs.comba(1, 200, 2, 128, 128, memory=50, dtype=dtype, device=device)
    check(mapped(args, lambda x: norm * x, KEYS), l2norm=True)


@every_dtype
def test_l2norm_of_rows_that_differ_widely_or_are_zero(dtype, device):
    args = inputs.comba(1, 200, 2, 128, 128, memory=50, dtype=dtype, device=device)
    random = inputs.Random(device, seed=2)
    args = mapped(
        args, lambda x: (x * 10 ** (5 * random.uniform(1, 200, 2, 1) - 2)).to(dtype), KEYS
    )
    args.q[:, [3, 64]] = args.k[:, [0, 7, 64]] = args.p[:, [7, 9, 64]] = 0
    check(args, l2norm=True, initial_state=states_for(args))


def test_a_sequence_continues_from_its_final_state(device):
    args = inputs.comba(2, 230, 2, 128, 128, memory=LONG_MEMORY, device=device)
    first, state = call(mapped(args, lambda x: x[:, :100]))
    second, state = call(mapped(args, lambda x: x[:, 100:]), initial_state=state)
    assert_results_accurate((torch.cat([first, second], dim=1), state), expect(args))


def test_the_initial_state_has_any_strides_and_stays_as_it_is(device):
    args = COMBA.sample(70, device=device)
    state = states_for(args)
    transposed = state.mT.contiguous().mT
    torch.testing.assert_close(
        call(args, initial_state=transposed), call(args, initial_state=state), rtol=0, atol=0
    )
    assert torch.equal(transposed, state)
    assert torch.equal(state, states_for(args))
    check(args, initial_state=state[:1].expand_as(state))


def test_the_final_state_is_optional(device):
    args = COMBA.sample(70, device=device)
    o, state = longwave.comba(**args._asdict())
    assert state is None
    assert torch.equal(o, call(args)[0])


@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
def test_no_tokens_hand_the_state_on(is_packed, device):
    args = inputs.comba(1, 0, 2, 40, 30, device=device)
    options = packed(args, [0, 0, 0]) if is_packed else {"initial_state": states_for(args)}
    assert torch.equal(call(args, **options)[1], options.pop("initial_state"))
    assert not call(args, **options)[1].any()


@every_dtype
@pytest.mark.parametrize(
    ("bounds", "index_type"),
    [
        ([0, 400], torch.int64),
        ([0, 0, 1, 1, 66, 400, 400], torch.int32),
        ([0, 63, 127, 192, 193, 400], torch.int64),
        ([0, 130, 131], torch.int32),
    ],
    ids=["one", "empty ones", "ragged", "ending early"],
)
def test_packed_sequences(bounds, index_type, dtype, device):
    args = inputs.comba(1, 400, 2, 128, 128, memory=300, dtype=dtype, device=device)
    options = packed(args, bounds, index_type)
    check(args, **options)
    check(args, cu_seqlens=options["cu_seqlens"].repeat_interleave(2)[::2])


@pytest.mark.parametrize("bounds", [[0], [0, 0], [0, 5, 70]], ids=str)
@pytest.mark.parametrize("value_dim", [3, 60, 128])
def test_outputs_past_the_last_sequence_are_zero(bounds, value_dim, device):
    args = inputs.comba(1, 150, 3, 64, value_dim, device=device)
    for x in tensors(args).values():
        x[:, bounds[-1] :] = torch.nan
    o, state = call(args, **packed(args, bounds))
    assert not o[:, bounds[-1] :].any()
    assert o.isfinite().all()
    assert state.isfinite().all()


@every_dtype
@pytest.mark.parametrize("l2norm", [False, True], ids=["", "l2norm"])
def test_nan_in_the_neighbouring_sequences_stays_there(l2norm, dtype, device):
    args = inputs.comba(1, 200, 2, 128, 128, memory=300, dtype=dtype, device=device)
    options = packed(args, [0, 30, 100, 200]) | {"l2norm": l2norm}
    want, want_state = expect(args, **options)
    for x in tensors(args).values():
        x[:, :30] = x[:, 100:] = torch.nan
    options["initial_state"][::2] = torch.nan
    o, state = call(args, **options)
    assert_results_accurate((o[:, 30:100], state[1:2]), (want[:, 30:100], want_state[1:2]))


@pytest.mark.parametrize("bounds", [[1, 8], [0, 5, 4], [0, 9], [0, -1, 8]], ids=str)
def test_bad_bounds_raise_on_the_cpu(bounds):
    args = inputs.comba(1, 8, 1, 8, 8)
    with pytest.raises(ValueError, match="cu_seqlens"):
        call(args, **packed(args, bounds))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("initial_state", lambda state: state[:1]),
        ("initial_state", lambda state: state.mT),
        ("initial_state", torch.Tensor.bfloat16),
        ("cu_seqlens", torch.Tensor.float),
        ("cu_seqlens", lambda bounds: bounds[None]),
        ("cu_seqlens", lambda bounds: bounds[:0]),
        ("read", lambda _: "during_decay"),
    ],
)
def test_an_option_that_does_not_fit(name, spoil, device):
    args = inputs.comba(1, 8, 1, 8, 16, device=device)
    options = packed(args, [0, 3, 8])
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        call(args, **options | {name: spoil(options.get(name))})


def test_packing_needs_a_batch_of_one(device):
    args = COMBA.sample(8, device=device)
    with pytest.raises(ValueError, match="B = 1 with cu_seqlens"):
        call(args, **packed(args, [0, 8]))


def test_compiles_with_every_option_for_any_number_of_sequences(device):
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for bounds in ([0, 5, 70], [0, 1, 64, 129]):
        args = inputs.comba(1, bounds[-1], 2, 64, 32, device=device)._replace(p=None)
        options = packed(args, bounds) | {"read": "before_decay", "l2norm": True}
        torch.testing.assert_close(compiled(args, **options), call(args, **options), rtol=0, atol=0)


def lasting(*shape, dtype):
    """Small steps and slow gates: the start of the sequence is still felt at its end."""
    args = inputs.comba(*shape, memory=5 * LONG_MEMORY, dtype=dtype, device="cuda")
    return args._replace(beta=args.beta / 50)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        (1, 8192, 1, 64, 64),
        (1, 20000, 2, 128, 128),
        (1, 9001, 8, 128, 128),
        (1, 8200, 2, 256, 256),
        (2, 8193, 1, 200, 100),
    ],
    ids=str,
)
def test_long_sequences_with_few_heads(shape, dtype):
    args = lasting(*shape, dtype=dtype)
    check(args)
    check(args, initial_state=states_for(args), read="before_decay", l2norm=True)


@pytest.mark.gpu
@pytest.mark.parametrize("key_dim", [64, 128, 256])
@pytest.mark.parametrize(
    "bounds", [[0, 16384], [0, 100, 100, 9000, 9001, 16000], [0, 4096, 8192, 8192, 16384]], ids=str
)
def test_long_packed_sequences_with_few_heads(bounds, key_dim, dtype):
    args = lasting(1, 16384, 2, key_dim, 128, dtype=dtype)
    options = packed(args, bounds)
    check(args, **options)
    check(args._replace(p=None), cu_seqlens=options["cu_seqlens"])


@pytest.mark.gpu
def test_a_long_sequence_with_full_steps_and_gates_that_wipe(dtype):
    args = inputs.comba(1, 8192, 2, 128, 128, memory=LONG_MEMORY, dtype=dtype, device="cuda")
    args.g[:, [1024, 5000], 0] = -torch.inf
    check(args, initial_state=states_for(args))


@pytest.mark.gpu
@every_dtype
def test_more_packed_sequence_heads_than_a_grid_axis_holds(dtype):
    args = inputs.comba(1100, 3, 64, 16, 16, dtype=dtype, device="cuda")
    row = mapped(args, lambda x: x.flatten(0, 1)[None])
    options = packed(row, list(range(0, 3301, 3)))
    o, state = call(row, **options)
    want = expect(args, initial_state=options["initial_state"])
    assert_results_accurate((o.view_as(args.v), state), want)


@pytest.mark.gpu
@every_dtype
@pytest.mark.parametrize("length", [200, 9000])
def test_garbage_bounds_leave_the_gpu_working(length, dtype):
    args = inputs.comba(1, length, 1, 64, 64, dtype=dtype, device="cuda")
    for bounds in (
        [-5, 2**40, 3, -(2**62), 70],
        [length, 0, length, 0, length],
        [150, 90, 7, 1, 0],
    ):
        call(args, **packed(args, bounds, torch.int64))
    check(args, **packed(args, [0, 1, 70, 71, length]))


@pytest.mark.gpu
@pytest.mark.parametrize("length", [256, 12000])
def test_a_graph_replays_with_other_bounds(length):
    args = inputs.comba(1, length, 2, 128, 128, memory=LONG_MEMORY, device="cuda")
    options, graph = packed(args, [0, 64, 128, length]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call(args, **options)
    for bounds in ([0, 0, length, length], [0, 1, 130, 200], [0, length // 2, length - 9, length]):
        options["cu_seqlens"].copy_(torch.tensor(bounds))
        graph.replay()
        assert_results_accurate(results, expect(args, **options))
