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

    Returns:
        (o, final_state): o has the shape and dtype of `v`; final_state is None unless asked for.
    """
    arguments = token_arguments(q, k, v, p, beta, g, scale, read, l2norm)
    o, final_state = _comba(*arguments, initial_state, output_final_state, cu_seqlens, False)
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


def comba_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    *,
    beta: Tensor,
    g: Tensor,
    state: Tensor,
    state_indices: Tensor | None = None,
    scale: float | None = None,
    read: Read = "after_decay",
    l2norm: bool = False,
) -> Tensor:
    """Decodes one or a few tokens, and updates `state` in place. See `comba` for the rest.

    Args:
        state: (B, HV, K, V) float32, or with `state_indices` a pool (N, HV, K, V).
        state_indices: (B,) int32 or int64, each request's own slot in the pool. -1 is padding:
            no slot changes, and the request's output is zero.

    Returns:
        o, with the shape and dtype of `v`.
    """
    arguments = token_arguments(q, k, v, p, beta, g, scale, read, l2norm)
    o: Tensor = _comba_step(*arguments, state, state_indices)
    return o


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
    activations = (*autocast(q, k, v), None) if p is None else autocast(q, k, v, p)
    return *activations, beta, g, scale, read == "before_decay", l2norm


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
    ) -> tuple[Tensor, Tensor | None]:
        tokens, options = (q, k, v, p, beta, g), (scale, before_decay, l2norm)
        o, final_state = _comba(
            *tokens, *options, initial_state, output_final_state, cu_seqlens, final_state_v_first
        )
        ctx.save_for_backward(*tokens, initial_state, cu_seqlens)
        ctx.options = options
        ctx.state_needs_gradient = initial_state is not None and initial_state.requires_grad
        ctx.set_materialize_grads(False)
        return o, final_state

    @staticmethod
    def backward(
        ctx: Any, d_o: Tensor | None, d_final_state: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        q, k, v, p, beta, g, initial_state, cu_seqlens = ctx.saved_tensors
        if d_o is None:
            d_o = v.new_zeros(v.shape[-1]).expand_as(v)
        inputs = (q, k, v, p, beta, g, *ctx.options, initial_state, cu_seqlens)
        arguments = (*inputs, d_o, d_final_state, ctx.state_needs_gradient)
        *d_tokens, d_state = _comba_backward(*arguments)
        return *d_tokens, None, None, None, d_state, None, None, None


@declare("comba", _Comba)
def _comba(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor | None]:
    *_, output_final_state, cu_seqlens, v_first = rest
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
    *_, initial_state, _, _, _, output_d_initial_state = arguments
    inputs = (*arguments[:6], initial_state if output_d_initial_state else None)
    return tuple(None if x is None else x.new_empty(x.shape) for x in inputs)


@declare("comba_step")
def _comba_step(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return v.new_empty(v.shape)
