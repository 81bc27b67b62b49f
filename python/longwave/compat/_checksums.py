"""What keeps the gradients of `flat_cache_attention` right while its caches move on.

The caller writes these caches, so they have no stamps, and their version counters would refuse
every write. The backward pass compares checksums of the tokens that the forward pass read.
"""

from typing import Any

import torch
from torch import Tensor

from longwave._autograd import call_forward_only
from longwave._library import load_operator
from longwave._snapshot import is_recomputing

_attention = load_operator("causal_video_cache_attention")
_backward = load_operator("video_backward")

# Makes attention turn its request to NaN.
BAD_COUNT = -1


def recomputation_error(reason: str) -> RuntimeError:
    return RuntimeError(
        "Activation checkpointing has repeated a call of flat_cache_attention that cannot tell "
        f"whether its caches have changed, because {reason}."
    )


def checksums(k_pool: Tensor, v_pool: Tensor, table: Tensor, count: Tensor) -> Tensor:
    """(B, P, S, 2): the bits of each token's sums over its keys and its values. NaN if unread.

    All requests share the table (P,) and the count ().
    """
    sums = torch.stack([pool.sum((3, 4), dtype=torch.float32) for pool in (k_pool, v_pool)], dim=3)
    unread = torch.arange(table.shape[0], device=table.device) >= count
    return sums[:, table].masked_fill(unread.view(-1, 1, 1), torch.nan).view(torch.int32)


def attend_with_checksums(
    frames: tuple[Tensor, ...], table: Tensor, count: Tensor, sums: Tensor
) -> Tensor:
    if torch.compiler.is_compiling():
        # A traced Function keeps only one of the gradients of a tensor that it is given twice.
        frames = tuple(x.view_as(x) for x in frames)
    o: Tensor = _Attention.apply(*frames, table, count, sums)  # type: ignore[no-untyped-call, unused-ignore]
    return o


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Tensor) -> Any:
        q, k, v, k_pool, v_pool, table, count, sums = args
        tables = table.expand(q.shape[0], -1), count.expand(q.shape[0])
        o, lse = _attention(q, k, v, k_pool, v_pool, *tables, k_pool.shape[2], None, True, None)
        # A non-reentrant checkpoint computes these again. The attributes keep their first values.
        ctx.save_for_backward(q, k, v, table, count, o, lse)
        ctx.pools, ctx.sums = (k_pool.detach(), v_pool.detach()), sums
        ctx.wanted = k_pool.requires_grad, v_pool.requires_grad
        ctx.is_recomputed = not torch.compiler.is_compiling() and is_recomputing()
        return o

    @staticmethod
    def backward(ctx: Any, d_o: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_recomputed:
            raise recomputation_error("the checkpoint is reentrant. Pass use_reentrant=False")
        q, k, v, table, count, o, lse = ctx.saved_tensors
        counts = _checked_counts(*ctx.pools, table, count, ctx.sums, d_o.detach())
        tables = table.expand(q.shape[0], -1), counts
        call = (q, k, v, *ctx.pools, *tables, ctx.pools[0].shape[2], None, None)
        arguments = (*call, o, lse, d_o, None, None, None, *ctx.wanted)
        gradients = call_forward_only("flat_cache_attention's gradient", _backward, *arguments)
        return *gradients, None, None, None


# An operator that takes `d_o`, so that no compiler moves it into the forward pass.
@torch.library.custom_op("longwave::check_flat_frames", mutates_args=())
def _checked_counts(
    k_pool: Tensor, v_pool: Tensor, table: Tensor, count: Tensor, sums: Tensor, d_o: Tensor
) -> Tensor:
    changed = (checksums(k_pool, v_pool, table, count) != sums).flatten(1).any(1)
    if changed.is_cpu and changed.any():
        raise ValueError(
            "k_cache and v_cache: expected the tokens that flat_cache_attention reads to stay "
            f"until its backward pass, got other values for request {changed.nonzero()[0].item()}"
        )
    return torch.where(changed, BAD_COUNT, count)


@_checked_counts.register_fake
def _(k_pool: Tensor, v_pool: Tensor, table: Tensor, count: Tensor, *rest: Tensor) -> Tensor:
    return count.new_empty(k_pool.shape[0])
