"""Loads the compiled operators, and registers the fake kernels that stand in for them in traces."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_PATH = Path(__file__).with_name("liblongwave_torch.so")
torch.ops.load_library(_PATH)  # type: ignore[no-untyped-call, unused-ignore]

# The one form in which the core refuses an argument.
_REFUSAL = re.compile(r"[^:]+: expected ")


def load_operator(name: str) -> Callable[..., Any]:
    """The compiled operator, refusing with ValueError.

    Some releases of PyTorch pass the core's std::invalid_argument on as a RuntimeError.
    """
    overload = getattr(torch.ops.longwave, name).default

    def call(*args: Any) -> Any:
        try:
            return overload(*args)
        except RuntimeError as error:
            if _REFUSAL.match(str(error)):
                raise ValueError(str(error)) from None
            raise

    return call


def register_fake(operator_name: str) -> Callable[[Callable[..., Any]], None]:
    """Like `torch.library.register_fake`, but refuses a mix of meta and real tensors.

    One meta tensor sends a call to the fake kernel, past the checks of the compiled one. Its
    uninitialised result must not pass for a real one.
    """
    operator = getattr(torch.ops.longwave, operator_name).default
    names = [argument.name for argument in operator._schema.arguments]

    def register(fake: Callable[..., Any]) -> None:
        def checked(first: Tensor, *rest: Any) -> Any:
            for name, x in zip(names[1:], rest, strict=True):
                if isinstance(x, Tensor) and x.is_meta != first.is_meta:
                    raise ValueError(
                        f"{name}: expected the device of {names[0]}, {first.device}, got {x.device}"
                    )
            return fake(first, *rest)

        torch.library.register_fake(operator, checked)

    return register
