"""Video attention: a new chunk of frames attends to a pool of cached frames and to itself."""

from typing import Literal, overload

import torch
from torch import Tensor

from longwave._autocast import autocast
from longwave._autograd import call_forward_only
from longwave._library import load_operator, register_fake

_operator = load_operator("causal_video_cache_attention")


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
    chunk = autocast(q, k_new, v_new)
    cache = (k_cache, v_cache, frame_table, cache_frames, frame_tokens)
    result: tuple[Tensor, Tensor] = call_forward_only(
        "causal_video_cache_attention", _operator, *chunk, *cache, scale, return_lse, frame_bias
    )
    return result if return_lse else result[0]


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
