"""Detects in-place writes that autograd's check of saved tensors would miss."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


class VersionCheck:
    """Raises when called if one of `tensors` has been modified in place since its creation.

    Autograd skips its own check under saved-tensor hooks, which activation checkpointing installs.

    Args:
        tensors: by the name to report.
        advice: ends the error message.
        stamps: writes that also raise the version of this tensor do not count.
    """

    def __init__(
        self, tensors: Mapping[str, Any], advice: str, stamps: Tensor | None = None
    ) -> None:
        self._advice, self._stamps = advice, stamps
        self._tensors = {name: x for name, x in tensors.items() if _has_version(x)}
        self._expected = {name: self._writes(x) for name, x in self._tensors.items()}

    def __call__(self) -> None:
        for name, x in self._tensors.items():
            if self._writes(x) != self._expected[name]:
                raise RuntimeError(
                    f"{name} has been modified by an inplace operation {self._advice}"
                )

    def _writes(self, x: Tensor) -> int:
        # PyTorch has a public way to raise a version, but none to read it.
        return x._version - (0 if self._stamps is None else self._stamps._version)


def without_storage(x: Tensor | None) -> Tensor | None:
    """An empty tensor that shares the version counter of `x`, and does not keep its memory."""
    if x is None or not _has_version(x):
        return None
    alias = x.detach()
    alias.data = alias.new_empty(0)
    return alias


def _has_version(x: object) -> bool:
    return isinstance(x, Tensor) and not x.is_inference()
