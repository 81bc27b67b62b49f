"""Comba: the gated delta rule with a separate read key."""

from typing import Any, Literal

import torch
from torch import Tensor

from longwave._autocast import autocast
from longwave._library import declare

Read = Literal["after_decay", "before_decay"]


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
    read: Read = "after_decay",
    l2norm: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_max: float | None = None,
    invariant: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Runs Comba over whole sequences. Gradients reach every floating-point tensor.

    Each sequence and value head has a (K, V) state S, and each token does::

        u = beta * (v - exp(g) * S^T p)
        S = exp(g) * S + k u^T
        o = S^T (scale * q)

    Args:
        q, k, p: (B, T, H, K), with K up to 256. `p=None` means `k`: the gated delta rule.
        v: (B, T, HV, V), with V up to 512. Value head i uses key head i // (HV / H).
        beta: (B, T, HV), the step size, in float32 or the dtype of `v`.
        g: (B, T, HV), a log gate in [-inf, 0], in float32 or the dtype of `v`.
        scale: K ** -0.5 by default.
        initial_state: (N, HV, K, V) float32, for the N sequences; zero by default.
        output_final_state: also return the states after the last tokens.
        cu_seqlens: (N + 1,) int32 or int64, the bounds of sequences packed into a batch of 1. It
            starts at 0. Outputs and gradients past its end are zero.
        read: "before_decay" reads the state as u = beta * (v - S^T p).
        l2norm: first replace each of q, k and p by x / sqrt(sum(x^2) + 1e-6).
        A_log, dt_bias: (HV,), in float32 or the dtype of `v`. With `A_log`, `g` is raw: the log
            gate is -exp(A_log) * softplus(g + dt_bias). The bias is 0 by default.
        beta_max: 1 or 2. With it, `beta` is raw: the step size is beta_max * sigmoid(beta).
        invariant: gives a sequence's results the same bits in any batch, and when it is fed in
            pieces of multiples of 64 tokens. A batch of a few long sequences then takes longer.

    Returns:
        (o, final_state): o has the shape and dtype of `v`; final_state is None unless asked for.
    """
    arguments = token_arguments(q, k, v, p, beta, g, scale, read, l2norm)
    states = (initial_state, output_final_state, cu_seqlens, False)
    o, final_state = _comba(*arguments, *states, A_log, dt_bias, beta_max, invariant)
    return o, final_state


def comba_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    beta: Tensor,
    g: Tensor,
    scale: float | None = None,
) -> Tensor:
    """The output of `comba` from a zero state, with the gates as positional arguments."""
    return comba(q, k, v, p, beta=beta, g=g, scale=scale)[0]


def token_arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    beta: Tensor,
    g: Tensor,
    scale: float | None,
    read: Read,
    l2norm: bool,
) -> tuple[Any, ...]:
    """The leading arguments that all Comba operators share, after autocast."""
    if read not in ("after_decay", "before_decay"):
        raise ValueError(f"read: expected 'after_decay' or 'before_decay', got {read!r}")
    if torch._C._is_any_autocast_enabled():  # the quickest test, for decoding
        q, k, v, p = autocast(q, k, v, p)
    return q, k, v, p, beta, g, scale, read == "before_decay", l2norm


class _Comba(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        p: Tensor | None,
        beta: Tensor,
        g: Tensor,
        scale: float | None,
        before_decay: bool,
        l2norm: bool,
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
        final_state_v_first: bool,
        A_log: Tensor | None,
        dt_bias: Tensor | None,
        beta_max: float | None,
        invariant: bool,
    ) -> tuple[Tensor, Tensor | None]:
        tokens, options = (q, k, v, p, beta, g), (scale, before_decay, l2norm)
        states = (initial_state, output_final_state, cu_seqlens, final_state_v_first)
        o, final_state = _comba(*tokens, *options, *states, A_log, dt_bias, beta_max, invariant)
        ctx.save_for_backward(*tokens, initial_state, cu_seqlens, A_log, dt_bias)
        ctx.options, ctx.beta_max = options, beta_max
        ctx.state_needs_gradient = initial_state is not None and initial_state.requires_grad
        ctx.set_materialize_grads(False)
        return o, final_state

    @staticmethod
    def backward(
        ctx: Any, d_o: Tensor | None, d_final_state: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        q, k, v, p, beta, g, initial_state, cu_seqlens, A_log, dt_bias = ctx.saved_tensors
        if d_o is None:
            d_o = v.new_zeros(v.shape[-1]).expand_as(v)
        inputs = (q, k, v, p, beta, g, *ctx.options, initial_state, cu_seqlens)
        arguments = (*inputs, d_o, d_final_state, ctx.state_needs_gradient)
        gradients = _comba_backward(*arguments, A_log, dt_bias, ctx.beta_max)
        *d_tokens, d_state, d_A_log, d_dt_bias = gradients
        return *d_tokens, *[None] * 3, d_state, *[None] * 3, d_A_log, d_dt_bias, None, None


@declare("comba", _Comba)
def _comba(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor | None]:
    output_final_state, cu_seqlens, v_first = rest[7:10]
    o = v.new_empty(v.shape)
    if not output_final_state:
        return o, None
    batch, _, heads, value_dim = v.shape
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    key_dim = k.shape[3]
    shape = (sequences, heads, key_dim, value_dim)
    if not v_first:
        return o, v.new_empty(shape, dtype=torch.float32)
    strides = (heads * key_dim * value_dim, key_dim * value_dim, 1, key_dim)
    return o, v.new_empty_strided(shape, strides, dtype=torch.float32)


@declare("comba_backward")
def _comba_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    *_, initial_state, _, _, _, output_d_initial_state, A_log, dt_bias, _ = arguments
    inputs = (*arguments[:6], initial_state if output_d_initial_state else None, A_log, dt_bias)
    return tuple(None if x is None else x.new_empty(x.shape) for x in inputs)
