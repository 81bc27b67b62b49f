"""Time and memory of GPU work, and the ceilings of the hardware by the same clock."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

ROUNDS = 15
WARM_UP_ROUNDS = 2
HOST_CALLS = 50  # few enough that the GPU's queue does not fill up and block the host
CACHE_FLUSH_BYTES = 256 * 2**20  # several times any GPU's L2 cache

Call = Callable[[], object]


class Timing(NamedTuple):
    """Microseconds."""

    p20: float
    median: float
    p80: float


class Ceilings(NamedTuple):
    copy_tb_s: float
    matmul_tflops: float


def capture(call: Call) -> torch.cuda.CUDAGraph:
    """Runs the call once first, so that a library can tune and allocate outside the graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph


def time_in_turns(calls: Sequence[Call]) -> list[Timing]:
    """Graph replays leave out the host, and turns share any drift of the clocks evenly."""
    graphs = [capture(call) for call in calls]
    flush = torch.empty(CACHE_FLUSH_BYTES, dtype=torch.uint8, device="cuda")

    def lap(graph: torch.cuda.CUDAGraph) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flush.zero_()
        start.record()
        graph.replay()
        stop.record()
        return start, stop

    rounds = [[lap(graph) for graph in graphs] for _ in range(WARM_UP_ROUNDS + ROUNDS)]
    torch.cuda.synchronize()

    return [
        summarise([1000 * start.elapsed_time(stop) for start, stop in laps])
        for laps in zip(*rounds, strict=True)
    ]


def time_on_host(calls: Sequence[Call]) -> list[Timing]:
    """How long an eager call takes to enqueue its work."""

    def lap(call: Call) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(HOST_CALLS):
            call()
        return 1e6 * (time.perf_counter() - start) / HOST_CALLS

    return [summarise([lap(call) for _ in range(WARM_UP_ROUNDS + ROUNDS)]) for call in calls]


def summarise(laps: list[float]) -> Timing:
    times = laps[WARM_UP_ROUNDS:]
    p20, *_, p80 = statistics.quantiles(times, n=5)
    return Timing(p20, statistics.median(times), p80)


def extra_bytes(call: Call) -> int:
    """The most memory that the call holds beyond its inputs and its result."""
    torch.cuda.reset_peak_memory_stats()
    _result = call()
    stats = torch.cuda.memory_stats()
    return int(stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"])


def measure_ceilings() -> Ceilings:
    """On random data, because zeros draw less power and so run at higher clocks."""
    side = 8192
    a, b = (torch.randn(side, side, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    source = torch.randn(2**29, dtype=torch.bfloat16, device="cuda")
    # Negation moves the same bytes as a copy, and unlike one it always runs as a kernel.
    copy, product = time_in_turns([source.neg, lambda: a @ b])
    return Ceilings(2 * source.nbytes / copy.median / 1e6, 2 * side**3 / product.median / 1e6)
