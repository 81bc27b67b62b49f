"""Comba over a split sequence.

A shard of the tokens maps the state as S -> M S + Z, and the state's gradient as
d_S -> M^T d_S + D, where D comes from the shard's own outputs. So both passes have three steps:
each rank computes its shard's map, scans the gathered maps, and runs its shard from that state.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from longwave._autograd import call_forward_only, without_repeats
from longwave._comba import Read, _comba, _comba_backward, token_arguments
from longwave.distributed._gradients import apply
from longwave.distributed._group import Group


def comba(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    *,
    beta: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: None = None,
    read: Read = "after_decay",
    l2norm: bool = False,
    group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`longwave.comba` of the sequences that the ranks' tokens make, end to end in rank order.

    Args:
        q, k, v, p, beta, g: this rank's shard of the tokens, which may be empty.
        initial_state: the state before the whole sequence, the same on every rank.
        cu_seqlens: must be None.
        group: the default group if None.

    Returns:
        (o, final_state): the outputs of this rank's tokens, and on request the state after the
        whole sequence, the same on every rank.
    """
    ranks = Group(group)
    if cu_seqlens is not None:
        raise ValueError("cu_seqlens: expected None for a split sequence, got a tensor")
    shard = without_repeats(*token_arguments(q, k, v, p, beta, g, scale, read, l2norm))
    outputs = apply("comba", _Comba, ranks, initial_state, output_final_state, *shard)
    return outputs[0], outputs[1] if output_final_state else None


class _Comba(torch.autograd.Function):
    """Returns (o,) or (o, final_state). With a None output, Dynamo cannot trace the exchange."""

    @staticmethod
    def forward(
        ctx: Any, ranks: Group, initial_state: Tensor | None, output_final_state: bool, *shard: Any
    ) -> tuple[Tensor, ...]:
        tokens, options = shard[:6], shard[6:]
        summary = _summarise(*shard)
        if initial_state is not None:
            # A call without tokens only checks its arguments, which must precede the exchange.
            no_tokens = (None if x is None else x[:, :0] for x in tokens)
            _comba(*no_tokens, *options, initial_state, False, None)

        summaries, key_dim = ranks.gather(summary), summary.shape[-2]
        transitions, additions = summaries[..., :key_dim], summaries[..., key_dim:]
        before, rest = slice(ranks.rank), slice(ranks.rank, None)
        start = _scan(initial_state, transitions[before], additions[before])
        o, _ = _comba(*shard, start, False, None)

        ctx.save_for_backward(transitions[ranks.rank + 1 :].clone(), start, *tokens)
        ctx.ranks, ctx.options = ranks, options
        ctx.has_initial_state = initial_state is not None
        if not output_final_state:
            return (o,)
        return o, _scan(start, transitions[rest], additions[rest])

    @staticmethod
    def backward(
        ctx: Any, d_o: Tensor, d_final_state: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        arguments = (ctx.ranks, d_o, d_final_state, *ctx.saved_tensors, *ctx.options)
        *d_tokens, d_state = call_forward_only("comba's gradient", _differentiate, *arguments)
        return None, d_state if ctx.has_initial_state else None, None, *d_tokens, None, None, None


def _summarise(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    """M and Z side by side. One call for both could pass the limit on V, and would copy `v`."""
    _, addition = _comba(q, k, v, *rest, None, True, None)
    batch, heads, key_dim, _ = addition.shape
    no_values = v.new_zeros((*v.shape[:3], key_dim))
    identity = torch.eye(key_dim, dtype=addition.dtype, device=v.device).repeat(batch, heads, 1, 1)
    _, transition = _comba(q, k, no_values, *rest, identity, True, None)
    return torch.cat([transition, addition], dim=-1)


def _scan(state: Tensor | None, transitions: Tensor, additions: Tensor) -> Tensor:
    """Applies each S -> M S + Z in turn. Autocast and TF32 leave a float64 GEMM alone."""
    state = additions.new_zeros(additions.shape[1:]) if state is None else state
    for transition, addition in zip(transitions, additions, strict=True):
        # Rounded at each step, so that the bits do not depend on where a rank splits the scan.
        state = (transition.double() @ state.double() + addition).float()
    return state


def _differentiate(
    ranks: Group,
    d_o: Tensor,
    d_final_state: Tensor | None,
    later_transitions: Tensor,
    start: Tensor,
    *shard: Any,
) -> tuple[Tensor | None, ...]:
    """The gradients of the shard's tensors, and this rank's part of that of the initial state."""
    *_, summary, _, _ = _comba_backward(*shard, start, None, d_o, None, True)
    later_summaries = ranks.gather(summary)[ranks.rank + 1 :]
    if d_final_state is not None:
        d_final_state = ranks.sum(d_final_state)
    d_end = _scan(d_final_state, later_transitions.flip(0).mT, later_summaries.flip(0))
    *d_tokens, d_start, _, _ = _comba_backward(*shard, start, None, d_o, d_end, True)
    return *d_tokens, d_start if ranks.rank == 0 else torch.zeros_like(d_start)
