"""Comba on a pool of states that is advanced in place, as serving engines call it."""

from typing import Any

import torch
from torch import Tensor

from longwave._comba import Read, token_arguments
from longwave._library import declare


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
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_max: float | None = None,
    cu_seqlens: Tensor | None = None,
    write_indices: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Decodes one or a few tokens of N requests, in place on `state`. See `comba` for the rest.

    Args:
        state: (N, HV, K, V), or with `state_indices` a pool (slots, HV, K, V), in float32,
            bfloat16 or float16. For a pool stored as (slots, HV, V, K), pass `pool.mT`.
        state_indices: (N,) int32 or int64, each request's own slot in the pool. -1 is padding:
            no slot changes, and the request's output is zero.
        write_indices: (B, T) int32 or int64, the slot that takes the state after each token, or
            -1 for none. Nothing else is then stored. A request may write the slot that it read.
        out: like `v`, with any strides. It receives the output.

    Returns:
        o, with the shape and dtype of `v`: `out`, if that is given.
    """
    arguments = token_arguments(q, k, v, p, beta, g, scale, read, l2norm)
    o: Tensor = _comba_step(
        *arguments, state, state_indices, A_log, dt_bias, beta_max, cu_seqlens, write_indices, out
    )
    return o if out is None else out


def comba_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    *,
    beta: Tensor,
    g: Tensor,
    state: Tensor,
    state_indices: Tensor,
    cu_seqlens: Tensor,
    has_state: Tensor | None = None,
    checkpoints: Tensor | None = None,
    scale: float | None = None,
    read: Read = "after_decay",
    l2norm: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_max: float | None = None,
    invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Advances the slots of N packed sequences of any lengths. See `comba_step` for the rest.

    A sequence of no tokens changes nothing.

    Args:
        has_state: (N,) bool. Where it is false, the sequence starts from zero, whatever its slot
            holds.
        checkpoints: (M, 2) int32 or int64. A row (end, slot) stores the state after packed token
            end - 1 in a slot that the call uses for nothing else. `end` lies a positive multiple
            of 64 past its sequence's start, and rows are sorted by it. Rows whose slot is -1 are
            padding, and come last.
    """
    arguments = token_arguments(q, k, v, p, beta, g, scale, read, l2norm)
    batch = (cu_seqlens, has_state, checkpoints, invariant)
    o: Tensor = _comba_prefill(
        *arguments, state, state_indices, A_log, dt_bias, beta_max, *batch, out
    )
    return o if out is None else out


def _result(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    """With `out`, the last argument, the operators return an empty tensor."""
    return v.new_empty(v.shape) if rest[-1] is None else v.new_empty(0, dtype=torch.float32)


_comba_step = declare("comba_step")(_result)
_comba_prefill = declare("comba_prefill")(_result)
