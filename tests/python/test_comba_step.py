import pytest
import serving_cases as serving
import torch
from comba_cases import assert_states_accurate, call, every_dtype, every_read, expect, states_for
from operators import COMBA, mapped
from reference import inputs
from reference.accuracy import assert_accurate

import longwave

STATE_LIMIT = COMBA.limits[torch.float32]


def step(args, state, **options):
    return longwave.comba_step(**args._asdict(), state=state, **options)


def check(args, state, **options):
    want, want_state = expect(args, initial_state=state, **options)
    assert_accurate(step(args, state, **options), want, COMBA.limits[args.v.dtype])
    assert_states_accurate(state, want_state, STATE_LIMIT)


@every_dtype
@pytest.mark.parametrize(
    ("tokens", "key_dim", "value_dim"),
    [(1, 128, 128), (4, 64, 64), (3, 9, 18), (2, 33, 61), (1, 200, 100), (5, 256, 512)],
)
def test_sizes(tokens, key_dim, value_dim, dtype, device):
    args = inputs.comba(3, tokens, 2, key_dim, value_dim, dtype=dtype, device=device)
    check(args, states_for(args))


@every_read
@pytest.mark.parametrize("l2norm", [False, True], ids=["", "l2norm"])
@pytest.mark.parametrize("has_p", [False, True], ids=["no p", "p"])
def test_options_combine(has_p, l2norm, read, dtype, device):
    args = inputs.comba(2, 4, 2, 96, 64, values_per_key=3, dtype=dtype, device=device)
    args = args._replace(k=1.5 * args.k, p=args.p / 2 if has_p else None, g=args.g.to(dtype))
    args.k[0, 1] = 0
    args.g[1, 2] = -torch.inf
    check(args, states_for(args), read=read, l2norm=l2norm, scale=0.3)


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x, x], dim=-1)[..., : x.shape[-1]],
        lambda x: torch.cat([x[..., :1], x], dim=-1)[..., 1:],
    ],
    ids=["transposed", "fused", "misaligned"],
)
def test_views(layout, device):
    args = COMBA.sample(3, device=device)
    check(mapped(args, layout), layout(states_for(args)))


def test_decoding_continues_a_prompt(device):
    args = COMBA.sample(110, device=device)
    o, state = call(mapped(args, lambda x: x[:, :100]))
    for t in range(100, 110):
        o = torch.cat([o, step(args._make(x[:, t : t + 1] for x in args), state)], dim=1)
    want, want_state = expect(args)
    assert_accurate(o, want, COMBA.limits[o.dtype])
    assert_states_accurate(state, want_state, COMBA.limits[o.dtype])


def check_pool(args, pool, indices, run):
    """Only the slots that `indices` name change, and other requests get zeros."""
    live = (indices >= 0) & (indices < len(pool))
    want_pool = pool.double()
    want, want_pool[indices[live]] = expect(
        mapped(args, lambda x: x[live]), initial_state=pool[indices[live]]
    )
    o = run()
    assert_accurate(o[live], want, COMBA.limits[o.dtype])
    assert not o[~live].any()
    assert_states_accurate(pool, want_pool, STATE_LIMIT)


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_a_pool_with_padding(index_type, device):
    args = inputs.comba(4, 2, 2, 64, 72, device=device)
    args.v[1] = args.g[1] = torch.nan
    pool, indices = states_for(args, 6), torch.tensor([5, -1, 0, -1], device=device).to(index_type)
    check_pool(args, pool, indices, lambda: step(args, pool, state_indices=indices))
    assert torch.equal(pool[1:5], states_for(args, 6)[1:5])


@serving.every_order
@serving.every_pool_type
def test_a_state_without_indices(pool_type, v_first, device):
    pool = {"pool_type": pool_type, "v_first": v_first, "spare": 0}
    for is_packed, lengths in (False, [1, 1]), (False, [8, 8]), (True, [2, 0, 5]):
        arguments = serving.batch(lengths, device, is_packed=is_packed, **pool)
        del arguments["state_indices"]
        serving.check(longwave.comba_step, arguments)


@serving.every_order
@serving.every_pool_type
@pytest.mark.parametrize("sizes", [(2, 128, 128), (2, 20, 33)], ids=str)
@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
def test_write_indices(is_packed, sizes, pool_type, v_first, device):
    """The requests store every state, their own slot early, nothing, and nothing as padding."""
    pool = {"pool_type": pool_type, "v_first": v_first, "spare": 5}
    rows = [[0, 1, 8], [7, -1, 2], [-1, -1, -1], [3, -1, 4]]
    lengths = [3, 3, 3, 3]
    if is_packed:
        lengths, rows = [3, 4, 1, 2], [[0, 1, 8, 7, -1, 2, -1, -1, 3, 4, -1]]
    arguments = serving.batch(lengths, device, sizes, is_packed=is_packed, tail=1, **pool)
    indices = {"state_indices": [8, 7, 6, -1], "write_indices": rows}
    serving.check(longwave.comba_step, serving.with_indices(arguments, **indices))


@every_dtype
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_one_token_written_to_another_slot(index_type, dtype, device):
    arguments = serving.batch([1, 1, 1], device, is_packed=False, dtype=dtype)
    arguments = serving.with_indices(arguments, index_type, write_indices=[[0], [3], [-1]])
    serving.check(longwave.comba_step, arguments)


def test_no_tokens_leave_the_state_alone(device):
    args = COMBA.sample(0, device=device)
    state = states_for(args)
    assert step(args, state).shape == args.v.shape
    assert torch.equal(state, states_for(args))


@pytest.mark.parametrize("indices", [[0, 3], [-2, 0], [1, 1]], ids=str)
def test_bad_indices_raise_on_the_cpu(indices):
    args = COMBA.sample(1)
    pool = states_for(args, 3)
    with pytest.raises(ValueError, match="state_indices"):
        step(args, pool, state_indices=torch.tensor(indices))
    assert torch.equal(pool, states_for(args, 3))


def test_a_state_or_indices_that_do_not_fit(device):
    args = COMBA.sample(1, device=device)
    state, indices = states_for(args), torch.arange(2, device=device)
    for spoilt in (state[:1], state[:, :1], state.double()):
        with pytest.raises(ValueError, match=r"^state: expected"):
            step(args, spoilt)
    for spoilt in (indices[:1], indices.float()):
        with pytest.raises(ValueError, match=r"^state_indices: expected"):
            step(args, state, state_indices=spoilt)


def test_autocast_leaves_the_state_in_fp32(dtype, device):
    args = COMBA.sample(2, dtype=dtype, device=device)
    state, want_state = states_for(args), states_for(args)
    with torch.autocast(device, dtype):
        o = step(mapped(args, torch.Tensor.float, COMBA.activations), state)
    assert torch.equal(o, step(args, want_state))
    assert torch.equal(state, want_state)


def test_a_backward_pass_raises(device):
    args = COMBA.sample(1, device=device)
    o = step(args._replace(k=args.k.requires_grad_()), states_for(args))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        o.sum().backward()


def test_autograd_learns_that_the_state_has_changed(device):
    args = COMBA.sample(1, device=device)
    state, weight = states_for(args), torch.ones((), device=device, requires_grad=True)
    loss = (weight * state).sum()
    step(args, state)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_compiles_with_its_update_in_place(device):
    args = inputs.comba(3, 1, 2, 64, 64, device=device)
    pool, indices = states_for(args, 4), torch.tensor([2, -1, 0], device=device)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    with torch.inference_mode():
        check_pool(args, pool, indices, lambda: compiled(args, pool, state_indices=indices))


@pytest.mark.gpu
def test_a_graph_replays_with_other_indices_and_skips_bad_ones():
    args = inputs.comba(3, 1, 2, 128, 128, device="cuda")
    pool, indices, graph = states_for(args, 4), torch.arange(3).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = step(args, pool, state_indices=indices)

    def replay():
        graph.replay()
        return o

    for values in ([3, 1, 0], [-1, 3, -1], [4, 2, -7], [2**32, 1, 2**62]):
        check_pool(args, pool, indices.copy_(torch.tensor(values)), replay)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(64, 1, 32, 128, 128), (1100, 1, 64, 16, 32)], ids=str)
def test_large_batches(shape):
    args = inputs.comba(*shape, device="cuda")
    check(args, states_for(args))


@pytest.mark.gpu
def test_a_slot_past_two_to_the_31():
    args = inputs.comba(1, 1, 32, 128, 128, device="cuda")
    pool = torch.empty(4100, 32, 128, 128, device="cuda")
    pool[-1:] = states_for(args)
    _, want_state = expect(args, initial_state=pool[-1:])
    step(args, pool, state_indices=torch.tensor([4099], dtype=torch.int32, device="cuda"))
    assert_states_accurate(pool[-1:], want_state, STATE_LIMIT)
