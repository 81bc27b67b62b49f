import pytest
import torch
from operators import BASED, mapped
from reference import inputs
from reference.accuracy import assert_accurate


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 127, 129, 511, 513, 1100])
def test_lengths(length, dtype, device):
    BASED.check(inputs.based(2, length, 2, 16, 64, dtype=dtype, device=device))


@pytest.mark.parametrize(
    ("key_dim", "value_dim"),
    [(1, 8), (8, 60), (13, 3), (16, 65), (16, 112), (16, 128), (16, 200), (16, 256)],
)
def test_head_sizes(key_dim, value_dim, dtype, device):
    BASED.check(inputs.based(1, 630, 2, key_dim, value_dim, dtype=dtype, device=device))


@pytest.mark.parametrize(("key_dim", "value_dim"), [(16, 64), (17, 3), (32, 100), (128, 256)])
def test_fp32_and_every_key_size(key_dim, value_dim, device):
    BASED.check(inputs.based(1, 130, 2, key_dim, value_dim, dtype=torch.float32, device=device))


@pytest.mark.parametrize(
    ("scale", "use_norm"),
    [(1.0, True), (-0.25, True), (0.0, True), (None, False), (-0.5, False), (1.0, False)],
)
def test_scale_and_normaliser(scale, use_norm, dtype, device):
    BASED.check(BASED.sample(600, dtype=dtype, device=device), scale=scale, use_norm=use_norm)


def test_sums_far_past_the_fp16_range(device):
    """Every weight is 33,025, and the last denominator is 2.7e8."""
    args = inputs.based(1, 8192, 1, 16, 64, dtype=torch.float16, device=device)
    args = mapped(args, lambda x: torch.full_like(x, 4))
    assert_accurate(BASED.call(*args, scale=1.0), args.v, BASED.limits[torch.float16])


@pytest.mark.parametrize("length", [1, 70, 600])
def test_nan_in_the_neighbouring_rows_stays_there(length, device):
    args = inputs.based(3, length, 2, 16, 64, device=device)
    want = BASED.reference(*args)
    for x in args:
        x[::2] = torch.nan
    o = BASED.call(*args)
    assert_accurate(o[1:2], want[1:2], BASED.limits[o.dtype])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        (1, 20001, 1, 16, 64),
        (1, 4097, 12, 16, 64),
        (1, 8192, 3, 16, 128),
        (4, 2100, 12, 16, 64),
        (20, 1100, 16, 16, 64),
        (9, 700, 16, 16, 256),
        (1100, 3, 64, 16, 16),
    ],
    ids=str,
)
def test_from_many_groups_of_one_head_to_one_group_of_many_heads(shape, dtype):
    BASED.check(inputs.based(*shape, dtype=dtype, device="cuda"))


@pytest.mark.gpu
def test_a_long_sequence_whose_sums_do_not_cancel(dtype):
    args = inputs.based(1, 16384, 2, 16, 64, dtype=dtype, device="cuda")
    BASED.check(mapped(args, torch.abs), scale=1.0)
