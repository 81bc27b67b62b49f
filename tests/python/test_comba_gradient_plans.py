"""The gradients of `comba` at the sizes that reach each way of spreading it over a GPU."""

import pytest
import torch
from comba_cases import LONG_MEMORY, every_read, packed, states_for
from reference import inputs
from test_comba_gradients import assert_gradients_accurate, check, every_p, exact, ours

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize(
    "shape", [(1, 4100, 1, 128, 128), (5, 200, 60, 64, 64), (1100, 3, 64, 24, 16)], ids=str
)
def test_from_one_long_head_to_more_than_a_grid_axis_holds(shape, dtype):
    check(inputs.comba(*shape, memory=LONG_MEMORY, dtype=dtype, device="cuda"))


@every_read
@pytest.mark.parametrize("bounds", [None, [0, 70, 70, 3001, 4500], [0, 2500, 4490]], ids=str)
@pytest.mark.parametrize("sizes", [(33, 61), (128, 128), (200, 136)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_few_long_heads_are_split_in_time(dtype, sizes, bounds, read):
    made = {"values_per_key": 2, "memory": LONG_MEMORY, "dtype": dtype, "device": "cuda"}
    args = inputs.comba(1 if bounds else 2, 4500, 1, *sizes, **made)
    args.beta.mul_(0.02)  # so that a state is felt several segments later
    check(args, read=read, l2norm=True, **(packed(args, bounds) if bounds else {}))


@every_p
@pytest.mark.parametrize("bounds", [None, [0, 6500], [0, 70, 70, 3001, 6590]], ids=str)
@pytest.mark.parametrize("sizes", [(4, 128, 128), (8, 128, 128), (4, 70, 100)], ids=str)
def test_a_first_segment_runs_beside_the_wide_summaries_of_the_others(sizes, bounds, has_p):
    args = inputs.comba(1, 6590, *sizes, values_per_key=2, memory=LONG_MEMORY, device="cuda")
    args.beta.mul_(0.02)
    options = packed(args, bounds) if bounds else {}
    check(args if has_p else args._replace(p=None), l2norm=True, **options)


@every_p
@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize(("length", "heads"), [(2100, 6), (1985, 10), (2100, 24), (9000, 1)])
def test_few_heads_share_the_wy_transform(length, heads, is_packed, has_p):
    made = {"values_per_key": 2, "memory": LONG_MEMORY, "device": "cuda"}
    args = inputs.comba(1, length, heads, 128, 128, **made)
    options = packed(args, [0, length - 70]) if is_packed else {}
    check(args if has_p else args._replace(p=None), l2norm=True, **options)


@pytest.mark.parametrize("sizes", [(64, 64), (64, 192), (128, 64), (128, 384), (40, 72)], ids=str)
@pytest.mark.parametrize("length", [1, 65, 129, 200, 321, 3300])
def test_odd_and_even_numbers_of_chunks_and_of_blocks_a_head(length, sizes):
    args = inputs.comba(1, length, 2, *sizes, memory=LONG_MEMORY, device="cuda")
    args.beta.mul_(0.05)
    check(args)


@every_p
@pytest.mark.parametrize(
    ("sizes", "values_per_key"),
    [((128, 128), 1), ((128, 128), 2), ((128, 40), 3), ((33, 100), 4), ((64, 64), 1)],
    ids=str,
)
@pytest.mark.parametrize(
    ("length", "heads", "bounds"),
    [
        (490, 66, None),
        (390, 33, None),
        (2040, 33, [0, 1, 257, 257, 450, 2030]),
        (16_800, 2, [0, 700, 16_790]),
    ],
    ids=["fours", "twos", "packed", "split"],
)
def test_states_are_carried_through_groups_of_chunks(
    length, heads, bounds, sizes, values_per_key, has_p
):
    """At each size the groups fill whole waves of an H100, so the plan has a carry."""
    made = {"values_per_key": values_per_key, "memory": 300, "device": "cuda"}
    args = inputs.comba(1, length, heads, *sizes, **made)
    args.beta.mul_(0.1)
    options = packed(args, bounds) if bounds else {"read": "before_decay"}
    check(args if has_p else args._replace(p=None), l2norm=not has_p, **options)


def test_a_carried_state_that_changes_by_less_than_it_is_rounded():
    args = inputs.comba(1, 1024, 33, 64, 64, memory=35_000, device="cuda")
    args.beta.mul_(1e-4)
    check(args)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("bounds", [None, [0, 3000, 8100]], ids=str)
def test_a_large_call_takes_its_heads_in_slabs(bounds, dtype):
    """The first and the last key head lie in different slabs."""
    made = {"values_per_key": 2, "memory": LONG_MEMORY, "dtype": dtype, "device": "cuda"}
    args = inputs.comba(*((1, 8192) if bounds else (4, 2048)), 64, 16, 128, **made)
    options = packed(args, bounds) if bounds else {"initial_state": states_for(args)}
    random = inputs.Random("cuda", seed=5)
    d_o = random.normal(*args.v.shape, dtype=dtype)
    d_state = random.normal(*options["initial_state"].shape)
    got = ours(args, d_o=d_o, d_state=d_state, **options)

    def ends(x, axis=2):
        count = x.shape[axis] // 64
        return torch.cat([x.narrow(axis, 0, count), x.narrow(axis, -count, count)], axis)

    options["initial_state"] = ends(options["initial_state"], 1)
    want = exact(args._make(map(ends, args)), d_o=ends(d_o), d_state=ends(d_state, 1), **options)
    got = {name: ends(x, 1 if name == "initial_state" else 2) for name, x in got.items()}
    assert_gradients_accurate(got, want)
