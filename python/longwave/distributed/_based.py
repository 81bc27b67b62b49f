"""Based over a split sequence. States add, so a shard starts from the sum of those before it."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from longwave import _based as local
from longwave._arguments import require_tensors
from longwave._autograd import call_forward_only
from longwave.distributed._gradients import apply
from longwave.distributed._group import Group


def based(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    use_norm: bool = True,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: None = None,
    group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`longwave.based` of the sequences that the ranks' tokens make, end to end in rank order.

    Args:
        q, k, v: this rank's shard of the tokens, which may be empty. K is at most 32.
        initial_state: the state before the whole sequence, the same on every rank.
        cu_seqlens: must be None.
        group: the default group if None.

    Returns:
        (o, final_state): the outputs of this rank's tokens, and on request the state after the
        whole sequence, the same on every rank.
    """
    require_tensors(q=q)
    ranks = Group(group)
    if cu_seqlens is not None:
        raise ValueError("cu_seqlens: expected None for a split sequence, got a tensor")
    _, own_state = local.based(q.detach(), k, v, output_final_state=True)
    if initial_state is not None:
        # A call without tokens only checks its arguments, which must precede the exchange.
        local.based(q[:, :0], k[:, :0], v[:, :0], initial_state=initial_state)

    (states,) = apply("based", _Gather, ranks, own_state)

    def state_before(rank: int) -> Tensor:
        # Rank 0 keeps its empty sum in the graph, so that it joins the backward all-reduce.
        state: Tensor = states[:rank].sum(0)
        return state if initial_state is None else initial_state + state

    start = state_before(ranks.rank)
    o, _ = local.based(q, k, v, scale=scale, use_norm=use_norm, initial_state=start)
    return o, state_before(ranks.size) if output_final_state else None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ranks: Group, state: Tensor) -> tuple[Tensor]:
        ctx.ranks = ranks
        return (ranks.gather(state),)

    @staticmethod
    def backward(ctx: Any, d_states: Tensor) -> tuple[None, Tensor]:
        total = call_forward_only("based's gradient", ctx.ranks.sum, d_states)
        return None, total[ctx.ranks.rank]
