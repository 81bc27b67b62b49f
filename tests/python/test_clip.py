"""Block-causal attention. What every operator must do is tested through operators.CLIP."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from operators import CLIP, mapped, one_thread, tensors
from reference import inputs
from reference.accuracy import assert_accurate
from test_layouts import batch_inside, every_other_element, fused, head_major, misaligned
from test_video_gradients import assert_same_bits, compiled, cotangents
from torch.utils.checkpoint import checkpoint

import longwave

QKV = ("q", "k", "v")
SINKS = {"capacity": 3, "sink": 1}

every_kernel = pytest.mark.parametrize("head_dim", [64, 128, 256])
with_and_without_history = pytest.mark.parametrize("history", [False, True], ids=["own", "history"])


def small_clip(device, frame_tokens=9, head_dim=64, **options):
    options = {"chunk_frames": 2, "history": True, **SINKS, "device": device} | options
    return inputs.clip(2, 7, frame_tokens, 2, head_dim, **options)


def results(call, args, names=None, d=None, **options):
    """Both outputs, and the gradients of the named tensors from `d`, those of the outputs."""
    names, d = names or list(tensors(args)), d or cotangents(args)
    args = mapped(args, lambda x: x.detach().requires_grad_(), names)
    outputs = dict(zip(("o", "lse"), call(*args, return_lse=True, **options), strict=True))
    leaves = [getattr(args, name) for name in names]
    found = torch.autograd.grad(
        [outputs[name] for name in d], leaves, list(d.values()), materialize_grads=True
    )
    return {name: x.detach() for name, x in outputs.items()} | dict(zip(names, found, strict=True))


@one_thread()
def exact_results(args, names=None, d=None, **options):
    doubles = mapped(args, torch.Tensor.double)
    return results(CLIP.reference, doubles, names, d or cotangents(args), **options)


def assert_close(got, want):
    limit = CLIP.limits[got["o"].dtype]
    assert_accurate(got["o"], want["o"], limit)
    torch.testing.assert_close(got["lse"], want["lse"].float(), rtol=1e-3, atol=5e-3)
    for name in [name for name in want if name not in ("o", "lse")]:
        zero = ~want[name].any(-1)
        assert not got[name][zero].any(), name
        if not zero.all():
            assert_accurate(got[name], want[name], 2 * limit)


def check(args, names=None, d=None, **options):
    got = results(CLIP.call, args, names, d, **options)
    assert_close(got, exact_results(args, names, d, **options))
    return got


LAYOUTS = {
    "single frames": {"chunk_frames": 1},
    "a shorter last chunk": {"chunk_frames": 3},
    "one chunk": {"chunk_frames": 2**40},
    "uneven chunks": {"chunk_frames": [1, 3, 1, 2]},
    "a window": {"chunk_frames": 2, "capacity": 3},
    "a window shorter than a chunk": {"chunk_frames": 3, "capacity": 1},
    "a window that drops nothing": {"chunk_frames": 2, "capacity": 6, "sink": 2},
    "a huge window": {"chunk_frames": 2, "capacity": 2**62, "sink": 2**61},
    "sinks": {"chunk_frames": 1, "capacity": 4, "sink": 2},
    "sinks without a window": {"chunk_frames": 2, "sink": 3},
    "a chunk straddles the sinks": {"chunk_frames": (2, 2, 1, 2), "capacity": 4, "sink": 3},
}


@with_and_without_history
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(layout, history, device):
    check(inputs.clip(2, 7, 37, 1, 32, history=history, device=device, **layout))


@with_and_without_history
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("frame_tokens", [1, 7, 64, 129])
def test_frame_sizes(frame_tokens, head_dim, history, device):
    options = {"capacity": 2, "sink": 1, "history": history, "device": device}
    # A relative error over only a few rows is mostly chance, so small frames come in a batch.
    check(inputs.clip(max(1, 32 // frame_tokens), 4, frame_tokens, 1, head_dim, **options))


@pytest.mark.parametrize("head_dim", [8, 64, 72, 128, 136, 256])
def test_head_sizes(head_dim, dtype, device):
    options = {"capacity": 2, "sink": 1, "history": True, "dtype": dtype, "device": device}
    args = inputs.clip(1, 4, 40, 2, head_dim, **options)
    check(args, d={"o": cotangents(args)["o"]})


def test_fp32_on_the_cpu():
    check(small_clip("cpu", dtype=torch.float32))


@pytest.mark.gpu
@with_and_without_history
@pytest.mark.parametrize(
    "shape", [(1, 6, 1560, 2, 128), (2, 7, 880, 2, 64), (2, 7, 176, 3, 128), (2, 7, 200, 2, 256)]
)
def test_large_frames(shape, history, dtype):
    check(inputs.clip(*shape, chunk_frames=2, history=history, **SINKS, dtype=dtype, device="cuda"))


def test_a_thousand_chunks(device):
    args = inputs.clip(1, 1000, 2, 1, 16, capacity=20, sink=2, history=True)
    d = {name: x.to(device) for name, x in cotangents(args).items()}
    got = results(CLIP.call, mapped(args, lambda x: x.to(device)), d=d)
    assert_close({name: x.cpu() for name, x in got.items()}, exact_results(args))


@pytest.mark.parametrize(
    "names", [QKV, (*QKV, "k_history"), (*QKV, "v_history"), ("q",), ("v_history",)], ids="+".join
)
def test_only_some_inputs_ask_for_gradients(names, device):
    check(small_clip(device), names, {"o": small_clip(device, seed=2).q})


def test_a_loss_on_lse_alone(dtype, device):
    args = small_clip(device, dtype=dtype)
    check(args, d={"lse": cotangents(args)["lse"]})


@pytest.mark.parametrize("scale", [-0.2, 0.0, 0.3])
def test_scales(scale, device):
    check(small_clip(device), scale=scale)


def test_logits_all_far_below_zero(dtype, device):
    """A padded key, whose logit is zero, would take all the weight."""
    args = small_clip(device, dtype=dtype)
    args.q[..., 0] = 32
    args.k[..., 0] = args.k_history[..., 0] = -32
    check(args)


@pytest.mark.parametrize(
    "layout", [fused, every_other_element, misaligned, head_major, batch_inside]
)
def test_views_of_inputs_and_gradients(layout, device):
    args = small_clip(device)
    d = {name: layout(x) for name, x in cotangents(args).items()}
    assert_same_bits(results(CLIP.call, mapped(args, layout), d=d), results(CLIP.call, args))


def test_the_halves_of_one_sequence_are_history_and_clip(device):
    args = small_clip(device)
    k_history, k = torch.cat([args.k_history, args.k], dim=1).chunk(2, dim=1)
    v_history, v = torch.cat([args.v_history, args.v], dim=1).chunk(2, dim=1)
    halves = args._replace(k=k, v=v, k_history=k_history, v_history=v_history)
    assert_same_bits(results(CLIP.call, halves), results(CLIP.call, args))


def test_an_expanded_output_gradient(device):
    args = small_clip(device)
    check(args, d={"o": args.q.new_ones(()).expand_as(args.q)})


@with_and_without_history
@pytest.mark.parametrize(("capacity", "sink"), [(7, 0), (2, 0), (5, 3)])
def test_a_rollout_gives_the_same(capacity, sink, history, device):
    args = small_clip(device, capacity=capacity, sink=sink, history=history)
    cache = longwave.FrameCache(
        2, 9, 2, 64, capacity=capacity, sink=sink, dtype=args.q.dtype, device=device
    )
    outputs = []
    for chunk in zip(*(x.split(18, dim=1) for x in tensors(args).values()), strict=True):
        outputs.append(cache.attend(*chunk[:3]))
        cache.append(*chunk[-2:])
    assert_accurate(CLIP.call(*args), torch.cat(outputs, dim=1), CLIP.limits[args.q.dtype])


def check_that_nan_stays_in_reach(args, frame):
    """The reference slices out what a chunk sees, so it is finite wherever the result must be."""
    for x in tensors(args).values():
        x[-1].unflatten(0, (-1, args.frame_tokens))[frame] = torch.nan
    got, want = results(CLIP.call, args), exact_results(args)
    assert torch.equal(got["o"].isnan(), want["o"].isnan())
    assert all(x[-1].isfinite().any() for x in want.values())
    for name, x in want.items():
        got[name], want[name] = got[name].masked_fill(x.isnan(), 0), x.nan_to_num()
    assert_close(got, want)


@with_and_without_history
@every_kernel
@pytest.mark.parametrize("frame", [0, 3, -1])
def test_nan_reaches_only_the_chunks_that_see_it(frame, head_dim, history, device):
    args = inputs.clip(2, 8, 11, 1, head_dim, capacity=2, history=history, device=device)
    check_that_nan_stays_in_reach(args, frame)


def test_nan_between_the_sinks_and_the_window_reaches_no_later_chunk(device):
    args = inputs.clip(2, 8, 11, 1, 64, **SINKS, device=device)
    check_that_nan_stays_in_reach(args, frame=1)


def test_the_history_of_the_last_chunk_is_not_read(device):
    args = small_clip(device)
    args.k_history[:, -9:] = args.v_history[:, -9:] = torch.nan
    check(args)


@every_kernel
def test_the_same_inputs_give_the_same_bits(head_dim, device):
    args = small_clip(device, frame_tokens=20, head_dim=head_dim)
    first, *others = (results(CLIP.call, args) for _ in range(3))
    assert_same_bits(others, [first, first])


@pytest.mark.parametrize("shape", [(0, 4, 3, 2, 8), (2, 0, 3, 2, 8)], ids=["batch", "frames"])
@pytest.mark.parametrize("is_listed", [False, True], ids=["number", "list"])
def test_empty_inputs(is_listed, shape, device):
    chunks = [1] * shape[1] if is_listed else 1
    args = inputs.clip(*shape, chunk_frames=chunks, history=True, device=device)
    want = tensors(args) | cotangents(args)
    assert_same_bits(results(CLIP.call, args), want)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("frame_tokens", value) for value in (0, -9, 10, 2**40)),
        *(("chunk_frames", value) for value in (0, -1, [], [3, 3], [4, 4], [7, 0], [8, -1])),
        ("chunk_frames", [2**63 - 1, 2**63 - 1, 9]),
        *(("capacity", value) for value in (0, -1)),
        *(("sink", value) for value in (-1, 3, 2**40)),
    ],
    ids=str,
)
def test_a_bad_layout_is_named(name, value, device):
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        CLIP.call(*small_clip(device)._replace(**{name: value}))


X = torch.zeros(2, 4, 1, 8)


@pytest.mark.parametrize(
    "history",
    [X, (X,), (X, X, X), (X, None), (None, X), (X, 1.0), "kv"],
    ids=["tensor", "one", "three", "no values", "no keys", "number", "string"],
)
def test_a_history_that_is_no_pair_of_tensors_is_named(history):
    with pytest.raises((TypeError, ValueError), match=r"^([kv]_)?history: expected"):
        longwave.block_causal_attention(X, X, X, frame_tokens=2, chunk_frames=1, history=history)


def test_autocast_returns_gradients_in_the_dtype_of_the_inputs(dtype, device):
    args = small_clip(device, dtype=dtype)
    mixed = torch.autocast(device, dtype)(CLIP.call)
    got = results(mixed, mapped(args, torch.Tensor.float), d=cotangents(args))
    want = results(CLIP.call, args)
    assert_same_bits(got, want | {name: want[name].float() for name in tensors(args)})


@pytest.mark.parametrize(
    "options", [{}, {"history": False, "chunk_frames": [1, 4, 2]}], ids=["history", "list"]
)
def test_both_passes_compile_as_one_graph_for_any_frame_size(options, device):
    call = compiled(CLIP.call, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for frame_tokens in (9, 11):
            args = small_clip(device, frame_tokens, **options)
            assert_same_bits(results(call, args), results(CLIP.call, args))


def test_a_tensor_given_several_times_gets_every_gradient_when_compiled(device):
    args = small_clip(device)
    x = args.q.requires_grad_()
    got, want = (
        torch.autograd.grad(call(x, x, x, x, x, *args[5:], scale=0.02), x, args.v)[0]
        for call in (compiled(CLIP.call), CLIP.reference)
    )
    assert_accurate(got, want, 2 * CLIP.limits[x.dtype])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(use_reentrant, device):
    args = small_clip(device)
    d_o = cotangents(args)["o"]
    want = results(CLIP.call, args, d={"o": d_o})
    mapped(args, torch.Tensor.requires_grad_)
    checkpoint(CLIP.call, *args, use_reentrant=use_reentrant).backward(d_o)
    for name, x in tensors(args).items():
        assert torch.equal(x.grad, want[name]), name


def test_opcheck(device):
    args, ops = small_clip(device), torch.ops.longwave
    plain = (*args[:3], None, None, 9, None, [3, 4], None, 0, 0.1)
    forced = (*args[:7], [], *args[7:], None)
    leaves = [x.detach().requires_grad_() for x in args[:5]]
    o, lse = ops.block_causal_attention(*forced, True)
    calls = [
        (ops.block_causal_attention, (*plain, False)),
        (ops.block_causal_attention, (*leaves, *forced[5:], True)),
        (ops.block_causal_backward, (*forced, o, lse, args.q, lse, False, True)),
    ]
    for operator, arguments in calls:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@st.composite
def clips(draw):
    chunks = draw(st.lists(st.integers(1, 3), min_size=1, max_size=5))
    capacity = draw(st.none() | st.integers(1, 6))
    batch, frame_tokens, heads = (draw(st.integers(*x)) for x in [(1, 2), (4, 50), (1, 2)])
    return (batch, sum(chunks), frame_tokens, heads, 8 * draw(st.integers(2, 20))), {
        "chunk_frames": draw(st.sampled_from([chunks, chunks[0]])),
        "capacity": capacity,
        "sink": draw(st.integers(0, (capacity or 1) - 1)),
        "history": draw(st.booleans()),
        "dtype": draw(st.sampled_from([torch.bfloat16, torch.float16])),
    }


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(clip=clips())
def test_any_clip(clip, device):
    shape, options = clip
    check(inputs.clip(*shape, **options, device=device))


def large_clip(head_dim, history, **options):
    """Enough heads and readers of a key for Hopper's fused backward kernel, even with SINKS."""
    heads = 12 * (2 if head_dim <= 64 else 1) * (2 if history else 1)
    options = {"chunk_frames": 2, "history": history, "device": "cuda"} | options
    return inputs.clip(2, 10, 333, heads, head_dim, **options)


def check_twice(args, names=None):
    assert_same_bits(check(args, names), results(CLIP.call, args, names))


LARGE_LAYOUTS = {
    "all frames": {},
    "a window": {"capacity": 3},
    "sinks": SINKS,
    "a chunk straddles the sinks": {"chunk_frames": [1, 3, 1, 2, 3], "capacity": 4, "sink": 2},
}


@pytest.mark.gpu
@with_and_without_history
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("layout", LARGE_LAYOUTS.values(), ids=LARGE_LAYOUTS)
def test_large_clips(layout, head_dim, history):
    check_twice(large_clip(head_dim, history, **layout))


@pytest.mark.gpu
@with_and_without_history
@pytest.mark.parametrize("head_dim", [40, 96])
def test_large_clips_with_padded_heads(head_dim, history):
    check_twice(large_clip(head_dim, history, **SINKS))


@pytest.mark.gpu
@pytest.mark.parametrize("names", [QKV, (*QKV, "k_history"), (*QKV, "v_history")], ids="+".join)
def test_large_clips_with_some_gradients(names):
    check_twice(large_clip(128, history=True, **SINKS), names)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(1, 10, 333, 32, 128), (1, 64, 50, 20, 64)], ids=["groups of heads", "small chunks"]
)
def test_large_clips_of_other_shapes(shape):
    check_twice(inputs.clip(*shape, chunk_frames=2, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [fused, batch_inside])
def test_views_of_a_large_clip(layout):
    args = large_clip(128, history=True, **SINKS)
    d = {name: layout(x) for name, x in cotangents(args).items()}
    assert_same_bits(results(CLIP.call, mapped(args, layout), d=d), results(CLIP.call, args))


@pytest.mark.gpu
@with_and_without_history
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("frame", [0, -2])
def test_nan_in_a_large_clip_reaches_only_the_chunks_that_see_it(frame, head_dim, history):
    check_that_nan_stays_in_reach(large_clip(head_dim, history, capacity=3), frame)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_large_clip_with_logits_all_far_below_zero(head_dim):
    args = large_clip(head_dim, history=False, **SINKS)
    args.q[..., 0], args.k[..., 0] = 40, -40
    check_twice(args)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "make",
    [
        lambda seed: inputs.clip(1, 200, 3, 1, 64, **SINKS, device="cuda", seed=seed),
        lambda seed: large_clip(128, history=True, **SINKS, seed=seed),
    ],
    ids=["many chunks", "large"],
)
def test_a_graph_of_both_passes_replays_on_new_contents(make):
    args = make(0)
    d = cotangents(args)
    results(CLIP.call, args, d=d)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = results(CLIP.call, args, d=d)
    for seed in (2, 3):
        fresh = make(seed)
        for name, x in tensors(args).items():
            x.copy_(getattr(fresh, name))
        graph.replay()
        assert_same_bits(got, results(CLIP.call, fresh, d=d))
