import io
from pathlib import Path

import pytest
import torch
from reference import inputs
from reference.accuracy import VIDEO_LIMITS, assert_accurate
from torch.nn.functional import scaled_dot_product_attention

import longwave

BATCH, TOKENS, HEADS, HEAD_DIM = 3, 37, 2, 72
BF16 = torch.bfloat16


class Rollout:
    """A cache beside its model: for each request, a plain list of (2, S, NH, D) frames."""

    def __init__(self, device, capacity=5, sink=2, dtype=BF16):
        self.cache = longwave.FrameCache(
            BATCH, TOKENS, HEADS, HEAD_DIM, capacity=capacity, sink=sink, dtype=dtype, device=device
        )
        self.lists = [[] for _ in range(BATCH)]
        self.random, self.dtype = inputs.Random(device, seed=0), dtype

    def chunk(self, frames, batch=BATCH):
        """q, k and v, as slices of a fused projection."""
        shape = (batch, frames * TOKENS, 3, HEADS, HEAD_DIM)
        return self.random.normal(*shape, dtype=self.dtype).unbind(2)

    def remember(self, k, v):
        for held, request in zip(self.lists, torch.stack([k, v], dim=1), strict=True):
            held.extend(request.split(TOKENS, dim=1))
            del held[self.cache.sink : self.cache.sink + max(0, len(held) - self.cache.capacity)]

    def append(self, *frame_counts):
        for frames in frame_counts:
            _, k, v = self.chunk(frames)
            self.cache.append(k, v)
            self.remember(k, v)
        return self

    def assert_holds_the_lists(self):
        cache = self.cache
        assert cache.cache_frames.tolist() == list(map(len, self.lists))
        pools = torch.stack([cache.k_cache, cache.v_cache], dim=2).cpu()
        for pool, table, held in zip(pools, cache.frame_table.tolist(), self.lists, strict=True):
            for position, frame in enumerate(held):
                assert torch.equal(pool[table[position]], frame.cpu())

    def assert_attention(self, o, q, k, v):
        for b, held in enumerate(self.lists):
            keys, values = torch.cat([*held, torch.stack([k[b], v[b]])], dim=1)
            heads = (x.double().transpose(0, 1) for x in (q[b], keys, values))
            want = scaled_dot_product_attention(*heads).transpose(0, 1)
            assert_accurate(o[b : b + 1], want[None], VIDEO_LIMITS[o.dtype])


@pytest.mark.parametrize(
    ("capacity", "sink", "frames"), [(1, 0, 1), (7, 0, 3), (5, 2, 3), (7, 4, 3), (4, 3, 1)]
)
def test_a_rollout_through_the_wrap_around(capacity, sink, frames, dtype, device):
    rollout = Rollout(device, capacity, sink, dtype)
    for _ in range(6):
        q, k, v = rollout.chunk(frames)
        rollout.assert_attention(rollout.cache.attend(q, k, v), q, k, v)
        rollout.cache.append(k, v)
        rollout.remember(k, v)
        rollout.assert_holds_the_lists()
    assert rollout.cache.frames_seen.tolist() == [6 * frames] * BATCH


def test_appending_touches_only_the_slots_of_the_new_frames(device):
    rollout = Rollout(device).append(3, 3)
    before = rollout.cache.k_cache.clone()
    changed = (rollout.append(1).cache.k_cache != before).flatten(2).any(2)
    assert changed.sum(1).tolist() == [1] * BATCH


def test_attend_passes_its_options_on(device):
    rollout = Rollout(device).append(3, 3)
    q, k, v = rollout.chunk(1)
    bias = torch.zeros(BATCH, 5, device=device)
    bias[:, 3:] = -torch.inf
    o, lse = rollout.cache.attend(q, k, v, frame_bias=bias, return_lse=True)
    rollout.lists = [held[:3] for held in rollout.lists]
    rollout.assert_attention(o, q, k, v)
    assert lse.shape == (BATCH, HEADS, TOKENS)


@pytest.mark.parametrize(("sink", "window"), [(0, 0), (0, 2), (2, 2), (2, 4), (2, 6), (1, 2**40)])
def test_a_window_sees_the_sinks_and_the_latest_frames(sink, window, device):
    """The requests hold different numbers of frames, and two of them wrap around."""
    rollout = Rollout(device, capacity=6, sink=sink).append(3, 2)
    rollout.cache.reset([1])
    rollout.lists[1] = []
    for frames in (1, 2, 2):
        held, (q, k, v) = rollout.append(frames).lists, rollout.chunk(1)
        o = rollout.cache.attend(q, k, v, window=window)
        assert torch.equal(rollout.cache.snapshot().attend(q, k, v, window=window), o)
        rollout.lists = [x[:sink] + x[sink + max(len(x) - window, 0) :] for x in held]
        rollout.assert_attention(o, q, k, v)
        rollout.lists = held


def test_a_window_adds_to_a_frame_bias_and_leaves_it_unchanged(device):
    rollout = Rollout(device).append(3, 3)
    attend, chunk = rollout.cache.attend, rollout.chunk(1)
    bias = torch.tensor([[0.5, -torch.inf, 1.0, 2.0, -1.0]] * BATCH, device=device)
    o = attend(*chunk, window=3, frame_bias=bias)
    assert bias[:, 2:].isfinite().all()
    bias[:, 2:4] = -torch.inf
    assert torch.equal(o, attend(*chunk, frame_bias=bias))


@pytest.mark.parametrize("window", [1, -1, 2.5, "3", torch.tensor(3)], ids=repr)
def test_a_bad_window_is_named(window):
    rollout = Rollout("cpu", sink=2)
    for source in (rollout.cache, rollout.cache.snapshot()):
        with pytest.raises(ValueError, match=r"^window: expected"):
            source.attend(*rollout.chunk(1), window=window)


@pytest.mark.parametrize(
    "bias", [1.0, torch.zeros(BATCH, 4), torch.zeros(BATCH, 5, dtype=torch.int32)]
)
def test_a_bad_frame_bias_is_named_beside_a_window(bias):
    rollout = Rollout("cpu").append(3)
    with pytest.raises((TypeError, ValueError), match=r"^frame_bias: expected"):
        rollout.cache.attend(*rollout.chunk(1), window=2, frame_bias=bias)


@pytest.mark.parametrize(
    "requests",
    [[2, 0], torch.tensor([0, 2, 2], dtype=torch.int32), torch.tensor([True, False, True])],
    ids=["list", "indices", "mask"],
)
def test_single_requests_start_again_with_new_sinks(requests, device):
    rollout = Rollout(device).append(3, 3)
    rollout.cache.reset(requests.to(device) if torch.is_tensor(requests) else requests)
    rollout.lists[0], rollout.lists[2] = [], []
    rollout.assert_holds_the_lists()
    rollout.append(1, 3, 2).assert_holds_the_lists()


def test_resetting_none_and_all(device):
    rollout = Rollout(device).append(2)
    rollout.cache.reset([])
    rollout.assert_holds_the_lists()
    rollout.cache.reset()
    assert not rollout.cache.cache_frames.any()
    assert not rollout.cache.frames_seen.any()


@pytest.mark.parametrize(("start", "frames"), [(0, 5), (1, 3), (-2, 2), (-5, 1)])
@pytest.mark.parametrize("only", [None, 1])
def test_rewriting_cached_frames(start, frames, only, device):
    rollout = Rollout(device).append(3, 3, 1)
    lists = rollout.lists if only is None else [rollout.lists[only]]
    _, k, v = rollout.chunk(frames, batch=len(lists))
    rollout.cache.rewrite(k, v, start=start, request=only)
    for held, request in zip(lists, torch.stack([k, v], dim=1), strict=True):
        held[start % 5 : start % 5 + frames] = request.split(TOKENS, dim=1)
    rollout.assert_holds_the_lists()
    rollout.append(2).assert_holds_the_lists()


REFUSALS = {
    "too many frames": ("capacity - sink = 3", lambda cache, k: cache.append(k, k)),
    "part of a frame": ("whole frames", lambda cache, k: cache.append(k[:, :5], k[:, :5])),
    "one request": ("k: expected shape", lambda cache, k: cache.append(k[:1], k[:1])),
    "another dtype": ("k: expected the dtype", lambda cache, k: cache.append(k.half(), k.half())),
    "short v": ("v: expected the shape", lambda cache, k: cache.append(k, k[:, :TOKENS])),
    "past the newest": ("start", lambda cache, k: cache.rewrite(k, k, start=-3)),
    "past the capacity": ("start", lambda cache, k: cache.rewrite(k, k, start=2)),
    "no such request": ("request", lambda cache, k: cache.rewrite(k, k, start=0, request=3)),
    "no such requests": ("requests", lambda cache, _: cache.reset([0, 3])),
    "a short mask": ("requests", lambda cache, _: cache.reset(torch.tensor([True]))),
}


@pytest.mark.parametrize(("message", "call"), REFUSALS.values(), ids=REFUSALS)
def test_a_refusal_leaves_the_cache_unchanged(message, call, device):
    rollout = Rollout(device).append(3, 3)
    with pytest.raises(ValueError, match=message):
        call(rollout.cache, rollout.chunk(4)[1])
    rollout.assert_holds_the_lists()


@pytest.mark.parametrize(
    ("message", "sizes"),
    [
        ("sink", {"sink": 4}),
        ("sink", {"sink": -1}),
        ("capacity", {"capacity": 0}),
        ("frame_tokens", {"frame_tokens": -1}),
        ("multiple of 8", {"head_dim": 12}),
    ],
)
def test_a_geometry_that_cannot_work(message, sizes, device):
    sound = {"batch": 1, "frame_tokens": 2, "heads": 1, "head_dim": 8, "capacity": 4}
    with pytest.raises(ValueError, match=message):
        longwave.FrameCache(**sound | sizes, dtype=BF16, device=device)


def test_append_casts_under_autocast_and_records_no_history(device):
    rollout = Rollout(device)
    _, k, v = rollout.chunk(2)
    with torch.autocast(device, BF16):
        rollout.cache.append(k.float().requires_grad_(), v.float().requires_grad_())
    rollout.remember(k, v)
    rollout.assert_holds_the_lists()
    assert not rollout.cache.k_cache.requires_grad


def test_a_saved_state_resumes_in_place(device):
    rollout, file = Rollout(device).append(3, 3, 1), io.BytesIO()
    state, lists = rollout.cache.state_dict(), [list(held) for held in rollout.lists]
    address = rollout.append(2).cache.k_cache.data_ptr()
    torch.save(state, file)
    file.seek(0)
    rollout.cache.load_state_dict(torch.load(file, map_location="cpu"))
    rollout.lists = lists
    rollout.assert_holds_the_lists()
    rollout.append(2).assert_holds_the_lists()
    assert rollout.cache.k_cache.data_ptr() == address


def test_version_1_of_the_format(device):
    """Six frames, each filled with its number, have passed through four slots and one sink."""
    keys = torch.tensor([0, 4, 5, 3], dtype=BF16).view(1, 4, 1, 1, 1).expand(1, 4, 1, 1, 8)
    seen = torch.tensor([6])
    stored = {"version": 1, "sink": 1, "k_cache": keys, "v_cache": -keys, "frames_seen": seen}
    written, loaded = (
        longwave.FrameCache(1, 1, 1, 8, capacity=4, sink=1, dtype=BF16, device=device) for _ in "ab"
    )
    for frame in torch.arange(6, dtype=BF16, device=device):
        written.append(frame.expand(1, 1, 1, 8), -frame.expand(1, 1, 1, 8))
    torch.testing.assert_close(written.state_dict(), stored, check_device=False)
    loaded.load_state_dict(stored)
    assert loaded.frame_table.tolist() == [[0, 3, 1, 2]]


@pytest.mark.parametrize(
    "change",
    [{"version": 2}, {"sink": 1}, {"v_cache": torch.zeros(3)}, {"frames_seen": None}],
    ids=lambda change: next(iter(change)),
)
def test_a_state_of_another_format_or_geometry(change, device):
    rollout = Rollout(device)
    state = rollout.cache.state_dict() | change
    with pytest.raises(ValueError, match=next(iter(change))):
        rollout.append(2).cache.load_state_dict(state)
    rollout.assert_holds_the_lists()


@pytest.mark.parametrize("count", [-4, 2**62 + 1])
def test_a_state_with_a_bad_count(count):
    rollout = Rollout("cpu")
    state = rollout.cache.state_dict()
    state["frames_seen"][1] = count
    with pytest.raises(ValueError, match=r"frames_seen\[1\]"):
        rollout.append(2).cache.load_state_dict(state)
    rollout.assert_holds_the_lists()


def test_a_cache_pickled_by_version_0_1_0():
    """Four frames of two tokens have passed through three slots and one sink."""
    cache = torch.load(Path(__file__).parent / "data/frame_cache_0.1.0.pt", weights_only=False)
    frames = torch.arange(80.0).view(5, 1, 2, 1, 8)
    cache.append(frames[4] / 64, -frames[4])
    zeros, seen = torch.zeros(1, 2, 1, 8), frames[[0, 3, 4]]
    assert torch.equal(cache.k_cache[0, cache.frame_table[0]], seen[:, 0] / 64)
    o = cache.attend(zeros, zeros, zeros)
    torch.testing.assert_close(o[0, 0], -seen.sum((0, 1, 2)) / 8)


def denoise_and_commit(cache, q, k, v, finished):
    o = cache.attend(q, k, v)
    cache.append(k, v)
    cache.reset(finished)
    return o


def follow(rollout, step, device):
    """Checks `step(q, k, v, finished)` through the wrap-around and the reset of one request."""
    for index in range(7):
        q, k, v = rollout.chunk(2)
        finished = torch.tensor([False, index == 3, False], device=device)
        rollout.assert_attention(step(q, k, v, finished), q, k, v)
        rollout.remember(k, v)
        if index == 3:
            rollout.lists[1] = []
    rollout.assert_holds_the_lists()


def test_one_compiled_graph_serves_a_rollout(device):
    rollout = Rollout(device)
    torch.compiler.reset()
    compiled = torch.compile(denoise_and_commit, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        follow(rollout, lambda *args: compiled(rollout.cache, *args), device)


@pytest.mark.gpu
def test_one_cuda_graph_serves_a_rollout():
    rollout, graph = Rollout("cuda"), torch.cuda.CUDAGraph()
    buffers = [*rollout.chunk(2), torch.zeros(BATCH, dtype=torch.bool, device="cuda")]
    with torch.cuda.graph(graph):
        o = denoise_and_commit(rollout.cache, *buffers)

    def replay(*args):
        for buffer, x in zip(buffers, args, strict=True):
            buffer.copy_(x)
        graph.replay()
        return o

    follow(rollout, replay, "cuda")


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("count", [-7, 2**63 - 1])
def test_a_corrupt_count_or_table_spoils_only_its_request(count):
    rollout = Rollout("cuda").append(3)
    cache = rollout.cache
    before = cache.k_cache[0].clone()
    cache.frames_seen[0] = count
    cache.frame_table.fill_(2**30)
    rollout.append(3)
    assert torch.equal(cache.k_cache[0], before)
    spoilt = cache.attend(*rollout.chunk(1)).isnan().flatten(1)
    assert spoilt[0].all()
    assert not spoilt[1:].any()
    cache.reset(torch.tensor([0, -1, 99], device="cuda"))
    rollout.lists[0] = []
    rollout.assert_holds_the_lists()


@pytest.mark.gpu
def test_a_pool_past_two_to_the_31():
    cache = longwave.FrameCache(1, 1560, 40, 128, capacity=270, dtype=BF16, device="cuda")
    cache.frames_seen.fill_(269)
    k, v = inputs.Random("cuda", seed=0).normal(2, 1, 2 * 1560, 40, 128, dtype=BF16)
    cache.append(k, v)
    assert torch.equal(cache.k_cache[:, [269, 0]].flatten(1, 2), k)
    assert torch.equal(cache.v_cache[:, [269, 0]].flatten(1, 2), v)
