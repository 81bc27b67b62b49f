"""The history of a streaming video rollout: a rolling window of frames, with sink frames."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from longwave._arguments import require_tensors
from longwave._autocast import autocast
from longwave._autograd import is_differentiated
from longwave._library import declare
from longwave._recomputation import RecomputationCheck
from longwave._snapshot import Snapshot
from longwave._video import attend_to_quantized, causal_video_cache_attention, with_window

_FORMAT_VERSION = 1
_QUANTIZED_FORMAT_VERSION = 2


class FrameCache:
    """One attention layer's keys and values for each request's first and newest frames.

    No method reads the device, so one CUDA graph of `attend` and `append` serves a whole rollout.

    Args:
        batch: B, the requests.
        frame_tokens: S, the tokens in a frame.
        heads, head_dim: NH and D.
        capacity: the most frames that a request holds, sink frames included.
        sink: how many of a request's first frames are never dropped.
        quantized: keep the frames in 8 bits, which halves their memory and speeds `attend` up. It
            is for inference, and its error is several times that of 16 bits.

    Attributes:
        cache_frames: (B,) int32, the frames that each request holds.
        frames_seen: (B,) int64, the frames appended since its reset, dropped ones included.
    """

    _key_centres: Tensor | None = None  # a quantized cache's; older pickles lack it

    def __init__(
        self,
        batch: int,
        frame_tokens: int,
        heads: int,
        head_dim: int,
        *,
        capacity: int,
        sink: int = 0,
        dtype: torch.dtype,
        device: torch.device | str | int,
        quantized: bool = False,
    ) -> None:
        sizes = {
            "batch": batch,
            "capacity": capacity,
            "frame_tokens": frame_tokens,
            "heads": heads,
            "head_dim": head_dim,
        }
        for name, size in sizes.items():
            if size < (least := 0 if name == "batch" else 1):
                raise ValueError(f"{name}: expected {least} or more, got {size}")
        self.batch, self.frame_tokens = batch, frame_tokens
        self.capacity, self.sink = capacity, sink
        if quantized:
            slots = (batch, capacity, heads)
            self.k_cache, self.v_cache = (
                torch.zeros(*slots, size, dtype=torch.uint8, device=device)
                for size in torch.ops.longwave.quantized_frame_bytes(frame_tokens, head_dim)
            )
            self._key_centres = torch.zeros(*slots, head_dim, dtype=dtype, device=device)
        else:
            self.k_cache = torch.zeros(*sizes.values(), dtype=dtype, device=device)
            self.v_cache = torch.zeros_like(self.k_cache)
        self.frame_table = torch.empty(batch, capacity, dtype=torch.int32, device=device)
        self.cache_frames = torch.empty(batch, dtype=torch.int32, device=device)
        self.frames_seen = torch.zeros(batch, dtype=torch.int64, device=device)
        self._stamps = torch.zeros(batch, capacity, dtype=torch.int64, device=device)
        self._recomputation = RecomputationCheck(self._stamps)
        self._derive_tables()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self.__dict__.pop("_changes", None) is not None:  # pickled by 0.1.0
            self._recomputation = RecomputationCheck(self._stamps)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, *, window: int | None = None, **options: Any
    ) -> Any:
        """Attention of a chunk (B, CQ * S, NH, D) to the cache and to itself. Changes nothing.

        With `window`, it sees only the sink frames and the latest `window - sink`, and costs only
        those. The other options and the result are those of `causal_video_cache_attention`.

        The backward pass is right while the frames that the call read stay in their slots. Once one
        is overwritten, its request's gradients are NaN on a GPU; on the CPU or with
        LONGWAVE_CHECK=1 it raises. For activation checkpointing, see `snapshot`.
        """
        if torch.compiler.is_compiling():
            # A checkpoint may recompute even a call whose inputs require no gradient.
            training = torch.is_grad_enabled()
        else:
            self._recomputation.before_read(self._stamps)
            training = is_differentiated((q, k, v, self.k_cache, self.v_cache))
        if training:
            return self.snapshot().attend(q, k, v, window=window, **options)
        tables = self.frame_table, self.cache_frames
        if window is not None:
            options = with_window(options, *tables, window, self.sink)
        try:
            if self._key_centres is not None:
                frames = (self._pools(), tables, self.frame_tokens)
                return attend_to_quantized((q, k, v), *frames, (None, None), **options)
            history = self.k_cache, self.v_cache, *tables
            return causal_video_cache_attention(q, k, v, *history, self.frame_tokens, **options)
        except TypeError:
            require_tensors(k=k, v=v)
            raise

    def snapshot(self) -> Snapshot:
        """The frames held now, as an object with the same `attend`. Copies no keys or values.

        Take it outside a checkpointed function and attend to it inside: the recomputation then
        reads the same frames, whatever has been appended. A recomputation of the cache's own
        `attend` raises unless the cache is known to be unchanged.
        """
        tables = self.frame_table, self.cache_frames, self._stamps
        return Snapshot(self._pools(), *tables, self.sink, self.frame_tokens)

    def append(self, k: Tensor, v: Tensor) -> None:
        """Commits a chunk (B, CQ * S, NH, D) of at most `capacity - sink` frames, as constants.

        Past the capacity, the oldest frames after the sink are dropped.
        """
        self._write(k, v, None)

    def rewrite(self, k: Tensor, v: Tensor, *, start: int, request: int | None = None) -> None:
        """Replaces cached frames by a chunk (B, CQ * S, NH, D), as after a change of prompt.

        Args:
            start: the position of the first frame to replace. 0 is the oldest that a request
                holds, and -1 the newest.
            request: the one request to rewrite. The chunk then has a batch of 1.
        """
        if request is not None:
            self._check_request("request", request)
        self._write(k, v, start, request)

    def reset(self, requests: Iterable[int] | Tensor | None = None) -> None:
        """Empties all requests, or those given as indices or as a (B,) mask of bool."""
        chosen = self._mask(requests)
        self._recomputation.before_change(self._stamps)
        self.frames_seen.masked_fill_(chosen, 0)
        self.cache_frames.masked_fill_(chosen, 0)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the contents, which later calls leave alone."""
        tensors = {name: x.clone() for name, x in self._saved_tensors().items()}
        return self._header() | tensors

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copies a state of the same geometry, from any device, into the cache's own tensors.

        A quantized cache also takes the state of a 16-bit one, and quantizes it.
        """
        if self._key_centres is not None and state.get("version") == _FORMAT_VERSION:
            state = self._quantized(state, self._key_centres)
        _check_state(state, self._header() | self._saved_tensors())
        self._check_counts(state["frames_seen"])
        self._recomputation.before_change(self._stamps)
        self._stamps.add_(1)
        for name, x in self._saved_tensors().items():
            x.copy_(state[name].detach())
        self._derive_tables()

    def _check_counts(self, frames_seen: Tensor) -> None:
        """Raises where the core would, but before anything is overwritten."""
        scratch = FrameCache(
            self.batch, 1, 1, 8, capacity=1, dtype=torch.float16, device=self.frames_seen.device
        )
        scratch.frames_seen.copy_(frames_seen)
        scratch._derive_tables()

    def _quantized(self, state: Mapping[str, Any], centres: Tensor) -> dict[str, Any]:
        batch, capacity, *heads = centres.shape
        pool = centres.new_empty(batch, capacity, self.frame_tokens, *heads, device="meta")
        tensors = {"k_cache": pool, "v_cache": pool, "frames_seen": self.frames_seen}
        _check_state(state, {"sink": self.sink, **tensors})
        # Without a sink, an empty cache takes all frames at once, and each in the slot that it had.
        place: dict[str, Any] = {"dtype": centres.dtype, "device": centres.device}
        cache = FrameCache(
            batch, self.frame_tokens, *heads, capacity=capacity, **place, quantized=True
        )
        with torch.autocast(centres.device.type, enabled=False):
            cache.append(
                *(state[x].to(centres.device).flatten(1, 2) for x in ("k_cache", "v_cache"))
            )
        return self._header() | cache._saved_tensors() | {"frames_seen": state["frames_seen"]}

    def _pools(self) -> tuple[Tensor, ...]:
        centres = () if self._key_centres is None else (self._key_centres,)
        return self.k_cache, self.v_cache, *centres

    def _header(self) -> dict[str, Any]:
        if self._key_centres is None:
            return {"version": _FORMAT_VERSION, "sink": self.sink}
        return {
            "version": _QUANTIZED_FORMAT_VERSION,
            "sink": self.sink,
            "frame_tokens": self.frame_tokens,
        }

    def _saved_tensors(self) -> dict[str, Tensor]:
        pools = zip(("k_cache", "v_cache", "key_centres"), self._pools(), strict=False)
        return {**dict(pools), "frames_seen": self.frames_seen}

    def _write(self, k: Tensor, v: Tensor, start: int | None, request: int | None = None) -> None:
        self._recomputation.before_change(self._stamps)
        try:
            chunk = autocast(k.detach(), v.detach())
        except AttributeError:
            require_tensors(k=k, v=v)
            raise
        if self.k_cache.requires_grad or self.v_cache.requires_grad:
            # Pools that are leaves keep the gradients of the frames that stay.
            with torch.no_grad():
                self._write_frames(chunk, start, request)
        else:
            self._write_frames(chunk, start, request)

    def _write_frames(
        self, chunk: Iterable[Tensor], start: int | None, request: int | None
    ) -> None:
        tables = (self.frame_table, self.cache_frames, self.frames_seen)
        tensors = [self.k_cache, self.v_cache, *tables, self._stamps, self._key_centres]
        if request is not None:
            tensors = [None if x is None else x[request : request + 1] for x in tensors]
        _write_frames(*tensors[:5], self.sink, *chunk, start, *tensors[5:], self.frame_tokens)

    def _derive_tables(self) -> None:
        """Appends no frames, which checks the geometry and sets the tables from `frames_seen`."""
        model = self._pools()[-1]
        nothing = model.new_empty(self.batch, 0, *model.shape[-2:])
        with torch.no_grad():
            self._write_frames((nothing, nothing), None, None)

    def _check_request(self, name: str, request: int) -> None:
        if not 0 <= request < self.batch:
            raise ValueError(f"{name}: expected an index in [0, {self.batch}), got {request}")

    def _mask(self, requests: Iterable[int] | Tensor | None) -> Tensor:
        """A (B,) mask. It compares indices: indexing by a bad one would assert on a GPU."""
        device = self.frames_seen.device
        if isinstance(requests, Tensor) and requests.dtype == torch.bool:
            if requests.shape != (self.batch,):
                shape = tuple(requests.shape)
                raise ValueError(f"requests: expected a mask of shape ({self.batch},), got {shape}")
            return requests.to(device)
        if isinstance(requests, Tensor):
            if requests.is_cpu and not torch.compiler.is_compiling():
                return self._mask(requests.flatten().tolist())
            indices = torch.arange(self.batch, device=device)
            return (indices == requests.to(device).reshape(-1, 1)).any(0)
        mask = torch.full((self.batch,), requests is None, device=device)
        for request in () if requests is None else requests:
            self._check_request("requests", request)
            mask[request : request + 1].fill_(True)
        return mask


def _check_state(state: Mapping[str, Any], model: Mapping[str, Any]) -> None:
    for name, value in model.items():
        expected, got = _describe(value), _describe(state.get(name))
        if got != expected:
            raise ValueError(f"state[{name!r}]: expected {expected}, got {got}")


def _describe(value: Any) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)


@declare("write_frames")
def _write_frames(*args: Any) -> None:
    return None
