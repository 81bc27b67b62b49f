"""Based, with every weight written out."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

QUERIES_AT_ONCE = 256


def pair_products(x: Tensor, square_factor: float = 1) -> Tensor:
    """The products z_a z_b of z = (1, x) for a <= b, in the order of a state's rows."""
    z = pad(x, (1, 0), value=1)
    a, b = torch.triu_indices(z.shape[-1], z.shape[-1], device=x.device)
    return z[..., a] * z[..., b] * torch.where((a == b) & (a > 0), square_factor, 1)


def weighted_sums(q: Tensor, k: Tensor, y: Tensor) -> Tensor:
    """For head-major tensors, and queries that are scaled already."""
    sums = torch.empty_like(y)
    for first in range(0, q.shape[2], QUERIES_AT_ONCE):
        rows, seen = slice(first, first + QUERIES_AT_ONCE), slice(first + QUERIES_AT_ONCE)
        s = q[:, :, rows] @ k[:, :, seen].mT
        sums[:, :, rows] = torch.tril(1 + s + s**2 / 2, diagonal=first) @ y[:, :, seen]
    return sums


def based(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    use_norm: bool = True,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    q, y = scale * q, pad(v, (0, 1), value=1)
    bounds = [0, q.shape[2]] if cu_seqlens is None else cu_seqlens.tolist()

    o, final_states = torch.zeros_like(v), []
    for n, (first, end) in enumerate(pairwise(bounds)):
        queries, keys, values = (x[:, :, first:end] for x in (q, k, y))
        sums, state = weighted_sums(queries, keys, values), q.new_zeros(())
        if initial_state is not None:
            state = (initial_state if cu_seqlens is None else initial_state[n, None]).double()
            sums = sums + pair_products(queries, square_factor=0.5) @ state
        o[:, :, first:end] = sums[..., :-1] / (sums[..., -1:] + 1e-6 if use_norm else 1)
        if output_final_state:
            final_states.append(state + pair_products(keys).mT @ values)
    return o.transpose(1, 2), torch.cat(final_states) if output_final_state else None


def parallel_based(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, use_norm: bool = True
) -> Tensor:
    return based(q, k, v, scale=scale, use_norm=use_norm)[0]
