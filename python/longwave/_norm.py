"""The gated RMS norm after a recurrent operator."""

from typing import Any

import torch
from torch import Tensor

from longwave._arguments import FLOAT_TYPES, require_tensors
from longwave._library import declare

_MAX_RANK = 5  # of the core's views


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, *, eps: float = 1e-6) -> Tensor:
    """x * rsqrt(mean(x^2) + eps) * weight * silu(gate) over the last axis, in float32.

    Args:
        x, gate: (..., D).
        weight: (D,). The three may have any floating dtypes, and gradients reach them all.

    Returns:
        y, with the shape and dtype of `x`.
    """
    return normalize(x, gate, weight, eps, silu=True)


def normalize(x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool) -> Tensor:
    """Without `silu`, the gate's activation is the sigmoid."""
    require_tensors(x=x, gate=gate)
    if x.ndim > _MAX_RANK and x.shape == gate.shape:
        return normalize(x.flatten(0, 1), gate.flatten(0, 1), weight, eps, silu).view(x.shape)
    if x.dtype != gate.dtype and x.dtype in FLOAT_TYPES and gate.dtype in FLOAT_TYPES:
        return normalize(x.float(), gate.float(), weight, eps, silu).to(x.dtype)
    y: Tensor = _gated_rms_norm(x, gate, weight, eps, silu)
    return y


class _GatedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool
    ) -> Tensor:
        y: Tensor = _gated_rms_norm(x, gate, weight, eps, silu)
        ctx.save_for_backward(x, gate, weight)
        ctx.options = eps, silu
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        return *_gated_rms_norm_backward(*ctx.saved_tensors, *ctx.options, d_y), None, None


@declare("gated_rms_norm", _GatedRmsNorm)
def _gated_rms_norm(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


@declare("gated_rms_norm_backward")
def _gated_rms_norm_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in arguments[:3])


@declare("gated_rms_norm_backward_out")
def _gated_rms_norm_backward_out(x: Tensor, gate: Tensor, weight: Tensor, *rest: Any) -> Any:
    return x.new_empty(x.shape), weight.new_empty(weight.shape)
