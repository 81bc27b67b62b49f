"""Continuous batching of one Gated DeltaNet layer, checked against one plain call a request.

From the root of the repository: python -m examples.serve
"""

import random
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from reference.accuracy import COMBA_LIMITS, relative_error
from torch import Tensor

import longwave

DTYPE = torch.bfloat16
VOCABULARY = 4096
PIECE = 128  # the most tokens of a prompt in one step; a multiple of 64, for the checkpoints
PREFIX = 192  # tokens of a system prompt, likewise
SYSTEM_PROMPTS = 2
DRAFT = 4  # tokens verified together: the last one sampled, and three guesses
GOOD_GUESSES = 0.7
PADDING = -1


class Sizes(NamedTuple):
    requests: int
    batch: int
    key_heads: int
    value_heads: int
    head_dim: int


QWEN3_NEXT = Sizes(requests=48, batch=16, key_heads=16, value_heads=32, head_dim=128)
SMALL = Sizes(requests=8, batch=3, key_heads=1, value_heads=2, head_dim=64)


class Layer:
    """A random table stands in for the projections: each token has a row of q, k, v and gates."""

    def __init__(self, sizes: Sizes, device: str) -> None:
        self.head_dim, heads = sizes.head_dim, sizes.value_heads
        keys, values = sizes.key_heads * sizes.head_dim, heads * sizes.head_dim
        self.widths = [keys, keys, values, heads, heads]
        padded = -(-sum(self.widths) // 8) * 8  # rows of whole 16-byte vectors are read in place
        self.table = torch.randn(VOCABULARY, padded, dtype=DTYPE, device=device)
        self.gates = {
            "A_log": torch.linspace(-7, -3, heads, device=device),
            "dt_bias": torch.randn(heads, device=device),
            "beta_max": 1.0,
        }

    def arguments(self, tokens: Tensor) -> dict[str, Any]:
        """What every call takes for (B, T) tokens."""
        rows = self.table[tokens][..., : sum(self.widths)]
        *vectors, beta, g = torch.split(rows, self.widths, dim=-1)
        q, k, v = (x.unflatten(-1, (-1, self.head_dim)) for x in vectors)
        return dict(q=q, k=k, v=v, p=None, beta=beta, g=g, l2norm=True, **self.gates)


@dataclass
class Request:
    text: list[int]  # the prompt, then the reply: a script stands in for sampling
    prompt: int  # its length
    done: int = 0  # tokens that the state has seen
    slots: list[int] = field(default_factory=list)  # the state is in the first; drafts use all
    outputs: list[Tensor] = field(default_factory=list)  # none for a cached prefix
    final_state: Tensor | None = None

    @property
    def prefix(self) -> tuple[int, ...]:
        return tuple(self.text[:PREFIX])

    def upcoming(self, count: int) -> list[int]:
        return self.text[self.done : self.done + count]

    def advance(self, output: Tensor) -> None:
        self.outputs.append(output)
        self.done += len(output)


class Engine:
    def __init__(self, layer: Layer, sizes: Sizes, device: str) -> None:
        self.layer, self.batch, self.device = layer, sizes.batch, device
        self.running: list[Request] = []
        self.prefixes: dict[tuple[int, ...], int] = {}  # the slot of each cached one
        self.counts: Counter[str] = Counter()
        self.random = random.Random(0)

        # Stored V first, as in vLLM and SGLang. No slot is ever cleared, so NaN does no harm.
        self.free = list(range(sizes.batch * DRAFT + SYSTEM_PROMPTS))
        shape = (len(self.free), sizes.value_heads, sizes.head_dim, sizes.head_dim)
        self.pool = torch.full(shape, torch.nan, device=device).mT

        # Decoding has one batch size and fixed buffers, so that one graph serves every step.
        self.decode_tokens = self.ints([[0]] * sizes.batch)
        self.decode_slots = self.ints([PADDING] * sizes.batch)
        self.decode_output = layer.table.new_empty(sizes.batch, 1, *shape[1:3])
        self.launch_decode = self.decode_buffers
        if device == "cuda":
            self.decode_buffers()  # loads the kernels; all rows are padding, so no slot changes
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.decode_buffers()
            self.launch_decode = graph.replay

    def ints(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def serve(self, requests: list[Request]) -> None:
        waiting = deque(requests)
        while waiting or self.running:
            if waiting and len(self.running) < self.batch:
                self.admit(waiting.popleft())
            if any(request.done < request.prompt for request in self.running):
                self.prefill()
            elif self.counts["decode steps"] <= self.counts["verify steps"]:
                self.decode()
            else:
                self.verify()
            self.retire()

    def admit(self, request: Request) -> None:
        request.slots = [self.free.pop() for _ in range(DRAFT)]
        if request.prefix in self.prefixes:
            self.pool[request.slots[0]] = self.pool[self.prefixes[request.prefix]]
            request.done = PREFIX
            self.counts["prefixes reused"] += 1
        self.running.append(request)

    def prefill(self) -> None:
        """One packed call: a piece of each prompt, and a token of each request that is decoding."""
        pieces = [r.upcoming(max(1, min(PIECE, r.prompt - r.done))) for r in self.running]
        bounds = [0, *accumulate(map(len, pieces))]
        checkpoints = []
        for request, piece, start in zip(self.running, pieces, bounds, strict=False):
            if 0 < PREFIX - request.done <= len(piece) and request.prefix not in self.prefixes:
                self.prefixes[request.prefix] = slot = self.free.pop()
                checkpoints.append([start + PREFIX - request.done, slot])

        o = longwave.comba_prefill(
            **self.layer.arguments(self.ints([[token for piece in pieces for token in piece]])),
            state=self.pool,
            state_indices=self.ints([request.slots[0] for request in self.running]),
            cu_seqlens=self.ints(bounds),
            has_state=self.ints([request.done for request in self.running]) > 0,
            checkpoints=self.ints(checkpoints) if checkpoints else None,
        )
        self.counts["prefill steps"] += 1
        self.counts["tokens decoded beside prompts"] += sum(
            r.done >= r.prompt for r in self.running
        )
        for request, output in zip(self.running, o[0].tensor_split(bounds[1:-1]), strict=True):
            request.advance(output)

    def decode(self) -> None:
        """One token of each request. The rest of the batch is padding."""
        spare = self.batch - len(self.running)
        self.decode_tokens.copy_(self.ints([r.upcoming(1) for r in self.running] + [[0]] * spare))
        self.decode_slots.copy_(self.ints([r.slots[0] for r in self.running] + [PADDING] * spare))
        self.launch_decode()
        self.counts["decode steps"] += 1
        self.counts["rows of padding"] += spare
        for request, output in zip(self.running, self.decode_output.clone(), strict=False):
            request.advance(output)

    def decode_buffers(self) -> None:
        longwave.comba_step(
            **self.layer.arguments(self.decode_tokens),
            state=self.pool,
            state_indices=self.decode_slots,
            out=self.decode_output,
        )

    def verify(self) -> None:
        """Stores the state after each token of a draft, and goes on from the last accepted one."""
        drafts = [self.draft(request) for request in self.running]
        slots = self.ints([request.slots for request in self.running])
        o = longwave.comba_step(
            **self.layer.arguments(self.ints(drafts)),
            state=self.pool,
            state_indices=slots[:, 0],
            write_indices=slots,
        )
        self.counts["verify steps"] += 1
        for request, draft, output in zip(self.running, drafts, o, strict=True):
            accepted = max(n for n in range(1, DRAFT + 1) if draft[:n] == request.upcoming(n))
            request.slots.insert(0, request.slots.pop(accepted - 1))
            request.advance(output[:accepted])
            self.counts["guesses accepted"] += accepted - 1
            self.counts["guesses rejected"] += DRAFT - accepted

    def draft(self, request: Request) -> list[int]:
        tokens = request.upcoming(1)
        while len(tokens) < DRAFT and self.random.random() < GOOD_GUESSES:
            tokens.append(request.upcoming(len(tokens) + 1)[-1])
        return tokens + self.random.choices(range(VOCABULARY), k=DRAFT - len(tokens))

    def retire(self) -> None:
        for request in self.running:
            if request.done == len(request.text):
                request.final_state = self.pool[request.slots[0]].clone()
                self.free += request.slots
        self.running = [request for request in self.running if request.final_state is None]


def make_requests(count: int) -> list[Request]:
    """Each is one of a few system prompts, a question and a reply."""
    source = random.Random(1)

    def words(fewest: int, most: int) -> list[int]:
        return source.choices(range(VOCABULARY), k=source.randint(fewest, most))

    systems = [words(PREFIX, PREFIX) for _ in range(SYSTEM_PROMPTS)]
    prompts = [source.choice(systems) + words(1, 300) for _ in range(count)]
    return [Request(prompt + words(20, 60), len(prompt)) for prompt in prompts]


def errors_of(request: Request, layer: Layer) -> tuple[float, float]:
    """Of the outputs and of the final state, against one call on the whole text."""
    tokens = torch.tensor([request.text], device=layer.table.device)
    o, state = longwave.comba(**layer.arguments(tokens), output_final_state=True)
    assert state is not None
    assert request.final_state is not None
    served = torch.cat(request.outputs)
    return relative_error(served, o[0, -len(served) :]), relative_error(request.final_state, state)


@torch.no_grad()
def main(device: str, sizes: Sizes) -> Counter[str]:
    print(f"On {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}: {sizes}")
    torch.manual_seed(0)
    layer, requests = Layer(sizes, device), make_requests(sizes.requests)
    engine = Engine(layer, sizes, device)
    engine.serve(requests)
    for name, count in engine.counts.items():
        print(f"{count:7} {name}")

    outputs, states = torch.tensor([errors_of(request, layer) for request in requests]).amax(0)
    errors = f"worst relative error {outputs:.1e} in outputs, {states:.1e} in final states"
    if not torch.maximum(outputs, states) < 2 * COMBA_LIMITS[DTYPE]:
        raise SystemExit(f"The engine and the plain calls disagree: {errors}.")
    print(f"Every request agrees with one plain call: {errors}.")
    return engine.counts


if __name__ == "__main__":
    if torch.cuda.is_available():
        main("cuda", QWEN3_NEXT)
    else:
        main("cpu", SMALL)
