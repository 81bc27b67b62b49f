"""Refuses a recomputation, by activation checkpointing, that would read a changed FrameCache.

Slot stamps cannot detect that: a recomputed `FrameCache.attend` copies the current stamps, not
those of the forward pass that it repeats.
"""

from threading import get_ident

import torch
from torch import Tensor

from longwave._autograd import is_in_backward_pass

_ADVICE = "Call FrameCache.snapshot() outside the checkpointed function, and attend to that."


class RecomputationCheck:
    """Orders a cache's last change against the checkpointed function that is being recomputed.

    The autograd node that triggers a recomputation belongs to the checkpointed function, and each
    thread numbers its nodes in the order of their creation. So the cache has not changed since that
    function ran if its last change came before that node. A change inside the function is repeated
    by the recomputation, and refused then.

    The order of nodes is private to PyTorch, and nothing public can replace it. To the cache, the
    forward pass of a reentrant checkpoint looks like inference under `no_grad`. Without the order,
    a stale checkpoint cannot be told from inference, an append and a fresh checkpoint.
    """

    def __init__(self, stamps: Tensor) -> None:
        self._last_change = 0
        self._has_untracked_changes = False
        self._threads: set[int] = set()
        # A cache that is created during a recomputation may change during that recomputation.
        self._creating_pass: int | None = None
        if not torch.compiler.is_compiling():
            self._creating_pass = torch._C._current_graph_task_id()
            # An operator in a compiled graph receives only tensors, so it finds the check here.
            stamps._recomputation_check = self  # type: ignore[attr-defined]

    def before_change(self, stamps: Tensor) -> None:
        if torch.compiler.is_compiling():
            self._has_untracked_changes = True
            return
        if self._is_recomputing():
            raise RuntimeError(
                "A FrameCache cannot change during a backward pass, where activation checkpointing "
                "would repeat the change. Make it outside the checkpointed function."
            )
        self._last_change = torch._C._autograd._get_sequence_nr()
        self._threads.add(get_ident())
        if _is_capturing(stamps):
            self._has_untracked_changes = True

    def before_read(self, stamps: Tensor) -> None:
        if not self._is_recomputing():
            self._threads.add(get_ident())
            return
        if self._has_untracked_changes or len(self._threads) > 1 or _is_capturing(stamps):
            raise RuntimeError(
                "With compiled changes, CUDA graphs or several threads, a recomputation cannot "
                f"tell whether a FrameCache has changed since the forward pass. {_ADVICE}"
            )
        node = torch._C._current_autograd_node()
        if node is None or node._sequence_nr() < self._last_change:
            raise RuntimeError(
                f"A FrameCache has changed since the forward pass being recomputed. {_ADVICE}"
            )

    def _is_recomputing(self) -> bool:
        return is_in_backward_pass() and torch._C._current_graph_task_id() != self._creating_pass


def check_read(stamps: Tensor) -> None:
    """Runs the check of the cache that owns `stamps`."""
    if check := getattr(stamps, "_recomputation_check", None):
        check.before_read(stamps)
    elif is_in_backward_pass():
        raise RuntimeError(f"A recomputation found a FrameCache that it cannot check. {_ADVICE}")


def _is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()
