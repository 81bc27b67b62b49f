"""Small ragged cases for compute-sanitizer.

Inputs and references stay on the CPU, so the sanitizer sees little but the library's kernels.
"""

import pytest
import torch
from operators import BASED, COMBA, VIDEO, mapped
from reference import inputs
from reference.accuracy import assert_accurate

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
    "shape",
    [(1, 1, 1, 16, 64), (2, 65, 2, 16, 128), (1, 1100, 2, 16, 64), (1, 600, 1, 13, 201)],
    ids=str,
)
def test_based(shape):
    check(BASED, inputs.based(*shape))


@pytest.mark.parametrize(
    "shape",
    [([0, 3], 1, 200, 2, 128), ([5], 2, 129, 1, 64), ([2], 3, 1, 1, 8), ([1, 2], 1, 70, 1, 136)],
    ids=str,
)
def test_video(shape):
    check(VIDEO, inputs.video(*shape))


def test_video_with_bias_lse_a_bad_slot_and_a_bad_count():
    args = inputs.video([2, 2, 2], 1, 130, 1, 128)
    bias = torch.tensor([[-torch.inf, 1.0]] * 3)
    want = VIDEO.reference(*args, frame_bias=bias)
    args.frame_table[1, 1] = args.cache_frames[2] = 2**30
    o, _ = VIDEO.call(*on_gpu(args), frame_bias=bias.cuda(), return_lse=True)
    o = o.cpu()
    assert_accurate(o[:1], want[:1], VIDEO.limits[o.dtype])
    assert o[1:].isnan().all()
