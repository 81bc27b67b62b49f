"""Comba: the gated delta rule with a separate read key."""

from torch import Tensor

from longwave._autocast import autocast
from longwave._autograd import call_forward_only
from longwave._library import ops, register_fake

_operator = ops.comba_forward.default


def comba_forward(
    q: Tensor, k: Tensor, v: Tensor, p: Tensor, beta: Tensor, g: Tensor, scale: float | None = None
) -> Tensor:
    """Runs Comba over whole sequences, from a zero state.

    Each sequence and head has a (K, V) state S, and each token does::

        u = beta * (v - exp(g) * S^T p)
        S = exp(g) * S + k u^T
        o = S^T (scale * q)

    Args:
        q, k, p: (B, T, H, K), with K up to 256. With `p = k` this is the gated delta rule.
        v: (B, T, HV, V), with V up to 512. Value head i uses key head i // (HV / H).
        beta: (B, T, HV), the step size, in float32 or the dtype of `v`.
        g: (B, T, HV), a log gate in [-inf, 0], in float32 or the dtype of `v`.
        scale: K ** -0.5 by default.

    Returns:
        o, with the shape and dtype of `v`.
    """
    q, k, v, p = autocast(q, k, v, p)
    o: Tensor = call_forward_only("comba_forward", _operator, q, k, v, p, beta, g, scale)
    return o


@register_fake(_operator)
def _(
    q: Tensor, k: Tensor, v: Tensor, p: Tensor, beta: Tensor, g: Tensor, scale: float | None
) -> Tensor:
    return v.new_empty(v.shape)
