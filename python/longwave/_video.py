"""Video attention: a new chunk of frames attends to a pool of cached frames and to itself."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from longwave._autocast import autocast
from longwave._autograd import call_forward_only, is_differentiated, missing_gradient
from longwave._library import load_operator, register_fake

_operator = load_operator("causal_video_cache_attention")
_backward = load_operator("video_backward")


@overload
def causal_video_cache_attention(
    q: Tensor,
    k_new: Tensor,
    v_new: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    frame_table: Tensor,
    cache_frames: Tensor,
    frame_tokens: int,
    scale: float | None = None,
    *,
    return_lse: Literal[False] = False,
    frame_bias: Tensor | None = None,
) -> Tensor: ...


@overload
def causal_video_cache_attention(
    q: Tensor,
    k_new: Tensor,
    v_new: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    frame_table: Tensor,
    cache_frames: Tensor,
    frame_tokens: int,
    scale: float | None = None,
    *,
    return_lse: Literal[True],
    frame_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...


def causal_video_cache_attention(
    q: Tensor,
    k_new: Tensor,
    v_new: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    frame_table: Tensor,
    cache_frames: Tensor,
    frame_tokens: int,
    scale: float | None = None,
    *,
    return_lse: bool = False,
    frame_bias: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention of each query to its request's cached frames and to the whole new chunk.

    There is no triangular mask. A count or a used slot out of range raises on the CPU. On a GPU it
    makes that request's output NaN, or raises with LONGWAVE_CHECK=1.

    Args:
        q, k_new, v_new: (B, CQ * S, NH, D), with D a multiple of 8 up to 256.
        k_cache, v_cache: (B, NSLOT, S, NH, D), a slot a frame, or (NSLOT, S, NH, D) for one pool
            that all requests share. Unused slots may hold anything. Autocast leaves them alone.
        frame_table: (B, P) int32, the slot of each cached frame, oldest first.
        cache_frames: (B,) int32, how many entries of each row of the table count.
        frame_tokens: S, the tokens in a frame.
        scale: D ** -0.5 by default.
        return_lse: also return the natural log of the softmax denominator.
        frame_bias: (B, P) float32, added to the logits of each cached frame; -inf hides it.

    Returns:
        o, with the shape and dtype of `v_new`; or (o, lse), with lse (B, NH, CQ * S) in float32.
    """
    frames = (*autocast(q, k_new, v_new), k_cache, v_cache)
    rest = (frame_table, cache_frames, frame_tokens, scale, return_lse, frame_bias)
    result: tuple[Tensor, Tensor]
    if is_differentiated((*frames, frame_bias)):
        if torch.compiler.is_compiling():
            # A traced Function keeps only one of the gradients of a tensor that it is given twice.
            frames = tuple(x.view_as(x) if x.requires_grad else x for x in frames)
        result = _Attention.apply(*frames, *rest)  # type: ignore[no-untyped-call, unused-ignore]
    else:
        result = _operator(*frames, *rest)
    return result if return_lse else result[0]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor | None]:
        *tensors, frame_tokens, scale, return_lse, frame_bias = args
        o, lse = _operator(*tensors, frame_tokens, scale, True, frame_bias)
        ctx.save_for_backward(*tensors, frame_bias, o, lse)
        ctx.frame_tokens, ctx.scale = frame_tokens, scale
        ctx.wanted = [x is not None and x.requires_grad for x in (*tensors[3:5], frame_bias)]
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return o, lse if return_lse else None

    @staticmethod
    def backward(ctx: Any, d_o: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        *tensors, frame_bias, o, lse = ctx.saved_tensors
        *caches_wanted, bias_wanted = ctx.wanted
        if d_o is None:
            d_o = o.new_zeros(o.shape[-1]).expand_as(o)
        d_bias = None
        if bias_wanted:
            d_bias = missing_gradient("causal_video_cache_attention's frame_bias", d_o, frame_bias)
        arguments = (*tensors, ctx.frame_tokens, ctx.scale, frame_bias, o, lse, d_o, d_lse)
        gradients = call_forward_only(
            "causal_video_cache_attention's gradient", _backward, *arguments, *caches_wanted
        )
        return *gradients, None, None, None, None, None, d_bias


@register_fake("causal_video_cache_attention")
def _(
    q: Tensor,
    k_new: Tensor,
    v_new: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    frame_table: Tensor,
    cache_frames: Tensor,
    frame_tokens: int,
    scale: float | None,
    return_lse: bool,
    frame_bias: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    o = q.new_empty(q.shape)
    if not return_lse:
        return o, None
    batch, tokens, heads, _ = q.shape
    return o, q.new_empty((batch, heads, tokens), dtype=torch.float32)


@register_fake("video_backward")
def _(*args: Any) -> tuple[Tensor | None, ...]:
    wanted = (True, True, True, *args[-2:])
    return tuple(x.new_empty(x.shape) if w else None for x, w in zip(args[:5], wanted, strict=True))
