"""The convolution and the norm around a recurrent operator."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu


def short_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = "silu",
    cu_seqlens: Tensor | None = None,
    state: Tensor | None = None,
) -> Tensor:
    """`state`, (B, C, W - 1), is only read, and only without `cu_seqlens`."""
    x, width = x.double(), weight.shape[1]
    if cu_seqlens is not None:
        bounds = cu_seqlens.tolist()
        parts = [
            short_conv(x[:, a:b], weight, bias, activation=activation) for a, b in pairwise(bounds)
        ]
        return torch.cat([*parts, torch.zeros_like(x[:, bounds[-1] :])], dim=1)
    before = x.new_zeros(len(x), width - 1, x.shape[2]) if state is None else state.double().mT
    inputs = torch.cat([before, x], dim=1)
    y = sum(weight[:, i].double() * inputs[:, i : i + x.shape[1]] for i in range(width))
    y = y if bias is None else y + bias.double()
    return silu(y) if activation else y


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, *, eps: float = 1e-6) -> Tensor:
    x = x.double()
    normed = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return normed * weight.double() * silu(gate.double())
