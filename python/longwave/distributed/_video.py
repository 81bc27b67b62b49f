"""Video attention over sharded frames: each rank attends to its own, and the results merge by lse.

Every rank attends to the new chunk too, so W ranks count it W times. A bias of ln W makes each
cached frame count W times as well, and a factor that all keys share cancels in the softmax.
"""

import math
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from longwave import _video as local
from longwave._arguments import require_tensors, require_tensors_or_none
from longwave._autograd import call_forward_only
from longwave.distributed._gradients import apply
from longwave.distributed._group import Group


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
    group: ProcessGroup | None = None,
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
    group: ProcessGroup | None = None,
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
    group: ProcessGroup | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`longwave.causal_video_cache_attention` to the new chunk and the cached frames of all ranks.

    Args:
        q, k_new, v_new: the whole new chunk, the same on every rank.
        k_cache, v_cache, frame_table, cache_frames, frame_bias: this rank's frames, if any.
        group: the default group if None.

    Returns:
        o, or (o, lse), the same on every rank.
    """
    require_tensors(frame_table=frame_table)
    require_tensors_or_none(frame_bias=frame_bias)
    ranks = Group(group)
    if frame_bias is None:
        frame_bias = torch.zeros_like(frame_table, dtype=torch.float32)
    # A Python float would promote a bias of integers, which the operator must see to refuse it.
    frame_bias = frame_bias + torch.full_like(frame_bias, math.log(ranks.size))
    history = (k_cache, v_cache, frame_table, cache_frames)
    own = local.causal_video_cache_attention(
        q, k_new, v_new, *history, frame_tokens, scale, return_lse=True, frame_bias=frame_bias
    )
    o, lse = apply("causal_video_cache_attention", _Merge, ranks, *own)
    return (o, lse) if return_lse else o


class _Merge(torch.autograd.Function):
    """One node for both results, so that a rank joins the backward all-reduce whichever it uses."""

    @staticmethod
    def forward(ctx: Any, ranks: Group, own_o: Tensor, own_lse: Tensor) -> tuple[Tensor, Tensor]:
        lses = ranks.gather(own_lse)
        weight = lses.softmax(0)[ranks.rank].mT.unsqueeze(-1)
        o = ranks.sum(weight * own_o).to(own_o.dtype)
        ctx.save_for_backward(weight, own_o, o)
        ctx.ranks = ranks
        return o, lses.logsumexp(0) - math.log(ranks.size)

    @staticmethod
    def backward(ctx: Any, d_o: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        weight, own_o, o = ctx.saved_tensors
        both = torch.cat([d_o.float(), d_lse.mT.unsqueeze(-1)], dim=-1)
        name = "causal_video_cache_attention's gradient"
        both = weight * call_forward_only(name, ctx.ranks.sum, both)
        d_own_o, d_own_lse = both[..., :-1], both[..., -1]
        d_own_lse = d_own_lse + (d_own_o * (own_o.float() - o)).sum(-1)
        return None, d_own_o.to(own_o.dtype).contiguous(), d_own_lse.mT.contiguous()
