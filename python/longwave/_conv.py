"""The causal depthwise convolution ahead of a recurrent operator."""

from typing import Any, Literal

import torch
from torch import Tensor

from longwave._library import declare


def short_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["silu"] | None = "silu",
    cu_seqlens: Tensor | None = None,
    state: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_state: Tensor | None = None,
) -> Tensor:
    """y[t] = activation(bias + sum over i of weight[:, i] * x[t - W + 1 + i]), in float32.

    Without `state`, inputs ahead of a sequence's start are zero, and gradients reach `x`, `weight`
    and `bias`.

    Args:
        x: (B, T, C).
        weight: (C, W), with W from 2 to 4. It and `bias`, (C,), may have any floating dtype.
        cu_seqlens: (N + 1,) int32 or int64, the bounds of sequences packed into a batch of 1.
        state: (N, C, W - 1), or with `state_indices` a pool (slots, C, W - 1): each sequence's last
            inputs, oldest first. It is advanced in place.
        state_indices: (N,) int32 or int64, each sequence's own slot in the pool. -1 is padding:
            no slot changes, and the sequence's output is zero.
        has_state: (N,) bool. Where it is false, the sequence starts from zero, whatever its slot
            holds.

    Returns:
        y, with the shape and dtype of `x`.
    """
    if activation not in ("silu", None):
        raise ValueError(f"activation: expected 'silu' or None, got {activation!r}")
    if isinstance(x, Tensor) and x.ndim != 3:
        raise ValueError(f"x: expected shape (B, T, C), got {tuple(x.shape)}")
    arguments = (x, weight, bias, activation is not None, cu_seqlens)
    if state is None and (state_indices is not None or has_state is not None):
        name = "has_state" if state_indices is None else "state_indices"
        raise ValueError(f"{name}: expected None without state, got a tensor")
    y: Tensor = (
        _short_conv(*arguments)
        if state is None
        else _short_conv_step(*arguments, state, False, state_indices, has_state)
    )
    return y


class _ShortConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        silu: bool,
        cu_seqlens: Tensor | None,
    ) -> Tensor:
        y: Tensor = _short_conv(x, weight, bias, silu, cu_seqlens)
        ctx.save_for_backward(x, weight, bias, cu_seqlens)
        ctx.silu = silu
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, cu_seqlens = ctx.saved_tensors
        return *_short_conv_backward(x, weight, bias, ctx.silu, cu_seqlens, d_y), None, None


def _result(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


_short_conv = declare("short_conv", _ShortConv)(_result)
_short_conv_step = declare("short_conv_step")(_result)


@declare("short_conv_backward")
def _short_conv_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    return tuple(None if x is None else x.new_empty(x.shape) for x in arguments[:3])


@declare("short_conv_backward_out")
def _short_conv_backward_out(*arguments: Any) -> None:
    pass
