import math

import pytest
import torch
from operators import VIDEO, mapped
from reference import inputs
from reference.accuracy import assert_accurate

HIDDEN = -torch.inf
FRAME_TENSORS = ["q", "k_new", "v_new", "k_cache", "v_cache"]

every_kernel = pytest.mark.parametrize("head_dim", [64, 128, 256])


def check(args, requests=slice(None), want=None, **options):
    """Holds the output and the log-sum-exp of `requests` to the reference."""
    want_o, want_lse = want or VIDEO.reference(*args, return_lse=True, **options)
    o, lse = VIDEO.call(*args, return_lse=True, **options)
    assert_accurate(o[requests], want_o[requests], VIDEO.limits[args.q.dtype])
    torch.testing.assert_close(lse[requests], want_lse[requests].float(), rtol=1e-3, atol=5e-3)
    return o


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("frame_tokens", [1, 7, 63, 64, 65, 128, 129, 176, 177])
def test_frame_sizes(frame_tokens, head_dim, dtype, device):
    check(inputs.video([3, 1], 2, frame_tokens, 1, head_dim, dtype=dtype, device=device))


@pytest.mark.parametrize("frame_tokens", [880, 1560])
def test_the_frames_of_real_models(frame_tokens, device):
    check(inputs.video([2], 1, frame_tokens, 1, 128, device=device))


@pytest.mark.parametrize("head_dim", [8, 56, 64, 72, 128, 136, 192, 256])
def test_head_sizes(head_dim, dtype, device):
    check(inputs.video([2, 3], 1, 150, 2, head_dim, dtype=dtype, device=device))


def test_fp32_on_the_cpu():
    check(VIDEO.sample(70, dtype=torch.float32))


def test_hundreds_of_tiny_frames(device):
    check(inputs.video([300, 33], 5, 3, 2, 64, device=device))


@every_kernel
@pytest.mark.parametrize(
    ("counts", "table_width"), [([0, 9], 9), ([0, 0], 4), ([0, 0], 0)], ids=str
)
def test_requests_without_history(counts, table_width, head_dim, device):
    check(inputs.video(counts, 1, 140, 1, head_dim, table_width=table_width, device=device))


def test_a_pool_without_slots(device):
    args = inputs.video([0, 0], 1, 140, 2, 64, device=device)
    check(mapped(args, lambda pool: pool[:, :0], ["k_cache", "v_cache"]))


def test_entries_past_the_count_may_hold_anything(device):
    args = inputs.video([2], 1, 140, 2, 128, table_width=5, device=device)
    args.frame_table[0, 2:] = torch.tensor([-1, 2**31 - 1, -(2**31)])
    check(args, frame_bias=torch.tensor([[0.5, -0.5, torch.nan, torch.inf, HIDDEN]], device=device))


@every_kernel
def test_nan_in_the_neighbouring_requests_stays_there(head_dim, device):
    args = inputs.video([2, 2, 2], 1, 140, 1, head_dim, device=device)
    for name in FRAME_TENSORS:
        getattr(args, name)[::2] = torch.nan
    check(args, requests=slice(1, 2))


@every_kernel
def test_requests_share_a_pool_and_repeat_slots(head_dim, device):
    args = inputs.video([4, 2, 3], 1, 100, 2, head_dim, device=device)
    a, b, c, d = args.frame_table[0].tolist()
    table = args.frame_table.new_tensor([[a, b, c, d], [d, a, -1, -1], [b, b, a, -1]])
    check(args._replace(k_cache=args.k_cache[0], v_cache=args.v_cache[0], frame_table=table))


def test_a_slice_of_the_heads(device):
    args = inputs.video([2, 3], 1, 100, 8, 128, device=device)
    check(mapped(args, lambda x: x[..., 3:6, :], FRAME_TENSORS))


def test_asking_for_lse_leaves_the_output_as_it_is(device):
    args = VIDEO.sample(140, device=device)
    assert torch.equal(check(args), VIDEO.call(*args))


@every_kernel
@pytest.mark.parametrize(
    "bias",
    [
        [1.5, -0.7, 0.0, 3.0],
        [HIDDEN, 0.0, 1.0, -1.0],
        [0.0, HIDDEN, HIDDEN, 2.0],
        [HIDDEN] * 4,
        [-200.0, 60.0, 0.0, -1e30],
    ],
    ids=["finite", "first hidden", "middle hidden", "all hidden", "far apart"],
)
def test_frame_bias(bias, head_dim, device):
    args = inputs.video([4, 3], 1, 130, 1, head_dim, device=device)
    check(args, frame_bias=torch.tensor([bias, bias[::-1]], device=device))


@pytest.mark.parametrize("bias", [[-2e38, 2e38], [-1e9, -1e9]], ids=str)
@pytest.mark.parametrize("frame_tokens", [40, 130])
def test_huge_biases_of_frames_that_end_inside_a_tile(frame_tokens, bias, dtype, device):
    """In fp32 a logit vanishes beside such a bias, so the frames' values are constant."""
    args = inputs.video([2], 1, frame_tokens, 1, 64, dtype=dtype, device=device)
    args.v_cache[:] = args.v_cache[:, :, :1].clone()
    check(args._replace(q=8 * args.q), frame_bias=torch.tensor([bias], device=device))


@pytest.mark.parametrize("bias", [None, [HIDDEN, 1.0, -1.0]], ids=["plain", "biased"])
@pytest.mark.parametrize("scale", [-0.2, 0.0, 1.0])
def test_scales(scale, bias, dtype, device):
    frame_bias = bias and torch.tensor([bias, bias], device=device)
    check(VIDEO.sample(140, dtype=dtype, device=device), scale=scale, frame_bias=frame_bias)


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("gains", [[40, 1, 1, 1], [1, 1, 1, 40], [1, 3, 9, 27]], ids=str)
def test_logits_far_apart(gains, head_dim, dtype, device):
    args = inputs.video([4], 1, 200, 1, head_dim, dtype=dtype, device=device)
    for slot, gain in zip(args.frame_table[0].tolist(), gains, strict=True):
        args.k_cache[0, slot] *= gain
    check(args)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("frame_tokens", [60, 256, 350])
@pytest.mark.parametrize("rise", [9, 14, 38, 45, 115, 130, 1000])
def test_a_late_key_far_above_the_others_of_some_rows(rise, frame_tokens, head_dim, dtype, device):
    """The rise is in base 2, and brackets the ranges of P in fp16, bf16 and fp32."""
    args = inputs.video([3], 1, frame_tokens, 1, head_dim, dtype=dtype, device=device)
    args.q[..., 0] = args.k_new[..., 0] = args.k_cache[..., 0] = 0
    args.q[:, 5::37, :, 0] = head_dim**0.5
    args.k_cache[0, args.frame_table[0, 1], -3, 0, 0] = args.k_new[0, 7, 0, 0] = rise * math.log(2)
    check(args)


def test_logits_all_far_below_zero(dtype, device):
    """A padded key, whose logit is zero, would take all the weight."""
    args = VIDEO.sample(70, dtype=dtype, device=device)
    args.q[..., 0] = 32
    args.k_new[..., 0] = args.k_cache[..., 0] = -32
    check(args)


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("carrier", ["keys", "bias"])
def test_logits_that_rise_while_all_scores_are_negative(carrier, head_dim, dtype, device):
    args = inputs.video([6], 1, 256, 1, head_dim, dtype=dtype, device=device)
    levels = torch.tensor([-400.0, -200, -60, -30, -12, -6], device=device)
    args.q[..., 0] = head_dim**0.5
    args.k_new[..., 0] = args.k_cache[..., 0] = -8
    args.k_cache[:, :, ::2, :, 0] = -500
    if carrier == "keys":
        args.k_cache[0, args.frame_table[0].long(), 1::2, 0, 0] = levels[:, None].to(dtype)
    check(args, frame_bias=(levels[None] + 400) / 8 if carrier == "bias" else None)


BAD_INDICES = [
    ("frame_table", (1, 0), -1),
    ("frame_table", (1, 3), 4 + inputs.SPARE_SLOTS),
    ("frame_table", (1, 2), 2**31 - 1),
    ("cache_frames", 1, -1),
    ("cache_frames", 1, 5),
    ("cache_frames", 1, 2**31 - 1),
]


@pytest.mark.parametrize(("name", "index", "value"), BAD_INDICES)
def test_a_bad_slot_or_count_raises_on_the_cpu(name, index, value):
    args = inputs.video([4, 4, 4], 1, 8, 1, 8)
    getattr(args, name)[index] = value
    with pytest.raises(ValueError, match=name):
        VIDEO.call(*args)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "head_dim"), [(2, 64), (2, 256), (40, 128)])
@pytest.mark.parametrize(("name", "index", "value"), BAD_INDICES)
def test_a_bad_slot_or_count_turns_only_its_request_to_nan(name, index, value, heads, head_dim):
    args = inputs.video([4, 4, 4], 1, 300, heads, head_dim, device="cuda")
    args = mapped(args, torch.nan_to_num, ["k_cache", "v_cache"])
    want = VIDEO.reference(*args, return_lse=True)
    getattr(args, name)[index] = value
    assert check(args, requests=slice(0, 3, 2), want=want)[1].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        ([5], 3, 1560, 12, 128),
        ([21], 1, 1560, 12, 128),
        ([3], 3, 1536, 20, 64),
        ([4], 2, 880, 33, 128),
        ([3], 1, 880, 50, 256),
        ([60], 1, 200, 1, 128),
        ([0, 28], 1, 520, 30, 128),
        ([28, 0], 1, 520, 30, 64),
        ([9, 0, 1, 17, 4], 2, 200, 21, 128),
        ([count % 5 for count in range(150)], 1, 40, 2, 64),
    ],
    ids=lambda shape: f"{len(shape[0])}x{shape[1:]}",
)
def test_full_waves_remainders_and_uneven_batches(shape, dtype):
    check(inputs.video(*shape, dtype=dtype, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("new_frames", "frame_tokens", "head_dim"),
    [(1, 64, 64), (4, 64, 64), (1, 64, 128), (3, 50, 40), (2, 16, 96)],
)
def test_many_requests_with_small_frames(new_frames, frame_tokens, head_dim, dtype):
    counts = [7 * request % 13 for request in range(140)]
    args = inputs.video(counts, new_frames, frame_tokens, 4, head_dim, dtype=dtype, device="cuda")
    bias = inputs.Random("cuda", seed=1).normal(*args.frame_table.shape)
    for frame_bias in (None, bias.masked_fill(bias < -0.5, HIDDEN)):
        o = check(args, frame_bias=frame_bias)
        assert torch.equal(VIDEO.call(*args, frame_bias=frame_bias), o)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [1, 47])
def test_a_split_of_the_keys_that_sees_only_hidden_frames(heads):
    args = inputs.video([24, 24], 1, 300, heads, 128, device="cuda")
    frame_bias = torch.full((2, 24), HIDDEN, device="cuda")
    frame_bias[1, 13] = 1
    check(args, frame_bias=frame_bias)


@pytest.mark.gpu
def test_a_slot_more_than_two_to_the_31_elements_into_the_pool():
    args = inputs.video([2], 1, 256, 8, 128, device="cuda")
    skipped = 2**31 // args.k_cache[0, 0].numel()

    def behind_unused_slots(pool):
        longer = pool.new_empty(1, skipped + pool.shape[1], *pool.shape[2:])
        longer[:, skipped:] = pool
        return longer

    far = mapped(args, behind_unused_slots, ["k_cache", "v_cache"])
    far = far._replace(frame_table=args.frame_table + skipped)
    check(far, want=VIDEO.reference(*args, return_lse=True))
