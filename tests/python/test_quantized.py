"""FrameCache(quantized=True)."""

import io
import random

import pytest
import reference
import torch
from reference import inputs, quantized
from reference.accuracy import QUANTIZED_LIMIT, assert_accurate, relative_error

import longwave

BF16 = torch.bfloat16
# What normal inputs reach, with room for small samples.
NORMAL_LIMIT = 3e-2


class Twins:
    """An 8-bit cache and a 16-bit one, which are given the same calls."""

    def __init__(self, device, tokens=37, dim=72, batch=2, heads=2, dtype=BF16, **options):
        self.sizes = batch, tokens, heads, dim
        self.options = {"capacity": 5, "sink": 1, "dtype": dtype, "device": device} | options
        self.cache, self.wide = self.make(True), self.make(False)
        self.random = inputs.Random(device, seed=0)

    def make(self, is_quantized, **changes):
        return longwave.FrameCache(*self.sizes, **self.options | changes, quantized=is_quantized)

    def chunk(self, frames=1, batch=None):
        """q, k and v, as slices of a fused projection."""
        requests, tokens, *rest = self.sizes
        shape = (batch or requests, frames * tokens, 3, *rest)
        return self.random.normal(*shape, dtype=self.options["dtype"]).unbind(2)

    def both(self, method, *args, **options):
        for cache in self.cache, self.wide:
            getattr(cache, method)(*args, **options)

    def append(self, *frame_counts):
        for frames in frame_counts:
            self.both("append", *self.chunk(frames)[1:])
        return self

    def exact(self, chunk, **options):
        wide = self.wide
        history = wide.k_cache, wide.v_cache, wide.frame_table, wide.cache_frames
        return reference.causal_video_cache_attention(
            *chunk, *history, wide.frame_tokens, **options
        )

    def check(self, chunk=None, limit=NORMAL_LIMIT, **options):
        chunk = chunk or self.chunk()
        o = self.cache.attend(*chunk, **options)
        assert o.dtype == chunk[0].dtype
        assert_accurate(o, self.exact(chunk, **options), limit)
        return o


def same_states(a, b):
    return a.keys() == b.keys() and all(
        torch.equal(x, b[name]) if torch.is_tensor(x) else x == b[name] for name, x in a.items()
    )


@pytest.mark.parametrize("dim", [8, 64, 72, 128, 136, 256])
@pytest.mark.parametrize("tokens", [3, 129, 250])
def test_a_rollout_that_evicts(tokens, dim, dtype, device):
    twins = Twins(device, tokens, dim, dtype=dtype, capacity=3)
    for frames in 1, 2, 2:
        chunk = twins.chunk(frames)
        twins.check(chunk)
        twins.both("append", *chunk[1:])
    twins.check()


@pytest.mark.parametrize("seed", range(12))
def test_random_rollouts(seed, device):
    choose = random.Random(seed)
    tokens, dim = choose.randint(1, 700 if device == "cuda" else 260), 8 * choose.randint(2, 32)
    twins = Twins(device, tokens, dim, batch=3, heads=choose.randint(1, 2), capacity=4)
    for _ in range(3):
        twins.append(choose.randint(1, 3))
        twins.both("reset", choose.sample(range(3), choose.randint(0, 1)))
    twins.check(twins.chunk(choose.randint(1, 2)))


def check_hard_input(name, device, frames, tokens):
    rollout = quantized.normal(inputs.Random(device, seed=0), frames, tokens)
    quantized.HARD_INPUTS[name](rollout)
    q, k, v = rollout = quantized.Rollout(*(x.to(BF16) for x in rollout))
    cache = Twins(device, tokens, 128, batch=1, capacity=frames).cache
    cache.append(k[:, :-1].flatten(1, 2), v[:, :-1].flatten(1, 2))
    assert_accurate(cache.attend(q[:, 0], k[:, -1], v[:, -1]), rollout.exact(), QUANTIZED_LIMIT)


@pytest.mark.parametrize("name", quantized.HARD_INPUTS)
def test_hard_inputs(name, device):
    check_hard_input(name, device, 120, 60)


@pytest.mark.gpu
@pytest.mark.parametrize("frames", [22, 84])
@pytest.mark.parametrize("name", quantized.HARD_INPUTS)
def test_hard_inputs_past_32000_keys(name, frames):
    check_hard_input(name, "cuda", frames, 1560)


def test_small_value_channels_keep_their_precision_beside_large_ones(device):
    twins = Twins(device, 130, 64)
    q, k, v = twins.chunk(2)
    v[..., 32:] *= 1000
    twins.both("append", k, v)
    o = twins.cache.attend(q, k, v)
    assert relative_error(o[..., :32], twins.exact((q, k, v))[..., :32]) < NORMAL_LIMIT


@pytest.mark.parametrize("size", [1e-20, 1e-4, 1e4, 1e20])
def test_only_the_product_of_queries_and_keys_counts(size, device):
    twins = Twins(device)
    q, k, v = twins.chunk(2)
    chunk = q * size, k / size, v * size
    twins.both("append", *chunk[1:])
    twins.check(chunk)


@pytest.mark.parametrize("size", [3, 6, 10, 20, 1e3, 1e6, 1e12])
def test_large_logits_pick_the_right_key(size, device):
    """Each key also has its opposite, so logits span the most that their norms allow."""
    twins = Twins(device, 130, 128)
    _, k, v = twins.chunk(2)
    k[:, 1::2] = -k[:, ::2]
    twins.both("append", k, v)
    assert_accurate(twins.cache.attend(size * k, *twins.chunk(2)[1:]), v, NORMAL_LIMIT)


def test_equal_weights_on_the_largest_values(device):
    """They give the widest tile its largest sums."""
    twins = Twins(device, 256)
    q, k, v = twins.chunk()
    signs = v[:, :1].sign().expand_as(v)
    twins.both("append", k, signs)
    assert torch.equal(twins.cache.attend(0 * q, k, signs), signs)


@pytest.mark.parametrize("zeroed", ["q", "k", "qk", "v"])
@pytest.mark.parametrize("tokens", [1, 5, 131])
def test_zeros_leave_the_padding_of_a_tile_masked(tokens, zeroed, device):
    twins = Twins(device, tokens)
    chunk = [x * (name not in zeroed) for name, x in zip("qkv", twins.chunk(2), strict=True)]
    twins.both("append", *chunk[1:])
    o, lse = twins.cache.attend(*chunk, return_lse=True)
    want, want_lse = twins.exact(chunk, return_lse=True)
    assert torch.dist(o.double(), want) <= NORMAL_LIMIT * want.norm()
    assert (lse - want_lse).abs().max() < 0.05


@pytest.mark.parametrize("scale", [None, 0.05, -0.1, 0.0])
def test_scale_bias_and_lse(scale, device):
    twins = Twins(device).append(3, 3)
    bias = twins.random.normal(2, 5)
    bias[0, 2], bias[1, 0] = -torch.inf, 20
    chunk, options = twins.chunk(2), {"scale": scale, "frame_bias": bias, "return_lse": True}
    (o, lse), (want, want_lse) = (
        twins.cache.attend(*chunk, **options),
        twins.exact(chunk, **options),
    )
    assert_accurate(o, want, NORMAL_LIMIT)
    assert (lse - want_lse).abs().max() < 0.05


def test_a_window_and_more_frames_than_one_mma_has_columns(device):
    twins = Twins(device, 20, capacity=40).append(39, 4)
    chunk = twins.chunk(9)
    twins.check(chunk)
    o = twins.cache.attend(*chunk, window=11)
    assert_accurate(o, twins.wide.attend(*chunk, window=11), NORMAL_LIMIT)


def test_rewriting_and_resetting(device):
    twins = Twins(device).append(4, 2)
    twins.both("rewrite", *twins.chunk(2)[1:], start=-2)
    twins.both("rewrite", *twins.chunk(1, batch=1)[1:], start=0, request=1)
    twins.check()
    twins.both("reset", [0])
    twins.append(1).check()


def test_unused_and_hidden_slots_may_hold_nan(device):
    twins = Twins(device, 130)
    _, k, v = twins.chunk(4)
    twins.both("append", k * torch.nan, v * torch.nan)
    twins.both("reset")
    chunk = twins.append(2).chunk()
    o = twins.check(chunk)
    twins.cache.append(chunk[1] * torch.nan, chunk[2] * torch.nan)
    bias = torch.zeros(2, 5, device=device)
    bias[:, 2] = -torch.inf
    assert torch.equal(twins.cache.attend(*chunk, frame_bias=bias), o)


@pytest.mark.parametrize("which", [1, 2], ids=["key", "value"])
@pytest.mark.parametrize("token", [0, 1, 200])
def test_a_cached_nan_reaches_its_head_alone(token, which, device):
    twins = Twins(device, 201)
    chunk = twins.chunk()
    chunk[which][1, token, 0, 3] = torch.nan
    twins.both("append", *chunk[1:])
    chunk = twins.chunk()
    assert torch.equal(twins.cache.attend(*chunk).isnan(), twins.exact(chunk).isnan())


def test_any_strides_give_the_same_bits(device):
    twins = Twins(device)
    chunk = twins.chunk(2)
    transposed = [x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0) for x in chunk]
    other = twins.make(True)
    twins.cache.append(*chunk[1:])
    other.append(*transposed[1:])
    assert same_states(twins.cache.state_dict(), other.state_dict())
    assert torch.equal(twins.cache.attend(*chunk), other.attend(*transposed))


def test_autocast(device):
    twins = Twins(device).append(2)
    chunk = twins.chunk()
    with torch.autocast(device, BF16):
        o = twins.cache.attend(*(x.float() for x in chunk))
    assert torch.equal(o, twins.cache.attend(*chunk))


def test_fp32_on_the_cpu():
    Twins("cpu", dtype=torch.float32).append(3).check()


def test_no_requests_and_no_frames(device):
    for twins, frames in (Twins(device, batch=0), 1), (Twins(device), 0):
        chunk = twins.chunk(frames)
        twins.cache.append(*chunk[1:])
        assert twins.cache.attend(*chunk).shape == chunk[0].shape


def test_a_snapshot_outlives_an_append_but_not_its_frames(device):
    twins = Twins(device).append(3)
    chunk, snapshot = twins.chunk(), twins.cache.snapshot()
    o = twins.check(chunk)
    twins.append(2)
    assert torch.equal(snapshot.attend(*chunk), o)
    twins.append(1)
    if device == "cuda":
        assert snapshot.attend(*chunk).isnan().all()
    else:
        with pytest.raises(ValueError, match="FrameCache"):
            snapshot.attend(*chunk)


@pytest.mark.parametrize("which", range(3))
def test_a_backward_pass_is_refused(which, device):
    twins = Twins(device).append(2)
    chunk = [x.clone() for x in twins.chunk()]
    want = twins.cache.attend(*chunk)
    chunk[which].requires_grad_()
    o = twins.cache.attend(*chunk)
    assert torch.equal(o, want)
    with pytest.raises(NotImplementedError, match="quantized"):
        o.sum().backward()


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("^k: .*dtype", lambda cache, q, k, v: cache.append(k.half(), v.half())),
        ("^k: .*shape", lambda cache, q, k, v: cache.append(k[..., :64], v[..., :64])),
        ("^k: .*whole frames", lambda cache, q, k, v: cache.append(k[:, 1:], v[:, 1:])),
        ("^v: ", lambda cache, q, k, v: cache.append(k, v[:1])),
        ("^start: ", lambda cache, q, k, v: cache.rewrite(k, v, start=5)),
        ("^q: .*dtype", lambda cache, *chunk: cache.attend(*(x.half() for x in chunk))),
        ("^q: .*shape", lambda cache, *chunk: cache.attend(*(x[:, :, :1] for x in chunk))),
        ("^q: .*whole frames", lambda cache, *chunk: cache.attend(*(x[:, 1:] for x in chunk))),
    ],
)
def test_a_refusal_leaves_the_cache_unchanged(message, call, device):
    twins = Twins(device).append(2)
    before = twins.cache.state_dict()
    with pytest.raises(ValueError, match=message):
        call(twins.cache, *twins.chunk())
    assert same_states(twins.cache.state_dict(), before)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("head_dim", {"dim": 12}), ("head_dim", {"dim": 264}), ("frame_tokens", {"tokens": 2**23})],
)
def test_sizes_that_the_format_cannot_hold(name, sizes):
    with pytest.raises(ValueError, match=f"^{name}: "):
        Twins("cpu", **sizes)


@pytest.mark.parametrize("dim", [64, 80, 128, 256])
@pytest.mark.parametrize("tokens", [64, 256, 390, 880, 1024, 1560, 3600])
def test_it_takes_at_most_53_percent_of_the_memory(tokens, dim):
    twins = Twins("cpu", tokens, dim, batch=1, heads=1)
    narrow, wide = (
        sum(x.nbytes for x in cache.state_dict().values() if torch.is_tensor(x))
        for cache in (twins.cache, twins.wide)
    )
    assert narrow <= 0.53 * wide


def test_a_saved_state_resumes_on_any_device(device):
    twins = Twins(device).append(4, 3)
    file = io.BytesIO()
    torch.save(twins.cache.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    chunk, again, on_cpu = twins.chunk(), twins.make(True), twins.make(True, device="cpu")
    again.load_state_dict(state)
    on_cpu.load_state_dict(state)
    assert torch.equal(again.attend(*chunk), twins.check(chunk))
    o = on_cpu.attend(*(x.cpu() for x in chunk))
    assert_accurate(o, twins.exact(chunk).cpu(), NORMAL_LIMIT)


def test_a_state_of_version_1_is_quantized_as_it_loads(device):
    twins = Twins(device).append(4, 3)
    state, again = twins.wide.state_dict(), twins.make(True)
    assert state["version"] == 1
    again.load_state_dict(state)
    assert same_states(again.state_dict(), twins.cache.state_dict())


def test_states_that_do_not_fit():
    twins = Twins("cpu").append(2)
    before = twins.cache.state_dict()
    with pytest.raises(ValueError, match=r"state\['version'\]"):
        twins.wide.load_state_dict(before)
    other = Twins("cpu", tokens=38)  # which has pools of the same shape
    with pytest.raises(ValueError, match=r"state\['frame_tokens'\]"):
        twins.cache.load_state_dict(other.cache.state_dict())
    with pytest.raises(ValueError, match=r"state\['k_cache'\]"):
        twins.cache.load_state_dict(other.wide.state_dict())
    assert same_states(twins.cache.state_dict(), before)


@pytest.mark.parametrize(
    ("tokens", "dim", "tile"), [(420, 24, 224), (100, 64, 128), (470, 128, 256), (420, 136, 128)]
)
def test_version_2_of_the_format(tokens, dim, tile, device):
    """Decodes a frame as the manual describes it."""
    twins = Twins(device, tokens, dim, batch=1, heads=1).append(1)
    state = twins.cache.state_dict()
    assert (state["version"], state["frame_tokens"]) == (2, tokens)
    keys, values, centre = (state[x][0, 0, 0].cpu() for x in ("k_cache", "v_cache", "key_centres"))
    t, c = torch.arange(tokens)[:, None], torch.arange(dim)
    width = -(-dim // 16) * 16

    def lane_order(i):
        return i // 16 * 16 + i // 2 % 4 * 4 + i // 8 % 2 * 2 + i % 2

    codes = keys.view(torch.int8)[t // 8 * 8 * width + c // 16 * 128 + t % 8 * 16 + c % 16]
    scales = keys[-(-tokens // 8) * 8 * width :].view(torch.float32)[t // tile * 4 + t // 2 % 4]
    error = centre + codes * scales - twins.wide.k_cache[0, 0, :, 0].cpu()
    assert (error.abs() <= 0.501 * scales).all()
    assert codes.abs().max() == 127
    codes = values[(t // 16 * dim + c) * 16 + lane_order(t % 16)].int() - 128
    scales = values[-(-tokens // 16) * 16 * dim :].view(torch.float32)
    scales = scales[t // tile * width + lane_order(c)]
    assert ((codes * scales - twins.wide.v_cache[0, 0, :, 0].cpu()).abs() <= 0.501 * scales).all()
    assert (codes.abs().amax(0) == 127).all()


def denoise_and_commit(cache, q, k, v):
    o = cache.attend(q, k, v)
    cache.append(k, v)
    return o


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
def test_one_compiled_graph_serves_a_rollout(grad_mode, device):
    torch.compiler.reset()
    twins = Twins(device)
    compiled = torch.compile(denoise_and_commit, fullgraph=True, backend="aot_eager")
    other = twins.make(True)
    for _ in range(4):
        chunk = twins.chunk(2)
        with grad_mode():
            o = compiled(twins.cache, *chunk)
        assert torch.equal(o, denoise_and_commit(other, *chunk))


@pytest.mark.gpu
def test_one_cuda_graph_serves_a_rollout():
    twins = Twins("cuda", 300, 128)
    other, static = twins.make(True), twins.chunk(2)
    denoise_and_commit(twins.make(True), *static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        o = denoise_and_commit(twins.cache, *static)
    for _ in range(4):
        for x, new in zip(static, twins.chunk(2), strict=True):
            x.copy_(new)
        graph.replay()
        assert torch.equal(o, denoise_and_commit(other, *static))


@pytest.mark.gpu
def test_a_corrupt_table_spoils_only_its_request():
    twins = Twins("cuda").append(3)
    chunk = twins.chunk()
    want = twins.exact(chunk)
    twins.cache.frame_table[0, 1] = 10**6
    o = twins.cache.attend(*chunk)
    assert o[0].isnan().all()
    assert_accurate(o[1:], want[1:], NORMAL_LIMIT)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "dim", "heads"), [(1560, 128, 12), (880, 64, 20), (1024, 128, 9), (512, 256, 5)]
)
def test_split_tiles_merge_to_the_same_bits_every_time(tokens, dim, heads):
    twins = Twins("cuda", tokens, dim, heads=heads, capacity=8).append(7)
    twins.both("reset", [1])
    chunk = twins.append(3).chunk(2)
    o = twins.check(chunk)
    assert all(torch.equal(twins.cache.attend(*chunk), o) for _ in range(3))
