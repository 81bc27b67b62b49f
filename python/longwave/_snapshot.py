"""What keeps a FrameCache's gradients right while the cache moves on."""

from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from longwave._video import attend_to_snapshot

_NO_BACKWARD_PASS = -1
_ADVICE = "Call FrameCache.snapshot() outside the checkpointed function, and attend to that."


class Snapshot:
    """The frames that a FrameCache held when its `snapshot` was called."""

    def __init__(
        self, pools: tuple[Tensor, Tensor], table: Tensor, counts: Tensor, stamps: Tensor
    ) -> None:
        self._pools, self._current_stamps = pools, stamps
        if torch.compiler.is_compiling():
            self._tables, self._edits = _copy_tables_in_a_graph(table, counts, stamps), None
        else:
            self._tables, self._edits = _copy_tables(table, counts, stamps), self._count_edits()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        """Like `FrameCache.attend`.

        A request with a frame that has been overwritten since gets NaN on a GPU, in either pass.
        On the CPU or with LONGWAVE_CHECK=1 that pass raises.
        """
        verify = None
        if not torch.compiler.is_compiling() and self._edits is not None:
            verify = self._refuse_edits
            verify()
        history = (self._pools, self._tables, self._current_stamps)
        return attend_to_snapshot((q, k, v), *history, verify, **options)

    def _count_edits(self) -> list[int]:
        """The writes to each pool that left no stamp: the cache's own raise both versions."""
        if self._current_stamps.is_inference():
            return []
        return [pool._version - self._current_stamps._version for pool in self._pools]

    def _refuse_edits(self) -> None:
        if self._count_edits() != self._edits:
            raise RuntimeError(
                "FrameCache.k_cache or v_cache has been modified by an inplace operation while "
                "attention still needs its frames. Change frames with FrameCache.rewrite."
            )


class ChangeLog:
    """Refuses a recomputation, as by activation checkpointing, that may find a cache changed.

    A recomputation is a call inside a backward pass. Nothing ties it to the call that it repeats,
    and the stamps that it sees are new. But the node that autograd is running belongs to the
    checkpointed function, and each thread numbers its nodes as it makes them. So a cache has not
    changed after that function if the number of its last change is no greater. A change within the
    function is repeated too, and refused then.
    """

    def __init__(self, stamps: Tensor) -> None:
        self._last_change = 0
        self._has_unseen_changes = False
        self._threads: set[int] = set()
        # A cache that a recomputation makes for itself is free to change.
        self._own_pass = _NO_BACKWARD_PASS
        if not torch.compiler.is_compiling():
            self._own_pass = _current_pass()
            # An operator in a compiled graph is given nothing but tensors.
            stamps._change_log = self  # type: ignore[attr-defined]

    def before_change(self, stamps: Tensor) -> None:
        if torch.compiler.is_compiling():
            self._has_unseen_changes = True
            return
        if self._is_recomputing():
            raise RuntimeError(
                "A FrameCache cannot change during a backward pass, where activation checkpointing "
                "would repeat the change. Make it outside the checkpointed function."
            )
        self._last_change = torch._C._autograd._get_sequence_nr()
        self._threads.add(get_ident())
        if _is_capturing(stamps):
            self._has_unseen_changes = True

    def before_reading(self, stamps: Tensor) -> None:
        if not self._is_recomputing():
            self._threads.add(get_ident())
            return
        if self._has_unseen_changes or len(self._threads) > 1 or _is_capturing(stamps):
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
        return is_recomputing() and _current_pass() != self._own_pass


def is_recomputing() -> bool:
    """Whether a backward pass is running, as when activation checkpointing repeats a call."""
    return _current_pass() != _NO_BACKWARD_PASS


def _current_pass() -> int:
    return torch._C._current_graph_task_id()


def _is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _copy_tables(table: Tensor, counts: Tensor, stamps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if changes := getattr(stamps, "_change_log", None):
        changes.before_reading(stamps)
    elif is_recomputing():
        raise RuntimeError(f"A recomputation found a FrameCache that it cannot check. {_ADVICE}")
    return table.clone(), counts.clone(), stamps.clone()


# An operator: a compiler would put plain copies off until the backward pass, and drop the check.
_copy_tables_in_a_graph = torch.library.custom_op(
    "longwave::copy_frame_tables", _copy_tables, mutates_args=()
)


@_copy_tables_in_a_graph.register_fake
def _(table: Tensor, counts: Tensor, stamps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(table), torch.empty_like(counts), torch.empty_like(stamps)
