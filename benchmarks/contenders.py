"""Longwave's calls and their peers, bound to inputs and to the result that they should give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import reference
from reference import accuracy
from reference.inputs import CombaInputs, VideoInputs
from reference.video import gather
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import longwave
from benchmarks import timing

COMBA_CHUNK = 64
CHECKED_HEADS = [0, -1]


def checked_part(x: Tensor, head_axis: int = 2) -> Tensor:
    """The first and last head of the last request: enough to expose a wrong kernel, and cheap."""
    return x[-1:].movedim(head_axis, 0)[CHECKED_HEADS].movedim(0, head_axis)


def checked_output(outputs: Tensor | Sequence[Tensor]) -> Tensor:
    """Of one (T, H, D) output a request."""
    return checked_part(outputs[-1][None])


@dataclass(frozen=True)
class Contender:
    name: str
    call: timing.Call
    want: Tensor  # what `checked` should find in the result
    limit: float | None  # a peer's error is reported and held to no limit
    flops: int = 0
    least_bytes: int = 0  # each input read once and the output written once
    checked: Callable[[Any], Tensor] = checked_output
    clock: Callable[[Sequence[timing.Call]], list[timing.Timing]] = timing.time_in_turns

    def check(self) -> float:
        """Returns the relative error, or raises if it is past the limit."""
        got = self.checked(self.call())
        if self.limit is not None:
            accuracy.assert_accurate(got, self.want, self.limit)
        return accuracy.relative_error(got, self.want)

    def peer(self, name: str, call: timing.Call) -> "Contender":
        return replace(self, name=name, call=call, limit=None)


def comba(args: CombaInputs, peers: bool, **options: Any) -> list[Contender]:
    """Takes the options of `longwave.comba` only without peers."""
    q, k, v, p, beta, g = args
    key_dim, value_dim = k.shape[-1], v.shape[-1]
    # Per token of the chunked form: three products with the state, and P K^T, Q K^T and the
    # local output within the chunk. The triangular solve is not counted.
    flops = 6 * key_dim * value_dim + 2 * COMBA_CHUNK * (2 * key_dim + value_dim)
    ours = Contender(
        "longwave",
        lambda: longwave.comba(q, k, v, p, beta=beta, g=g, **options)[0],
        expected_comba(args, **options),
        accuracy.COMBA_LIMITS[v.dtype],
        flops=g.numel() * flops,
        least_bytes=sum(x.nbytes for x in args) + v.nbytes,
    )
    if not (peers and find_spec("fla")):
        return [ours]
    from fla.ops.comba import chunk_comba

    # FLA reads the state before it decays. Folding the decay into p makes the functions equal.
    decayed_p = (g.exp().unsqueeze(-1) * p).to(p.dtype)
    return [ours, ours.peer("fla", lambda: chunk_comba(q, k, v, decayed_p, g=g, beta=beta)[0])]


def comba_step(args: CombaInputs, state: Tensor) -> list[Contender]:
    """Each call moves the state on, so only the first can be checked."""
    ours = Contender(
        "longwave",
        partial(longwave.comba_step, **args._asdict(), state=state),
        expected_comba(args, initial_state=checked_part(state, head_axis=1)),
        accuracy.COMBA_LIMITS[args.v.dtype],
        least_bytes=2 * state.nbytes,
    )
    return [ours]


def expected_comba(args: CombaInputs, **options: Any) -> Tensor:
    part = CombaInputs(*map(checked_part, args))
    return reference.comba(**part._asdict(), **options)[0]


def video(args: VideoInputs, peers: bool) -> list[Contender]:
    q, k_new, v_new, k_cache, v_cache, table, counts, frame_tokens = args
    part = VideoInputs._make(
        [checked_part(x, head_axis=-2) for x in (q, k_new, v_new, k_cache, v_cache)]
        + [table[-1:], counts[-1:], frame_tokens]
    )
    want, _ = reference.causal_video_cache_attention(*part, return_lse=True)
    keys_seen = int(counts.sum()) * frame_tokens + len(q) * q.shape[1]
    ours = Contender(
        "longwave",
        partial(longwave.causal_video_cache_attention, *args),
        want,
        accuracy.VIDEO_LIMITS[q.dtype],
        flops=4 * q[0].numel() * keys_seen,
    )
    if not peers:
        return [ours]

    # The gather that cuDNN needs is done here, outside its time.
    keys, values = gather(k_cache, k_new, table, counts), gather(v_cache, v_new, table, counts)
    return [ours, ours.peer("cudnn", lambda: list(map(cudnn_attention, q, keys, values)))]


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """For one request, as (tokens, NH, D)."""
    q, k, v = (x.unsqueeze(0).transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v).transpose(1, 2).squeeze(0)
