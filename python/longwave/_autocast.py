"""The autocast rule, which is that of PyTorch's own attention."""

import torch
from torch import Tensor

_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)


def is_autocast_enabled_for(x: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if getattr(x, "is_cuda", False) else "cpu")


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Casts to the autocast dtype of the tensors' device. Outside autocast it changes nothing.

    What is not a tensor passes, for the operator to refuse by name.
    """
    if not is_autocast_enabled_for(tensors[0]):
        return tensors
    dtype = torch.get_autocast_dtype("cuda" if getattr(tensors[0], "is_cuda", False) else "cpu")
    return tuple(
        x.to(dtype) if isinstance(x, Tensor) and x.dtype in _CASTABLE else x for x in tensors
    )
