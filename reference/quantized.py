"""Inputs that are hard for 8-bit attention: a chunk of queries, and a clip of keys and values."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from reference.inputs import Random


class Rollout(NamedTuple):
    """Each is (B, frames, S, NH, D). The last frames of `k` and `v` are the chunk of `q`."""

    q: Tensor
    k: Tensor
    v: Tensor

    def exact(self) -> Tensor:
        q, k, v = (x.double().flatten(1, 2).transpose(1, 2) for x in self)
        return ((q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v).transpose(1, 2)


def normal(random: Random, frames: int, tokens: int, heads: int = 2, dim: int = 128) -> Rollout:
    return Rollout(*(random.normal(1, n, tokens, heads, dim) for n in (1, frames, frames)))


def key_offsets(x: Rollout) -> None:
    """Four channels have a common offset of 30 standard deviations, which drifts with the frame."""
    drift = torch.linspace(29, 31, x.k.shape[1], device=x.k.device)
    x.k[..., 5::32] += drift[:, None, None, None]


def heavy_keys(x: Rollout) -> None:
    """A key of each frame lies along all queries, and has a logit of 8. The others' values share an
    offset, so the tail counts in the output."""
    x.q.add_(1)
    x.v.add_(1)
    x.k[:, :, 7] = 8 * x.k.shape[-1] ** -0.5
    x.v[:, :, 7] -= 1


def attention_sink(x: Rollout) -> None:
    """The first key has nine tenths of the weight and no value. So the tail is all the output."""
    x.q.add_(1)
    x.v.add_(1)
    logit = math.log(x.k.shape[1] * x.k.shape[2]) + 3.5
    x.k[:, 0, 0], x.v[:, 0, 0] = logit * x.k.shape[-1] ** -0.5, 0


def outlier_sink(x: Rollout) -> None:
    """The same from one channel of 53 standard deviations, which sets that key's scale. The error
    of its logit is then the output's, and is past the limit."""
    x.v.add_(1)
    x.q[..., 0], x.k[..., 0] = 3, 0
    x.k[:, 0, 0, :, 0], x.v[:, 0, 0] = 14 / 3 * x.k.shape[-1] ** 0.5, 0


def sharp_softmax(x: Rollout) -> None:
    """Logits have a standard deviation of 3."""
    x.q.mul_(3)


def even_weights(x: Rollout) -> None:
    """Equal terms of one sign, which a short accumulator would stop adding."""
    x.q.zero_()
    x.v.abs_()


def frames_of_all_sizes(x: Rollout) -> None:
    """Values from 10^-3 to 10^3, and a frame of zeros."""
    x.v.mul_(torch.logspace(3, -3, x.v.shape[1], device=x.v.device)[:, None, None, None])
    x.k[:, 1], x.v[:, 1] = 0, 0


def large_value_channels(x: Rollout) -> None:
    x.v[..., 3::32] *= 100


HARD_INPUTS: dict[str, Callable[[Rollout], None]] = {
    "key offsets": key_offsets,
    "heavy keys and a long tail": heavy_keys,
    "an attention sink": attention_sink,
    "a sharp softmax": sharp_softmax,
    "even weights": even_weights,
    "frames of all sizes": frames_of_all_sizes,
    "large value channels": large_value_channels,
}
