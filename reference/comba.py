"""Comba, one token at a time, and a chunked form of it that makes long sequences quick."""

from itertools import pairwise

import torch
from torch import Tensor

CHUNK = 128
FEW_TOKENS = 8
LOWEST_LOG_GATE = -800  # its exp is 0 in float64, and unlike -inf it can be subtracted


def by_token(
    q: Tensor, k: Tensor, v: Tensor, p: Tensor, beta: Tensor, g: Tensor, state: Tensor, read: str
) -> tuple[Tensor, Tensor]:
    """The definition, without the scale. Tensors are (..., T, D), with D = 1 for the gates."""
    o = torch.empty_like(v)
    for t in range(v.shape[-2]):
        row = (..., slice(t, t + 1), slice(None))
        decayed = g[row].exp() * state
        u = beta[row] * (v[row] - p[row] @ (decayed if read == "after_decay" else state))
        state = decayed + k[row].mT * u
        o[row] = q[row] @ state
    return o, state


def decay_between(later: Tensor, earlier: Tensor, diagonal: int) -> Tensor:
    """exp(later_i - earlier_j) up to a diagonal. Above it, an overflow would spoil gradients."""
    return (later - earlier.mT).tril(diagonal).exp().tril(diagonal)


def by_chunk(
    q: Tensor, k: Tensor, v: Tensor, p: Tensor, beta: Tensor, g: Tensor, state: Tensor, read: str
) -> tuple[Tensor, Tensor]:
    """The same function: the updates u of a chunk solve one triangular system."""
    o = torch.empty_like(v)
    for first in range(0, v.shape[-2], CHUNK):
        rows = (..., slice(first, first + CHUNK), slice(None))
        gates = g[rows].clamp(min=LOWEST_LOG_GATE)
        written = gates.cumsum(-2)  # the log of the decay at which a token writes
        seen = written if read == "after_decay" else written - gates  # and at which it reads

        earlier = p[rows] @ k[rows].mT * decay_between(seen, written, -1)
        unknown = v[rows] - seen.exp() * p[rows] @ state
        u = torch.linalg.solve_triangular(
            beta[rows] * earlier, beta[rows] * unknown, upper=False, unitriangular=True
        )
        local = q[rows] @ k[rows].mT * decay_between(written, written, 0)
        o[rows] = written.exp() * q[rows] @ state + local @ u
        last = written[..., -1:, :]
        state = last.exp() * state + k[rows].mT @ ((last - written).exp() * u)
    return o, state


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
    cu_seqlens: Tensor | None = None,
    read: str = "after_decay",
    l2norm: bool = False,
) -> tuple[Tensor, Tensor | None]:
    batch, length, value_heads, value_dim = v.shape
    key_heads, key_dim = k.shape[2:]
    scale = key_dim**-0.5 if scale is None else scale

    keys = [x.double() for x in (q, k, k if p is None else p)]
    if l2norm:
        keys = [x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in keys]
    q, k, p = (x.repeat_interleave(value_heads // key_heads, dim=2) for x in keys)
    tokens = [x.double().transpose(1, 2) for x in (q, k, v, p, beta[..., None], g[..., None])]

    # Each round takes one sequence from every row of the batch.
    spans = list(pairwise([0, length] if cu_seqlens is None else cu_seqlens.tolist()))
    states = q.new_zeros(len(spans), batch, value_heads, key_dim, value_dim)
    if initial_state is not None:
        states.flatten(0, 1).copy_(initial_state)
    o = torch.zeros_like(tokens[2])
    for i, (first, end) in enumerate(spans):
        recurrence = by_token if end - first <= FEW_TOKENS else by_chunk
        sequence = (x[:, :, first:end] for x in tokens)
        o[:, :, first:end], states[i] = recurrence(*sequence, states[i].clone(), read)
    return scale * o.transpose(1, 2), states.flatten(0, 1) if output_final_state else None


def comba_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    beta: Tensor,
    g: Tensor,
    scale: float | None = None,
) -> Tensor:
    return comba(q, k, v, p, beta=beta, g=g, scale=scale)[0]
