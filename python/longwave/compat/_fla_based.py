"""FLA's two calls for Based."""

from typing import Any

import torch
from torch import Tensor

from longwave._arguments import require_tensors
from longwave._based import based
from longwave.compat._arguments import cast, read_keywords, refuse_wider

_, _MAX_VALUE_DIM = torch.ops.longwave.based_limits()


def parallel_based(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    use_norm: bool = True,
    head_first: bool = False,
    **kwargs: Any,
) -> Tensor:
    """`longwave.parallel_based`. With `head_first`, inputs and output are (B, H, T, D)."""
    read_keywords(kwargs)
    try:
        refuse_wider("v", v, "V", _MAX_VALUE_DIM)
        if head_first:
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        o, _ = based(cast(q, v.dtype), cast(k, v.dtype), v, scale=scale, use_norm=use_norm)
    except (AttributeError, TypeError):
        require_tensors(q=q, k=k, v=v)
        raise
    return cast(o.transpose(1, 2).contiguous() if head_first else o, q.dtype)


def fused_chunk_based(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    use_norm: bool = True,
    head_first: bool = False,
    **kwargs: Any,
) -> Tensor:
    """The same as `parallel_based`: the shapes choose the kernel, not the name."""
    return parallel_based(q, k, v, scale, use_norm, head_first, **kwargs)
