"""The autocast rule, which is that of PyTorch's own attention."""

from typing import Any

import torch
from torch import Tensor

from longwave._arguments import FLOAT_TYPES


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """Casts to the autocast dtype of the tensors' device. Outside autocast it changes nothing.

    What is not a tensor passes: it is absent, or for the operator to refuse by name.
    """
    device_type = "cuda" if getattr(tensors[0], "is_cuda", False) else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return tuple(
        x.to(dtype) if isinstance(x, Tensor) and x.dtype in FLOAT_TYPES else x for x in tensors
    )
