"""FLA's calls for Comba and for the gated delta rule, which is Comba with p = k."""

from typing import Any

import torch
from torch import Tensor

from longwave._arguments import require_tensors, require_tensors_or_none
from longwave._autocast import autocast
from longwave._comba import Read, token_arguments
from longwave._comba import _comba as run_comba
from longwave.compat._arguments import (
    UnsupportedError,
    as_gate,
    cast,
    read_keywords,
    refuse_options,
    refuse_wider,
)

MAX_KEY_DIM, MAX_VALUE_DIM = torch.ops.longwave.comba_limits()


def chunk_comba(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`longwave.comba` with read="before_decay". The output has the dtype of `q`.

    Args:
        beta: 1 by default.
        use_qk_l2norm_in_kernel: normalises `p` as well as `q` and `k`.
        cu_seqlens_cpu: a copy of `cu_seqlens`. It is not needed, as the host reads no bounds.
        kwargs: `transpose_state_layout`, and keywords that only tune FLA's kernels.
    """
    state_v_first = read_keywords(kwargs)
    try:
        _refuse_shapes(q, v, beta)
        o, final_state = _comba(
            q,
            k,
            v,
            p,
            beta=_ones_per_head(v) if beta is None else beta,
            g=g,
            scale=scale,
            state=initial_state,
            output_final_state=output_final_state,
            cu_seqlens=cu_seqlens,
            read="before_decay",
            l2norm=use_qk_l2norm_in_kernel,
            state_v_first=state_v_first,
        )
    except (AttributeError, TypeError):
        require_tensors(q=q, k=k, v=v, g=g)
        require_tensors_or_none(p=p, beta=beta, initial_state=initial_state)
        raise
    return cast(o, q.dtype), final_state


def fused_recurrent_comba(
    q: Tensor,
    k: Tensor,
    p: Tensor | None,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_comba`, but with `p` before `v`."""
    options = (scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)
    return chunk_comba(q, k, v, p, g, beta, *options, **kwargs)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_gated_delta_rule` in another order. The output has the dtype of `q`.

    Args:
        cu_seqlens_cpu: a copy of `cu_seqlens`. It is not needed, as the host reads no bounds.
        cp_context: must be None.
        kwargs: `use_gate_in_kernel`, `A_log` and `dt_bias`; `transpose_state_layout`; and keywords
            that only tune FLA's kernels, such as `chunk_size`.
    """
    refuse_options(cp_context=cp_context)
    gate = {name: kwargs.pop(name, None) for name in ("use_gate_in_kernel", "A_log", "dt_bias")}
    chunk_size = kwargs.pop("chunk_size", 64)
    if chunk_size not in (16, 32, 64):
        raise UnsupportedError(f"chunk_size: expected 16, 32 or 64, got {chunk_size}")
    state_v_first = read_keywords(kwargs, state_v_first)
    o, final_state = fused_recurrent_gated_delta_rule(
        q,
        k,
        v,
        g,
        beta=beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        **gate,
    )
    return cast(o, q.dtype), final_state


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`longwave.comba` with p = k and read="after_decay". The output has the dtype of `v`.

    Args:
        g, beta: 0 and 1 by default.
        gk, gv: must be None.
        use_gate_in_kernel: the log gate is -exp(A_log) * softplus(g + dt_bias).
        A_log, dt_bias: (HV,), for `use_gate_in_kernel`. The bias is 0 by default.
        use_beta_sigmoid_in_kernel: the step size is sigmoid(beta).
        allow_neg_eigval: doubles that sigmoid.
        state_v_first: both states are (N, HV, V, K).
        kwargs: `transpose_state_layout`, the old name of `state_v_first`; and keywords that only
            tune FLA's kernels.
    """
    refuse_options(gk=gk, gv=gv)
    state_v_first = read_keywords(kwargs, state_v_first)
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval: expected False without use_beta_sigmoid_in_kernel")
    if use_gate_in_kernel and (g is None or A_log is None):
        name = "g" if g is None else "A_log"
        raise ValueError(f"{name}: expected a tensor with use_gate_in_kernel, got None")
    beta_max = 2.0 if allow_neg_eigval else 1.0

    try:
        _refuse_shapes(q, v, beta)
        o, final_state = _comba(
            q,
            k,
            v,
            None,
            beta=_ones_per_head(v) if beta is None else beta,
            g=v.new_zeros(v.shape[:-1]) if g is None else g,
            scale=scale,
            state=initial_state,
            output_final_state=output_final_state,
            cu_seqlens=cu_seqlens,
            read="after_decay",
            l2norm=use_qk_l2norm_in_kernel,
            state_v_first=state_v_first,
            A_log=A_log if use_gate_in_kernel else None,
            dt_bias=dt_bias if use_gate_in_kernel else None,
            beta_max=beta_max if use_beta_sigmoid_in_kernel else None,
        )
    except (AttributeError, TypeError):
        require_tensors(q=q, k=k, v=v)
        require_tensors_or_none(
            g=g, beta=beta, initial_state=initial_state, A_log=A_log, dt_bias=dt_bias
        )
        raise
    return cast(o, v.dtype), final_state


def _refuse_shapes(q: Tensor, v: Tensor, beta: Tensor | None) -> None:
    refuse_wider("q", q, "K", MAX_KEY_DIM)
    refuse_wider("v", v, "V", MAX_VALUE_DIM)
    if beta is not None and beta.ndim == 4:
        raise UnsupportedError("beta: expected one step size a head, got one a channel")


def _ones_per_head(v: Tensor) -> Tensor:
    return v.new_ones(v.shape[:-1])


def _comba(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    *,
    beta: Tensor,
    g: Tensor,
    scale: float | None,
    state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    read: Read,
    l2norm: bool,
    state_v_first: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_max: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`comba` for any mix of dtypes, and for states in either order of axes."""
    (v,) = autocast(v)
    tokens = (cast(q, v.dtype), cast(k, v.dtype), v, None if p is None else cast(p, v.dtype))
    beta, g = as_gate(beta, v), as_gate(g, v)
    A_log, dt_bias = (None if x is None else as_gate(x, v) for x in (A_log, dt_bias))
    if state is not None:
        state = cast(state.mT if state_v_first else state, torch.float32)
    arguments = token_arguments(*tokens, beta, g, scale, read, l2norm)
    states = (state, bool(output_final_state), cu_seqlens, bool(state_v_first))
    o, final_state = run_comba(*arguments, *states, A_log, dt_bias, beta_max)
    return o, final_state.mT if state_v_first and final_state is not None else final_state
