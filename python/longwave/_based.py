"""Based: causal linear attention with a second-order Taylor weight."""

from torch import Tensor

from longwave._autocast import autocast
from longwave._autograd import call_forward_only
from longwave._library import ops, register_fake

_operator = ops.parallel_based.default


def parallel_based(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, use_norm: bool = True
) -> Tensor:
    """Runs Based over whole sequences.

    With s = scale * q_i . k_j and the weight w = 1 + s + s^2 / 2::

        o_i = (sum over j <= i of w v_j) / (sum over j <= i of w + 1e-6)

    Args:
        q, k: (B, T, H, K), with K up to 128.
        v: (B, T, H, V), with V up to 256.
        scale: K ** -0.5 by default.
        use_norm: False leaves the division out.

    Returns:
        o, with the shape and dtype of `v`.
    """
    q, k, v = autocast(q, k, v)
    o: Tensor = call_forward_only("parallel_based", _operator, q, k, v, scale, use_norm)
    return o


@register_fake(_operator)
def _(q: Tensor, k: Tensor, v: Tensor, scale: float | None, use_norm: bool) -> Tensor:
    return v.new_empty(v.shape)
