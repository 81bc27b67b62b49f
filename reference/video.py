"""Video attention: gather each request's frames, then take a plain softmax."""

import torch
from torch import Tensor

QUERIES_AT_ONCE = 512


def gather(cache: Tensor, new: Tensor, frame_table: Tensor, cache_frames: Tensor) -> list[Tensor]:
    """Each request's cached tokens followed by its new ones, as (tokens, NH, D)."""
    pools = cache.expand(len(new), *cache.shape[-4:])
    return [
        torch.cat([pools[b][frame_table[b, :count]].flatten(0, 1), new[b]])
        for b, count in enumerate(cache_frames.tolist())
    ]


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
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    keys = gather(k_cache, k_new, frame_table, cache_frames)
    values = gather(v_cache, v_new, frame_table, cache_frames)

    q = q.double().transpose(1, 2)
    o, lse = torch.empty_like(q), q.new_empty(q.shape[:3])
    for b, count in enumerate(cache_frames.tolist()):
        k, v = (x[b].double().transpose(0, 1) for x in (keys, values))
        bias = k.new_zeros(k.shape[1])
        if frame_bias is not None:
            bias[: count * frame_tokens] = frame_bias[b, :count].repeat_interleave(frame_tokens)
        for first in range(0, q.shape[2], QUERIES_AT_ONCE):
            rows = slice(first, first + QUERIES_AT_ONCE)
            logits = scale * q[b, :, rows] @ k.mT + bias
            o[b, :, rows] = logits.softmax(-1) @ v
            lse[b, :, rows] = logits.logsumexp(-1)
    o = o.transpose(1, 2)
    return (o, lse) if return_lse else o
