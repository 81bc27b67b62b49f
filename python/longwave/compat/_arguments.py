"""Where FLA takes more than Longwave does: such arguments are converted, or refused."""

import torch
from torch import Tensor


class UnsupportedError(ValueError):
    """A call that FLA may serve though Longwave cannot. It is raised before any work."""


def refuse_options(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise UnsupportedError(f"{name}: expected None, as Longwave lacks this option")


def refuse_keywords(keywords: dict[str, object]) -> None:
    if keywords:
        raise UnsupportedError(f"{', '.join(keywords)}: expected a keyword that Longwave knows")


def refuse_wider(name: str, x: Tensor, axis: str, limit: int) -> None:
    if x.shape[-1] > limit:
        raise UnsupportedError(f"{name}: expected {axis} of at most {limit}, got {x.shape[-1]}")


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, but several times quicker on the host when there is nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)
