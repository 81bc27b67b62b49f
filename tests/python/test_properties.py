"""Laws that hold at every size, tried on sizes that Hypothesis picks."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from operators import BASED, COMBA, VIDEO, mapped
from reference import inputs
from reference.accuracy import assert_accurate

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=15,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

few = st.integers(1, 3)
lengths = st.integers(1, 200)
dtypes = st.sampled_from([torch.bfloat16, torch.float16])

# Outputs of a handful of numbers can cancel, which a relative error would count as a fault.
comba_shapes = st.tuples(few, lengths, few, st.integers(16, 128), st.integers(16, 160))
based_shapes = st.tuples(few, st.integers(1, 700), few, st.integers(1, 16), st.integers(16, 256))
video_shapes = st.tuples(
    st.lists(st.integers(0, 5), min_size=1, max_size=3),
    st.integers(1, 2),
    lengths,
    st.integers(1, 2),
    st.sampled_from(range(8, 257, 8)),
)


@given(comba_shapes, few, st.sampled_from([2, 50, 2000]), dtypes)
def test_comba_matches_its_definition(device, shape, values_per_key, memory, dtype):
    COMBA.check(
        inputs.comba(
            *shape, values_per_key=values_per_key, memory=memory, dtype=dtype, device=device
        )
    )


@given(based_shapes, st.floats(-1, 1, width=16), st.booleans(), dtypes)
def test_based_matches_its_definition(device, shape, scale, use_norm, dtype):
    BASED.check(inputs.based(*shape, dtype=dtype, device=device), scale=scale, use_norm=use_norm)


@given(video_shapes, dtypes)
def test_video_matches_its_definition(device, shape, dtype):
    VIDEO.check(inputs.video(*shape, dtype=dtype, device=device))


@given(st.sampled_from([COMBA, BASED]), lengths, lengths)
def test_later_tokens_do_not_reach_earlier_outputs(device, operator, earlier, later):
    args = operator.sample(earlier + later, device=device)
    want = operator.call(*args)[:, :earlier]
    args.v[:, earlier:] *= -64
    assert torch.equal(operator.call(*args)[:, :earlier], want)


@given(comba_shapes)
def test_comba_scales_with_its_values(device, shape):
    args = inputs.comba(*shape, memory=50, device=device)
    assert torch.equal(COMBA.call(*args._replace(v=4 * args.v)), 4 * COMBA.call(*args))


@given(based_shapes)
def test_the_weights_of_based_sum_to_one(device, shape):
    args = inputs.based(*shape, device=device)
    v = args.v[:, :1].expand_as(args.v)
    assert_accurate(BASED.call(args.q, args.k, v), v, BASED.limits[v.dtype])


@given(video_shapes, few)
def test_video_does_not_depend_on_where_frames_lie(device, shape, shift):
    args = inputs.video(*shape, device=device)
    moved = mapped(args, lambda pool: pool.roll(shift, dims=1), ["k_cache", "v_cache"])
    moved = moved._replace(frame_table=(args.frame_table + shift) % args.k_cache.shape[1])
    assert torch.equal(VIDEO.call(*moved), VIDEO.call(*args))
