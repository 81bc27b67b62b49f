"""Based: causal linear attention with a second-order Taylor weight."""

from typing import Any

import torch
from torch import Tensor

from longwave._autocast import autocast
from longwave._autograd import missing_gradient
from longwave._library import declare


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
    """Runs Based over whole sequences. Gradients reach `q`, `k`, `v` and `initial_state`.

    With s = scale * q_i . k_j and the weight w = 1 + s + s^2 / 2::

        o_i = (sum over j <= i of w v_j) / (sum over j <= i of w + 1e-6)

    Args:
        q, k: (B, T, H, K), with K up to 128, or up to 32 with a state.
        v: (B, T, H, V), with V up to 256.
        scale: K ** -0.5 by default.
        use_norm: False leaves the division out.
        initial_state: (N, H, (K + 1)(K + 2) / 2, V + 1) float32, for the N sequences; zero by
            default. With x = (1, k) and y = (v, 1), its rows are the sums over tokens of
            x_a x_b y for a <= b, ordered by a, then b.
        output_final_state: also return the states after the last tokens.
        cu_seqlens: (N + 1,) int32 or int64, the bounds of sequences packed into a batch of 1. It
            starts at 0. Outputs and gradients past its end are zero.

    Returns:
        (o, final_state): o has the shape and dtype of `v`; final_state is None unless asked for.
    """
    q, k, v = autocast(q, k, v)
    options = (scale, use_norm, initial_state, cu_seqlens, output_final_state)
    o, final_state, _ = _based(q, k, v, *options, False)
    return o, final_state


def parallel_based(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, use_norm: bool = True
) -> Tensor:
    """The output of `based` from a zero state."""
    return based(q, k, v, scale=scale, use_norm=use_norm)[0]


def based_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    state: Tensor,
    state_indices: Tensor | None = None,
    scale: float | None = None,
    use_norm: bool = True,
) -> Tensor:
    """Decodes one or a few tokens, and updates `state` in place. See `based` for the rest.

    Args:
        state: one for each row of the batch, or with `state_indices` a pool of any number.
        state_indices: (B,) int32 or int64, each request's own slot in the pool. -1 is padding:
            no slot changes, and the request's output is zero.

    Returns:
        o, with the shape and dtype of `v`.
    """
    o: Tensor = _based_step(*autocast(q, k, v), scale, use_norm, state, state_indices)
    return o


class _Based(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None,
        use_norm: bool,
        initial_state: Tensor | None,
        cu_seqlens: Tensor | None,
        output_final_state: bool,
        output_denominators: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        options = (scale, use_norm, initial_state, cu_seqlens, output_final_state)
        o, final_state, denominators = _based(q, k, v, *options, use_norm or output_denominators)
        ctx.save_for_backward(
            q, k, v, o, denominators if use_norm else None, initial_state, cu_seqlens
        )
        ctx.scale = scale
        ctx.state_needs_gradient = initial_state is not None and initial_state.requires_grad
        ctx.set_materialize_grads(False)
        return o, final_state, denominators if output_denominators else None

    @staticmethod
    def backward(
        ctx: Any, d_o: Tensor | None, d_final_state: Tensor | None, d_denominators: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        q, k, v, *saved = ctx.saved_tensors
        if d_o is None:
            d_o = v.new_zeros(v.shape[-1]).expand_as(v)
        arguments = (q, k, v, *saved, ctx.scale, d_o, d_final_state, ctx.state_needs_gradient)
        d_q, d_k, d_v, d_state = _based_backward(*arguments)
        if d_denominators is not None:
            d_q = missing_gradient("based's denominator", d_denominators, q)
        return d_q, d_k, d_v, None, None, d_state, None, None, None


@declare("based", _Based)
def _based(
    q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    *_, cu_seqlens, output_final_state, output_denominators = rest
    batch, tokens, heads, value_dim = v.shape
    final_state = denominators = None
    if output_final_state:
        sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
        rows = (q.shape[3] + 1) * (q.shape[3] + 2) // 2
        final_state = v.new_empty((sequences, heads, rows, value_dim + 1), dtype=torch.float32)
    if output_denominators:
        denominators = v.new_empty((batch, tokens, heads), dtype=torch.float32)
    return v.new_empty(v.shape), final_state, denominators


@declare("based_backward")
def _based_backward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    _, _, initial_state, *_, output_d_initial_state = rest
    inputs = (q, k, v, initial_state if output_d_initial_state else None)
    return tuple(None if x is None else x.new_empty(x.shape) for x in inputs)


@declare("based_step")
def _based_step(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return v.new_empty(v.shape)
