"""FLA's two calls for Based."""

from torch import Tensor

from longwave._based import based
from longwave._library import load_operator
from longwave.compat._arguments import cast, refuse_wider

_, _MAX_VALUE_DIM = load_operator("based_limits")()


def parallel_based(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    use_norm: bool = True,
    head_first: bool = False,
) -> Tensor:
    """`longwave.parallel_based`. With `head_first`, inputs and output are (B, H, T, D)."""
    refuse_wider("v", v, "V", _MAX_VALUE_DIM)
    if head_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    o, _ = based(cast(q, v.dtype), cast(k, v.dtype), v, scale=scale, use_norm=use_norm)
    return cast(o.transpose(1, 2).contiguous() if head_first else o, q.dtype)


def fused_chunk_based(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    use_norm: bool = True,
    head_first: bool = False,
) -> Tensor:
    """The same as `parallel_based`: the shapes choose the kernel, not the name."""
    return parallel_based(q, k, v, scale, use_norm, head_first)
