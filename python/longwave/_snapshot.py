"""A FrameCache's frames at one time, which attention can read while the cache moves on."""

from typing import Any

import torch
from torch import Tensor

from longwave._arguments import require_tensors
from longwave._library import declare, define
from longwave._recomputation import check_read
from longwave._versions import VersionCheck
from longwave._video import attend_to_quantized, attend_to_snapshot, with_window


class ChangeLog:
    """Pickles of a FrameCache from version 0.1.0 name this class."""


class Snapshot:
    """The frames that a FrameCache held when its `snapshot` was called."""

    def __init__(
        self,
        pools: tuple[Tensor, ...],
        table: Tensor,
        counts: Tensor,
        stamps: Tensor,
        sink: int,
        frame_tokens: int,
    ) -> None:
        """`pools` are the keys and the values, and in a quantized cache the key centres."""
        self._frame_tokens = frame_tokens
        self._pools, self._current_stamps, self._sink = pools, stamps, sink
        self._check_versions: VersionCheck | None = None
        if torch.compiler.is_compiling():
            self._tables = _copy_tables_in_a_graph(table, counts, stamps)
            return
        self._tables = _copy_tables(table, counts, stamps)
        # The stamps cover the cache's own writes, slot by slot. A direct write leaves no stamp.
        self._check_versions = VersionCheck(
            {"FrameCache.k_cache": pools[0], "FrameCache.v_cache": pools[1]},
            "while attention still needs its frames. Change frames with FrameCache.rewrite.",
            stamps,
        )

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, *, window: int | None = None, **options: Any
    ) -> Any:
        """Like `FrameCache.attend`.

        A request with a frame that has been overwritten since gets NaN on a GPU, in either pass.
        On the CPU or with LONGWAVE_CHECK=1 that pass raises.
        """
        check_versions = None if torch.compiler.is_compiling() else self._check_versions
        if check_versions is not None:
            check_versions()
        table, counts, stamps = self._tables
        if window is not None:
            options = with_window(options, table, counts, window, self._sink)
        try:
            if len(self._pools) > 2:
                frames = (self._pools, (table, counts), self._frame_tokens)
                return attend_to_quantized(
                    (q, k, v), *frames, (stamps, self._current_stamps), **options
                )
            history = (self._pools, self._tables, self._current_stamps)
            return attend_to_snapshot((q, k, v), *history, check_versions, **options)
        except TypeError:
            require_tensors(k=k, v=v)
            raise


def _copy_tables(table: Tensor, counts: Tensor, stamps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    check_read(stamps)
    return table.clone(), counts.clone(), stamps.clone()


# An opaque operator: a compiler would defer plain clones to the backward pass and drop the check.
define("copy_frame_tables", _copy_tables)


@declare("copy_frame_tables")
def _copy_tables_in_a_graph(
    table: Tensor, counts: Tensor, stamps: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(table), torch.empty_like(counts), torch.empty_like(stamps)
