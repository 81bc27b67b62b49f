"""Where FLA takes more than Longwave does: such arguments are converted, or refused."""

from typing import Any

import torch
from torch import Tensor

# They tune FLA's kernels, and are no part of the function.
_TUNING = ("chunk_indices", "disable_recompute", "max_num_seqs", "use_graph")


class UnsupportedError(ValueError):
    """A call that FLA may serve though Longwave cannot. It is raised before any work."""


def refuse_options(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise UnsupportedError(f"{name}: expected None, as Longwave lacks this option")


def read_keywords(keywords: dict[str, Any], state_v_first: bool = False) -> bool:
    """Checks the keywords that no signature names. Returns whether states are (N, HV, V, K)."""
    for name, value in keywords.items():
        if name == "transpose_state_layout":
            if state_v_first:
                raise ValueError(f"{name}: expected either it or state_v_first, got both")
        elif name == "return_intermediate_states":
            if value:
                raise UnsupportedError(f"{name}: expected False, as Longwave lacks this option")
        elif name not in _TUNING:
            raise UnsupportedError(f"{name}: expected a keyword that Longwave knows")
    return bool(keywords.get("transpose_state_layout", state_v_first))


def refuse_wider(name: str, x: Tensor, axis: str, limit: int) -> None:
    if x.shape[-1] > limit:
        raise UnsupportedError(f"{name}: expected {axis} of at most {limit}, got {x.shape[-1]}")


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, but several times quicker on the host when there is nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def as_gate(x: Tensor, v: Tensor) -> Tensor:
    """In one of the two dtypes that Comba's gates may have."""
    return x if x.dtype == v.dtype else cast(x, torch.float32)
