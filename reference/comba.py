"""Comba, one token at a time."""

import torch
from torch import Tensor


def comba_forward(
    q: Tensor, k: Tensor, v: Tensor, p: Tensor, beta: Tensor, g: Tensor, scale: float | None = None
) -> Tensor:
    batch, length, value_heads, value_dim = v.shape
    key_heads, key_dim = k.shape[2:]
    scale = key_dim**-0.5 if scale is None else scale

    # Each token of each value head becomes a row vector or a 1 x 1 matrix.
    q, k, p = (x.repeat_interleave(value_heads // key_heads, dim=2) for x in (q, k, p))
    q, k, v, p = (x.double()[..., None, :] for x in (q, k, v, p))
    beta, decay = beta.double()[..., None, None], g.double().exp()[..., None, None]

    state = v.new_zeros(batch, value_heads, key_dim, value_dim)
    o = []
    for t in range(length):
        state = decay[:, t] * state
        u = beta[:, t] * (v[:, t] - p[:, t] @ state)
        state = state + k[:, t].mT * u
        o.append(q[:, t] @ state)
    return scale * torch.stack(o, dim=1).squeeze(3)
