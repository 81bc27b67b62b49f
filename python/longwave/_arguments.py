"""Names an argument that should be a tensor. Quick calls ask only once they have failed."""

import torch
from torch import Tensor

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def require_tensors(**arguments: object) -> None:
    for name, x in arguments.items():
        if not isinstance(x, Tensor):
            got = "None" if x is None else type(x).__name__
            raise TypeError(f"{name}: expected a tensor, got {got}") from None


def require_tensors_or_none(**arguments: object) -> None:
    require_tensors(**{name: x for name, x in arguments.items() if x is not None})
