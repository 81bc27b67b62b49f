"""Contenders for video attention: its forward pass and a training step."""

from collections.abc import Iterator
from functools import partial

import reference
from reference.accuracy import VIDEO_LIMITS
from reference.inputs import VideoInputs
from reference.video import gather
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import longwave
from benchmarks.contenders import Contender, checked_part, gradients, random_like, training_step

PEERS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def forward(args: VideoInputs, peers: bool) -> list[Contender]:
    keys_seen = int(args.cache_frames.sum()) * args.frame_tokens + args.q.shape[:2].numel()
    ours = Contender(
        "longwave",
        partial(longwave.causal_video_cache_attention, *args),
        reference.causal_video_cache_attention(*checked_inputs(args)),
        VIDEO_LIMITS[args.q.dtype],
        flops=4 * args.q[0].numel() * keys_seen,
    )
    if not peers:
        return [ours]
    requests = list(dense_requests(args))

    def attend(backend: SDPBackend) -> list[Tensor]:
        return [dense_attention(backend, *request)[0] for request in requests]

    return [ours, *(ours.peer(name, partial(attend, backend)) for name, backend in PEERS.items())]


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
