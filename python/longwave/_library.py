"""Loads the compiled operators, and registers their fake kernels for tracing."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_PATH = Path(__file__).with_name("liblongwave_torch.so")
torch.ops.load_library(_PATH)  # type: ignore[no-untyped-call, unused-ignore]


def load_operator(name: str) -> Callable[..., Any]:
    """The compiled operator's only overload, which saves resolving it on each call."""
    operator: Callable[..., Any] = getattr(torch.ops.longwave, name).default
    return operator


def register_fake(operator_name: str) -> Callable[[Callable[..., Any]], None]:
    """Like `torch.library.register_fake`, but refuses a mix of meta and real tensors.

    One meta tensor sends a call to the fake kernel, which skips the core's checks and would
    return uninitialised memory as a real result.
    """
    operator = getattr(torch.ops.longwave, operator_name).default
    names = [argument.name for argument in operator._schema.arguments]

    def register(fake: Callable[..., Any]) -> None:
        def checked(first: Tensor, *rest: Any) -> Any:
            # The dispatcher omits trailing arguments that have their default values.
            for name, x in zip(names[1:], rest, strict=False):
                if isinstance(x, Tensor) and x.is_meta != first.is_meta:
                    raise ValueError(
                        f"{name}: expected the device of {names[0]}, {first.device}, got {x.device}"
                    )
            return fake(first, *rest)

        torch.library.register_fake(operator, checked)

    return register
