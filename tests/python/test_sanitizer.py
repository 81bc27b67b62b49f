"""Small ragged cases for compute-sanitizer.

Inputs and references stay on the CPU, so the sanitizer sees little but the library's kernels.
"""

import based_cases
import comba_cases
import layer_cases
import pytest
import reference
import serving_cases as serving
import test_clip as clips
import test_comba_gradients as comba_gradients
import test_comba_raw_gates as raw_gates
import test_flat_cache as flat_cache
import test_quantized as quantized
import test_video_gradients as video_gradients
import torch
from operators import BASED, CLIP, COMBA, VIDEO, mapped
from reference import inputs
from reference.accuracy import assert_accurate

import longwave

pytestmark = [pytest.mark.gpu, pytest.mark.sanitizer]


def on_gpu(args):
    return mapped(args, torch.Tensor.cuda)


def check(operator, args):
    o = operator.call(*on_gpu(args)).cpu()
    assert_accurate(o, operator.reference(*args), operator.limits[o.dtype])


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1, 64, 64), (2, 333, 2, 128, 128), (1, 130, 2, 60, 100), (1, 65, 140, 64, 128)],
    ids=str,
)
def test_comba(shape):
    check(COMBA, inputs.comba(*shape, memory=50))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 200, 1, 64, 128), torch.bfloat16),
        ((1, 200, 1, 200, 100), torch.float16),
        ((1, 4200, 1, 128, 64), torch.bfloat16),
        ((1, 80, 2, 70, 35), torch.float32),
    ],
    ids=str,
)
def test_comba_packed_with_states_and_then_with_garbage_bounds(shape, dtype):
    args = inputs.comba(*shape, memory=500, dtype=dtype)
    bounds, states = torch.tensor([0, 3, 3, shape[1] - 9]), comba_cases.states_for(args, 3)
    options = {"l2norm": True, "read": "before_decay"}
    want = comba_cases.expect(args, cu_seqlens=bounds, initial_state=states, **options)
    args, options["initial_state"] = on_gpu(args), states.cuda()
    got = comba_cases.call(args, cu_seqlens=bounds.cuda(), **options)
    comba_cases.call(args, cu_seqlens=torch.tensor([-4, 2**40, 7, -1]).cuda(), **options)
    comba_cases.assert_results_accurate([x.cpu() for x in got], want)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 330, 1, 128, 200), torch.bfloat16),
        ((1, 200, 1, 200, 100), torch.float16),
        ((1, 450, 1, 60, 35), torch.bfloat16),
        ((1, 3300, 1, 40, 35), torch.bfloat16),
        ((1, 1100, 1, 128, 64), torch.bfloat16),
        ((1, 6590, 4, 70, 100), torch.bfloat16),
        ((1, 1000, 66, 24, 16), torch.bfloat16),
        ((1, 80, 1, 70, 35), torch.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize("every_option", [False, True], ids=["plain", "every option"])
def test_comba_backward_and_then_with_garbage_bounds(every_option, shape, dtype):
    args = inputs.comba(*shape, values_per_key=1 + every_option, memory=100, dtype=dtype)
    random = inputs.Random("cpu", seed=1)
    tensors = {"d_o": random.normal(*args.v.shape, dtype=dtype)}
    for name in ("initial_state", "d_state"):
        tensors[name] = comba_cases.states_for(args, 3 if every_option else 1)
    if every_option:
        args = args._replace(p=None)
        tensors["cu_seqlens"] = torch.tensor([0, 3, 3, shape[1] - 9])
    want = comba_gradients.exact(args, l2norm=every_option, **tensors)
    args, tensors = on_gpu(args), {name: x.cuda() for name, x in tensors.items()}
    got = comba_gradients.ours(args, l2norm=every_option, **tensors)
    if every_option:
        tensors["cu_seqlens"] = torch.tensor([-4, 2**40, 7, -1]).cuda()
        comba_gradients.ours(args, **tensors)
    comba_gradients.assert_gradients_accurate({name: x.cpu() for name, x in got.items()}, want)


@pytest.mark.parametrize("shape", [(3, 1, 2, 128, 128), (3, 4, 1, 70, 35)], ids=str)
def test_comba_step_with_padding_and_a_bad_index(shape):
    args = inputs.comba(*shape)
    pool, indices = comba_cases.states_for(args, 2), torch.tensor([1, -1, 2])
    want, _ = comba_cases.expect(mapped(args, lambda x: x[:1]), initial_state=pool[1:])
    named = on_gpu(args)._asdict()
    o = longwave.comba_step(**named, state=pool.cuda(), state_indices=indices.cuda()).cpu()
    assert_accurate(o[:1], want, COMBA.limits[o.dtype])
    assert not o[1:].any()


def check_garbage_and_then_a_call(call, arguments, garbage):
    """The pool lies between two guard slots, which no index may reach."""
    guarded = arguments["state"].cuda()
    for name, values in garbage:
        spoilt = serving.on("cuda", serving.with_indices(arguments, torch.int64, **{name: values}))
        call(**spoilt | {"state": guarded[1:-1]})
    serving.assert_same_bits(guarded.cpu()[[0, -1]], arguments["state"][[0, -1]])
    serving.check(call, serving.on("cuda", arguments))


POOLS = {
    "V-first bf16": ((1, 128, 128), {"v_first": True, "pool_type": torch.bfloat16}),
    "K-first fp32": ((1, 64, 72), {"dtype": torch.float16}),
    "wide keys": ((1, 200, 40), {"v_first": True}),
    "odd sizes": ((2, 20, 33), {"pool_type": torch.float16}),
    "fp32 tokens": ((1, 20, 33), {"dtype": torch.float32, "v_first": True}),
}


@pytest.mark.parametrize("pool", POOLS)
def test_comba_step_with_garbage_indices(pool):
    sizes, options = POOLS[pool]
    single = serving.batch([1] * 3, "cpu", sizes, is_packed=False, raw=True, **options)
    garbage = [("state_indices", [3, -2, 2**40]), ("state_indices", [1, 1, -(2**62)])]
    check_garbage_and_then_a_call(longwave.comba_step, single, garbage)

    drafts = serving.batch([3, 0, 2], "cpu", sizes, raw=True, tail=1, spare=4, **options)
    indices = {"state_indices": [4, 3, 2], "write_indices": [[0, -1, 4, 1, 2, -1]]}
    garbage = [
        ("state_indices", [5, -2, 2**32]),
        ("write_indices", [[5, -2, 2**40, 2**32 + 5, -(2**62), 5]]),
        ("cu_seqlens", [-4, 2**40, 2, -1]),
        ("cu_seqlens", [6, 0, 7, 0]),
    ]
    drafts = serving.with_indices(drafts, **indices)
    check_garbage_and_then_a_call(longwave.comba_step, drafts, garbage)


@pytest.mark.parametrize(
    ("pool", "lengths", "heads"),
    [
        *((pool, [3, 0, 140], 1) for pool in POOLS),
        ("K-first fp32", [3, 0, 4200], 1),
        ("odd sizes", [3, 0, 140] + [1, 0] * 33, 1),
        ("V-first bf16", [3, 0, 140] + [20, 70, 1, 9, 65] * 2, 24),
        ("K-first fp32", [3, 0, 1300], 32),
        ("V-first bf16", [3, 0, 6580], 16),
    ],
    ids=[*POOLS, "split", "many requests", "persistent", "overlapped", "early first"],
)
def test_comba_prefill_with_garbage_indices(pool, lengths, heads):
    (sizes, options), count, end = POOLS[pool], len(lengths), sum(lengths)
    options = options | {"values_per_key": heads}
    arguments = serving.batch(lengths, "cpu", sizes, raw=True, tail=5, spare=4, **options)
    indices = {
        "state_indices": list(range(2, count + 2)),
        "has_state": [i > 0 for i in range(count)],
        "checkpoints": [[67, 0], [131, 1], [0, -1]],
    }
    past = count + 2
    garbage = [
        ("state_indices", ([-2, 2**40, past] * count)[:count]),
        ("state_indices", [1] * count),
        ("checkpoints", [[67, past], [131, 2**32 + past], [131, -2]]),
        ("checkpoints", [[2**40, 0], [-64, 1], [5, 0], [end + 64, 1], [0, -1], [67, 0]]),
        ("cu_seqlens", ([-4, 2**40, 7, -1] * count)[: count + 1]),
        ("cu_seqlens", ([0, end] * count)[: count + 1]),
    ]
    arguments = serving.with_indices(arguments, **indices)
    check_garbage_and_then_a_call(longwave.comba_prefill, arguments, garbage)


@comba_cases.every_dtype
def test_comba_backward_with_raw_gates_and_then_with_garbage_bounds(dtype):
    arguments = serving.tokens(1, 150, (1, 60, 35), raw=True, values_per_key=3, dtype=dtype)
    arguments["cu_seqlens"] = torch.tensor([0, 3, 3, 141])
    got = raw_gates.ours(arguments, "cuda")
    raw_gates.ours(arguments | {"cu_seqlens": torch.tensor([-4, 2**40, 7, -1])}, "cuda")
    raw_gates.assert_all_accurate(got, raw_gates.exact_terms(arguments))


@layer_cases.every_dtype
@pytest.mark.parametrize("shape", [(7, 8, 4), (200, 136, 4), (70, 21, 2)], ids=str)
def test_short_conv_and_then_with_garbage_indices(shape, dtype):
    (length, channels, width), normal = shape, inputs.Random("cpu", seed=0).normal
    x = normal(1, channels, length, dtype=dtype).mT
    tensors = [y.cuda() for y in (x, normal(channels, width), normal(channels))]
    bounds = torch.tensor([0, 3, 3, length - 1]).cuda()
    functions = longwave.short_conv, reference.short_conv
    layer_cases.check_both_passes(*functions, tensors, cu_seqlens=bounds)
    guarded = torch.ones(5, channels, width - 1).cuda()
    for garbage in ([-4, 2**40, 7, -1], [0, length, 0, length], bounds.tolist()):
        options = {"cu_seqlens": torch.tensor(garbage).cuda()}
        layer_cases.results(longwave.short_conv, tensors, x, **options)
        for slots in ([3, -2, 2**40], [2, 0, 2]):
            options["state_indices"] = torch.tensor(slots).cuda()
            longwave.short_conv(*tensors, state=guarded[1:-1], **options)
    assert (guarded.cpu()[[0, -1]] == 1).all()


@layer_cases.every_dtype
@pytest.mark.parametrize("shape", [(1, 8), (70, 3, 128), (5, 100), (3, 1100)], ids=str)
def test_gated_rms_norm(shape, dtype):
    normal = inputs.Random("cpu", seed=0).normal
    tensors = [normal(*sizes, dtype=dtype).cuda() for sizes in (shape, shape, shape[-1:])]
    layer_cases.check_both_passes(longwave.gated_rms_norm, reference.gated_rms_norm, tensors)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1, 16, 64),
        (2, 65, 2, 16, 128),
        (1, 1100, 2, 16, 64),
        (1, 600, 1, 13, 201),
        (1, 250, 1, 16, 64),
        (1, 6100, 1, 16, 8),
        (2, 1025, 1, 24, 70),
    ],
    ids=str,
)
def test_based(shape):
    check(BASED, inputs.based(*shape))


@pytest.mark.parametrize(
    ("shape", "dtype", "states"),
    [
        ((1, 1100, 1, 16, 64), torch.bfloat16, True),
        ((1, 200, 2, 13, 201), torch.float16, True),
        ((1, 80, 1, 16, 35), torch.float32, True),
        ((1, 600, 1, 32, 60), torch.bfloat16, True),
        ((1, 1030, 1, 17, 131), torch.float16, True),
        ((1, 130, 1, 64, 100), torch.bfloat16, False),
        ((1, 330, 2, 13, 60), torch.bfloat16, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("bounds", [None, [0, 3, 3, 71]], ids=["dense", "packed"])
def test_based_backward_and_then_with_garbage_bounds(bounds, shape, dtype, states):
    args = inputs.based(*shape, dtype=dtype)
    tensors = {"cu_seqlens": torch.tensor(bounds)} if bounds else {}
    if states:
        tensors["initial_state"] = based_cases.states_for(args, 3 if bounds else 1)
    want = based_cases.results(reference.based, args, output_final_state=states, **tensors)
    args = on_gpu(args)
    options = {name: x.cuda() for name, x in tensors.items()} | {"output_final_state": states}
    got = based_cases.results(longwave.based, args, **options)
    if bounds:
        options["cu_seqlens"] = torch.tensor([-4, 2**40, 7, -1]).cuda()
        based_cases.results(longwave.based, args, **options)
    based_cases.assert_results_accurate({name: x.cpu() for name, x in got.items()}, want)


@pytest.mark.parametrize("shape", [(3, 1, 2, 16, 64), (3, 4, 1, 32, 35)], ids=str)
def test_based_step_with_padding_and_a_bad_index(shape):
    args = inputs.based(*shape)
    pool, indices = based_cases.states_for(args, 2), torch.tensor([1, -1, 2])
    want, _ = reference.based(*mapped(args, lambda x: x[:1]), initial_state=pool[1:])
    o = longwave.based_step(*on_gpu(args), state=pool.cuda(), state_indices=indices.cuda()).cpu()
    assert_accurate(o[:1], want, BASED.limits[o.dtype])
    assert not o[1:].any()


@pytest.mark.parametrize(
    "shape",
    [
        ([0, 3], 1, 200, 2, 128),
        ([5], 2, 129, 1, 64),
        ([2], 3, 1, 1, 8),
        ([1, 2], 1, 70, 1, 136),
        ([3, 0], 1, 64, 2, 64),
        ([2, 5], 2, 50, 1, 128),
    ],
    ids=str,
)
def test_video(shape):
    check(VIDEO, inputs.video(*shape))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (([0, 3], 2, 200, 1, 128), torch.bfloat16),
        (([5], 2, 129, 1, 64), torch.float16),
        (([1, 2], 1, 70, 1, 136), torch.bfloat16),
        # So many heads reach the fused kernel with few tokens.
        (([1], 2, 100, 66, 128), torch.bfloat16),
        (([1], 2, 70, 198, 40), torch.bfloat16),
    ],
    ids=str,
)
def test_video_backward(shape, dtype):
    check_video_backward(inputs.video(*shape, dtype=dtype))


def check_video_backward(args, **tensors):
    d_outputs = {name: x.cuda() for name, x in video_gradients.cotangents(args).items()}
    options = {name: x.cuda() for name, x in tensors.items()}
    got = video_gradients.gradients(VIDEO.call, on_gpu(args), d=d_outputs, **options)
    got = {name: x.cpu() for name, x in got.items()}
    video_gradients.assert_close(got, video_gradients.exact_gradients(args, **tensors))


def test_video_backward_with_one_pool_and_hidden_frames():
    args = inputs.video([3, 2, 3], 1, 70, 1, 64)
    bias = torch.tensor([[0.0, -torch.inf, 1.0]] * 3)
    table = [[0, 1, 2], [2, 0, 1], [0, 2, 0]]
    check_video_backward(video_gradients.shared(args, table), frame_bias=bias)


CLIPS = {
    "sinks": ((2, 5, 70, 1, 128), {"capacity": 2, "sink": 1}),
    "history": ((1, 5, 65, 2, 64), {"chunk_frames": 2, "history": True, "dtype": torch.float16}),
    "wide heads": ((1, 3, 70, 1, 136), {"capacity": 1, "history": True}),
    "many chunks": ((1, 70, 3, 1, 8), {"capacity": 4}),
    "fused": ((1, 4, 60, 99, 72), {"capacity": 2, "sink": 1}),
    "fused with history": ((1, 2, 90, 198, 72), {"history": True}),
}


@pytest.mark.parametrize(("shape", "options"), CLIPS.values(), ids=CLIPS)
def test_clip(shape, options):
    args = inputs.clip(*shape, **options)
    d_outputs = {name: x.cuda() for name, x in video_gradients.cotangents(args).items()}
    got = clips.results(CLIP.call, on_gpu(args), d=d_outputs)
    clips.assert_close({name: x.cpu() for name, x in got.items()}, clips.exact_results(args))


@pytest.mark.parametrize(
    ("tokens", "dim"), [(3, 8), (215, 64), (130, 72), (420, 128), (250, 128), (130, 256)]
)
def test_a_quantized_cache(tokens, dim):
    quantized.Twins("cuda", tokens, dim, heads=1, capacity=3).append(2, 2).check()


def test_the_checksums_of_a_flat_cache():
    step = flat_cache.Step("cuda")
    o = step.attend(lambda call: call)
    step.caches[1][1, 0, -1, -1] += 1
    step.assert_gradients(o, spoilt=[1])


@pytest.mark.parametrize("head_dim", [64, 128])
def test_video_with_logits_that_overflow_the_reference(head_dim):
    args = inputs.video([3], 1, 200, 1, head_dim)
    check(VIDEO, args._replace(k_new=60 * args.k_new))


def test_video_with_bias_lse_a_bad_slot_and_a_bad_count():
    args = inputs.video([2, 2, 2], 1, 130, 1, 128)
    bias = torch.tensor([[-torch.inf, 1.0]] * 3)
    want = VIDEO.reference(*args, frame_bias=bias)
    args.frame_table[1, 1] = args.cache_frames[2] = 2**30
    o, _ = VIDEO.call(*on_gpu(args), frame_bias=bias.cuda(), return_lse=True)
    o = o.cpu()
    assert_accurate(o[:1], want[:1], VIDEO.limits[o.dtype])
    assert o[1:].isnan().all()
