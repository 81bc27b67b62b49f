"""The shapes that are timed. A suite makes its cases one at a time, to spare memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from reference import inputs

from benchmarks import contenders
from benchmarks.contenders import Contender

Cases = Iterator[tuple[str, list[Contender]]]  # the first contender is the one compared
LinearShape = tuple[int, int, int, int, int]  # B, T, H, K, V
VideoShape = tuple[list[int], int, int, int, int]  # cached frames of each request, CQ, S, NH, D

COMBA = [
    (3, 6144, 32, 128, 128),
    (2, 12288, 24, 128, 128),
    (4, 8192, 32, 128, 128),
    (2, 8192, 16, 128, 128),
    (4, 4096, 16, 64, 128),
]
BASED = [
    *((1, length, 12, 16, 64) for length in (2048, 4096, 8192, 16384)),
    *((1, length, 12, 16, 128) for length in (4096, 8192)),
]
BASED_BATCHES = [(1, 128, 12, 16, 64), (4, 4096, 12, 16, 64), (16, 4096, 16, 16, 64)]
VIDEO = [
    ([17], 3, 1536, 12, 128),
    ([13, 8], 2, 1536, 10, 128),
    ([13], 4, 1536, 12, 128),
    ([17], 3, 1536, 20, 64),
    ([21, 16], 3, 1024, 12, 128),
]
VIDEO_MODELS = [
    ([18], 3, 1560, 12, 128),
    ([18], 1, 1560, 12, 128),
    ([18], 3, 1560, 40, 128),
    ([24], 8, 880, 24, 128),
]
VIDEO_HISTORY = [([21], 3, 1560, 12, 128), ([210], 3, 1560, 12, 128)]


def comba(shapes: list[LinearShape], peers: bool) -> Cases:
    for shape in shapes:
        yield str(shape), contenders.comba(inputs.comba(*shape, device="cuda"), peers)


def based(shapes: list[LinearShape], peers: bool) -> Cases:
    for shape in shapes:
        yield str(shape), contenders.based(inputs.based(*shape, device="cuda"), peers)


def video(shapes: list[VideoShape], peers: bool) -> Cases:
    for shape in shapes:
        yield str(shape), contenders.video(inputs.video(*shape, device="cuda"), peers)


def video_balance(_peers: bool) -> Cases:
    """The same work twice: all the history in one request, and half of it in each."""
    chunk = (3, 1560, 12, 128)

    def batch(name: str, counts: list[int]) -> Contender:
        args = inputs.video(counts, *chunk, table_width=28, device="cuda")
        return replace(contenders.video(args, peers=False)[0], name=name)

    yield f"[0, 28] or [14, 14], {chunk}", [batch("uneven", [0, 28]), batch("even", [14, 14])]


SUITES: dict[str, Callable[[bool], Cases]] = {
    "comba": partial(comba, COMBA),
    "based": partial(based, BASED),
    "based-batches": partial(based, BASED_BATCHES),
    "video": partial(video, VIDEO),
    "video-models": partial(video, VIDEO_MODELS),
    "video-balance": video_balance,
    "video-history": partial(video, VIDEO_HISTORY),
}
