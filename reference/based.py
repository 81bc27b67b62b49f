"""Based, with every weight written out."""

import torch
from torch import Tensor

QUERIES_AT_ONCE = 256


def parallel_based(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, use_norm: bool = True
) -> Tensor:
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))

    o = torch.empty_like(v)
    for first in range(0, q.shape[2], QUERIES_AT_ONCE):
        rows, seen = slice(first, first + QUERIES_AT_ONCE), slice(first + QUERIES_AT_ONCE)
        s = scale * q[:, :, rows] @ k[:, :, seen].mT
        w = torch.tril(1 + s + s**2 / 2, diagonal=first)
        o[:, :, rows] = w @ v[:, :, seen]
        if use_norm:
            o[:, :, rows] /= w.sum(-1, keepdim=True) + 1e-6
    return o.transpose(1, 2)
