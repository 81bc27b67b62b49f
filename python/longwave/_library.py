"""Loads the compiled operators, and registers the fake kernels that stand in for them in traces."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_PATH = Path(__file__).with_name("liblongwave_torch.so")
torch.ops.load_library(_PATH)  # type: ignore[no-untyped-call]

ops = torch.ops.longwave


def register_fake(operator: Any) -> Callable[[Callable[..., Any]], None]:
    """Like `torch.library.register_fake`, but refuses a mix of meta and real tensors.

    One meta tensor sends a call to the fake kernel, past the checks of the compiled one. Its
    uninitialised result must not pass for a real one.
    """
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
