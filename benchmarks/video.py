"""Contenders for video attention: its forward pass and training steps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import reference
import torch
from reference.accuracy import QUANTIZED_LIMIT, VIDEO_LIMITS
from reference.inputs import VideoInputs
from reference.video import gather
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import longwave
from benchmarks.contenders import Contender, checked_part, gradients, random_like, training_step
from longwave.compat import flat_cache_attention

PEERS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def forward(args: VideoInputs, peers: bool) -> list[Contender]:
    ours = Contender(
        "longwave",
        partial(longwave.causal_video_cache_attention, *args),
        reference.causal_video_cache_attention(*checked_inputs(args)),
        VIDEO_LIMITS[args.q.dtype],
        flops=forward_flops(args),
    )
    if not peers:
        return [ours]
    requests = list(dense_requests(args))

    def attend(backend: SDPBackend) -> list[Tensor]:
        return [dense_attention(backend, *request)[0] for request in requests]

    return [ours, *(ours.peer(name, partial(attend, backend)) for name, backend in PEERS.items())]


def even_batch(args: VideoInputs, peers: bool) -> list[Contender]:
    """The requests have equal counts, so a peer takes them all in one launch."""
    (ours,) = forward(args, peers=False)
    if not peers:
        return [ours]
    batch = [torch.cat(rows) for rows in zip(*dense_requests(args), strict=True)]
    calls = {name: partial(dense_attention, backend, *batch) for name, backend in PEERS.items()}
    return [ours, *(ours.peer(name, call) for name, call in calls.items())]


def quantized(args: VideoInputs) -> list[Contender]:
    """An 8-bit FrameCache and a 16-bit one, of one request's frames."""
    (exact,) = forward(args, peers=False)
    slots = args.frame_table[0, : int(args.cache_frames[0])]

    def attend(is_quantized: bool) -> Callable[[], Any]:
        place: dict[str, Any] = {"dtype": args.q.dtype, "device": args.q.device}
        cache = longwave.FrameCache(
            1, *args.k_cache.shape[2:], capacity=len(slots), **place, quantized=is_quantized
        )
        cache.append(*(pool[:, slots].flatten(1, 2) for pool in (args.k_cache, args.v_cache)))
        return partial(cache.attend, *args[:3])

    return [
        replace(exact, name="8-bit", call=attend(True), limit=QUANTIZED_LIMIT),
        replace(exact, name="16-bit", call=attend(False)),
    ]


def half_hidden(args: VideoInputs) -> list[Contender]:
    """A full table whose older half is hidden, and a table of the newer half alone."""
    half = args.frame_table.shape[1] // 2
    bias = torch.zeros_like(args.frame_table, dtype=torch.float32)
    bias[:, :half] = -torch.inf
    newer = args._replace(
        frame_table=args.frame_table[:, half:], cache_frames=args.cache_frames - half
    )
    (absent,) = forward(newer, peers=False)
    call = partial(longwave.causal_video_cache_attention, *args, frame_bias=bias)
    return [replace(absent, name="hidden", call=call), replace(absent, name="absent")]


def alone_and_beside(contender: Contender, cycles: int) -> list[Contender]:
    """Beside a kernel of one thread, which keeps a large block off its multiprocessor."""
    other = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def call() -> object:
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            torch.cuda._sleep(cycles)  # type: ignore[no-untyped-call]
        result = contender.call()
        torch.cuda.current_stream().wait_stream(other)
        return result

    return [replace(contender, name="alone"), replace(contender, name="beside", call=call)]


def training(args: VideoInputs, peers: bool) -> list[Contender]:
    """For one request. The peers also find the gradients of the cached frames."""
    d_o, history = random_like(args.q), checked_inputs(args)[3:]
    ours = training_step(
        lambda *chunk: longwave.causal_video_cache_attention(*chunk, *args[3:]),
        lambda *chunk: reference.causal_video_cache_attention(*chunk, *history),
        args[:3],
        d_o,
        VIDEO_LIMITS[args.q.dtype],
    )
    if not peers:
        return [ours]
    (request,) = dense_requests(args)

    def step(backend: SDPBackend) -> list[Tensor]:
        found = gradients(partial(dense_attention, backend), request, d_o)
        return [x[:, -args.q.shape[1] :] for x in found]

    return [ours, *(ours.peer(name, partial(step, backend)) for name, backend in PEERS.items())]


def full_training(args: VideoInputs, peers: bool) -> list[Contender]:
    """With the gradients of the caches, which are checked too. cuDNN takes only one request."""
    d_o, part = random_like(args.q), checked_inputs(args)

    def as_dense(found: Sequence[Tensor]) -> Tensor:
        (request,) = dense_requests(VideoInputs._make([*found, *part[5:]]))
        return torch.cat(request, dim=1)

    doubles = VideoInputs._make([*(x.double() for x in part[:5]), *part[5:]])
    ours = Contender(
        "longwave",
        partial(all_gradients, longwave.causal_video_cache_attention, args, d_o),
        as_dense(all_gradients(reference.causal_video_cache_attention, doubles, checked_part(d_o))),
        2 * VIDEO_LIMITS[args.q.dtype],
        flops=training_flops(forward_flops(args)),
        checked=lambda found: as_dense([checked_part(x, head_axis=-2) for x in found]),
    )
    if not peers:
        return [ours]
    (request,) = dense_requests(args)
    step = partial(gradients, partial(dense_attention, PEERS["cudnn"]), request, d_o)
    cudnn = ours.peer("cudnn", step)
    return [ours, replace(cudnn, checked=lambda found: checked_part(torch.cat(found, dim=1)))]


def flat_training(args: VideoInputs, cached: int, peers: bool) -> list[Contender]:
    """One request, whose first `cached` slots are its frames.

    "longwave" has a pool of only those. "flat" takes the whole pool as a flat cache, and so writes
    zeros to the rest of its gradient. "direct" does that without the adapter.
    """
    table = torch.arange(cached, dtype=torch.int32, device=args.q.device)[None]
    whole = args._replace(frame_table=table, cache_frames=table.new_tensor([cached]))
    used = whole._replace(k_cache=args.k_cache[:, :cached], v_cache=args.v_cache[:, :cached])
    ours, *others = full_training(used, peers)
    end = cached * args.frame_tokens + args.q.shape[1]

    def flat(q: Tensor, k: Tensor, v: Tensor, k_pool: Tensor, v_pool: Tensor, *_: Any) -> Tensor:
        caches = k_pool.flatten(1, 2), v_pool.flatten(1, 2)
        return flat_cache_attention(q, k, v, *caches, end, args.frame_tokens)

    direct = through(longwave.causal_video_cache_attention, "direct", ours, whole)
    return [ours, *others, direct, through(flat, "flat", ours, whole)]


def one_pool_or_many(args: VideoInputs) -> list[Contender]:
    batch, slots = args.k_cache.shape[:2]
    first_slots = slots * torch.arange(batch, dtype=torch.int32, device=args.q.device)
    tables = args.frame_table + first_slots[:, None], args.cache_frames

    def shared(q: Tensor, k: Tensor, v: Tensor, k_pool: Tensor, v_pool: Tensor, *_: Any) -> Tensor:
        pools = k_pool.flatten(0, 1), v_pool.flatten(0, 1)
        return longwave.causal_video_cache_attention(q, k, v, *pools, *tables, args.frame_tokens)

    (each,) = full_training(args, peers=False)
    return [through(shared, "one pool", each, args), replace(each, name="one each")]


def through(attend: Callable[..., Any], name: str, step: Contender, args: VideoInputs) -> Contender:
    """A step of `full_training`, with another function or other pools that give the same result."""
    return replace(step, name=name, call=partial(all_gradients, attend, args, random_like(args.q)))


def all_gradients(attend: Callable[..., Any], args: VideoInputs, d_o: Tensor) -> Sequence[Tensor]:
    return gradients(lambda *frames: attend(*frames, *args[5:]), args[:5], d_o)


def forward_flops(args: VideoInputs) -> int:
    keys_seen = int(args.cache_frames.sum()) * args.frame_tokens + args.q.shape[:2].numel()
    return 4 * args.q[0].numel() * keys_seen


def training_flops(forward_flops: int) -> int:
    """The forward pass has two matrix products, and the backward pass five."""
    return forward_flops * 7 // 2


def checked_inputs(args: VideoInputs) -> VideoInputs:
    frames = (checked_part(x, head_axis=-2) for x in args[:5])
    return VideoInputs(*frames, args.frame_table[-1:], args.cache_frames[-1:], args.frame_tokens)


def dense_requests(args: VideoInputs) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The gather that the peers need, outside their time. Each request is a batch of one."""
    keys = gather(args.k_cache, args.k_new, args.frame_table, args.cache_frames)
    values = gather(args.v_cache, args.v_new, args.frame_table, args.cache_frames)
    return ((q[None], k[None], v[None]) for q, k, v in zip(args.q, keys, values, strict=True))


def dense_attention(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
