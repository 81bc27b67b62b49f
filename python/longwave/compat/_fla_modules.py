"""The functions behind FLA's ShortConvolution and FusedRMSNormGated, for `patch`."""

from typing import Any

import torch
from torch import Tensor

from longwave._arguments import FLOAT_TYPES
from longwave._autograd import is_differentiated
from longwave._conv import _short_conv, _short_conv_step
from longwave._norm import normalize
from longwave.compat._arguments import UnsupportedError, refuse_options

_SILU = ("silu", "swish")


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """States are (N, C, W), and `initial_state` stays as it is."""
    refuse_options(residual=residual, cp_context=cp_context, seq_idx=kwargs.get("seq_idx"))
    arguments = _conv_arguments(x, weight, bias, activation)
    if initial_state is None:
        y = _short_conv(*arguments, cu_seqlens)
        width = arguments[1].shape[1]
        return y, _last_inputs(x, width, cu_seqlens) if output_final_state else None
    state = initial_state.clone()
    return _step(arguments, cu_seqlens, state), state if output_final_state else None


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Advances `cache`, (N, C, W), by the N tokens of `x`."""
    refuse_options(residual=residual)
    arguments = _conv_arguments(x.reshape(-1, 1, cache.shape[1]), weight, bias, activation)
    return _step(arguments, None, cache).view(x.shape), cache


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Tensor:
    refuse_options(bias=bias, residual=residual, prenorm=prenorm or None)
    if weight is None or activation not in (*_SILU, "sigmoid") or x.shape != g.shape:
        raise UnsupportedError("expected a weight, SiLU or a sigmoid, and a gate like x")
    _refuse_dtypes(x, g, weight)
    return normalize(x, g, weight, eps, activation in _SILU)


def _refuse_dtypes(*tensors: Tensor) -> None:
    if any(x.dtype not in FLOAT_TYPES for x in tensors):
        raise UnsupportedError("expected bfloat16, float16 or float32")


def _conv_arguments(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, activation: str | None
) -> tuple[Any, ...]:
    if weight is None or not 2 <= weight.shape[1] <= 4 or activation not in (*_SILU, None):
        raise UnsupportedError("expected a weight of width 2 to 4, and SiLU or no activation")
    _refuse_dtypes(x, weight)
    return x, weight, bias, activation is not None


def _step(arguments: tuple[Any, ...], cu_seqlens: Tensor | None, state: Tensor) -> Tensor:
    if is_differentiated((*arguments, state)):
        raise UnsupportedError("expected no state in a call that is differentiated")
    y: Tensor = _short_conv_step(*arguments, cu_seqlens, state, True, None, None)
    return y


def _last_inputs(x: Tensor, width: int, cu_seqlens: Tensor | None) -> Tensor:
    """The final states, differentiably. FLA's kernels need them contiguous."""
    if cu_seqlens is None:
        last = x[:, -width:].mT
        return torch.nn.functional.pad(last, (width - last.shape[2], 0)).contiguous()
    tokens = cu_seqlens[1:, None] + torch.arange(-width, 0, device=x.device)
    exists = tokens >= cu_seqlens[:-1, None]
    return x[0, tokens.clamp(min=0)].where(exists[:, :, None], 0).mT.contiguous()
