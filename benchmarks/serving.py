"""Contenders for serving a Gated DeltaNet layer of Qwen3-Next's sizes, from a pool of states.

A call moves its pool on. So each contender has its own, and only its first call can be checked.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate, pairwise
from typing import Any

import reference
import torch
from reference.accuracy import COMBA_LIMITS
from reference.inputs import Random
from torch import Tensor
from torch.nn.functional import softplus

import longwave
from benchmarks.contenders import Contender, checked_part

KEY_HEADS, VALUE_HEADS, HEAD_DIM = 16, 32, 128
DTYPE = torch.bfloat16
DEVICE = "cuda"

Prompts = Sequence[tuple[int, int]]  # how many sequences of which length


class Batch:
    """Tokens with raw gates: `rows` requests of one length, or several lengths packed in a row."""

    def __init__(self, rows: int, lengths: Sequence[int]) -> None:
        self.random, shape = Random(DEVICE, seed=0), (rows, sum(lengths))
        self.q, self.k, self.v = (
            self.random.normal(*shape, heads, HEAD_DIM, dtype=DTYPE)
            for heads in (KEY_HEADS, KEY_HEADS, VALUE_HEADS)
        )
        self.beta, self.g = self.random.normal(2, *shape, VALUE_HEADS, dtype=DTYPE)
        self.A_log = torch.linspace(-7, 0, VALUE_HEADS, device=DEVICE)
        self.dt_bias = self.random.normal(VALUE_HEADS)

        bounds = [0, *accumulate(lengths)]
        self.requests = rows * len(lengths)
        self.cu_seqlens = torch.tensor(bounds, dtype=torch.int32, device=DEVICE)
        # The last of the longest requests is the one checked.
        longest = max(reversed(range(len(lengths))), key=lengths.__getitem__)
        self.checked_request = self.requests - len(lengths) + longest
        self.checked_tokens = slice(*list(pairwise(bounds))[longest])

    @classmethod
    def packed(cls, prompts: Prompts) -> "Batch":
        return cls(1, [length for count, length in prompts for _ in range(count)])

    def activated_gates(self) -> dict[str, Tensor]:
        g = -self.A_log.exp() * softplus(self.g.float() + self.dt_bias)
        return {"beta": self.beta.float().sigmoid(), "g": g}

    def raw_gates(self) -> dict[str, Tensor]:
        return {"beta": self.beta, "g": self.g, "A_log": self.A_log, "dt_bias": self.dt_bias}

    def states(self, count: int) -> Tensor:
        return self.random.normal(count, VALUE_HEADS, HEAD_DIM, HEAD_DIM)

    def slots(self, each: int) -> Tensor:
        """(requests, each), in random order."""
        return self.random.uniform(self.requests * each).argsort().int().view(-1, each)

    def checked(self, x: Tensor) -> Tensor:
        return checked_part(x[:, self.checked_tokens])

    def contender(self, call: Callable[[], Any], state: Tensor, states_moved: int) -> Contender:
        """`state` is the checked request's, (HV, K, V). `states_moved` counts for each request."""
        want, _ = reference.comba(
            *map(self.checked, (self.q, self.k, self.v)),
            None,
            **{name: self.checked(x) for name, x in self.activated_gates().items()},
            initial_state=checked_part(state[None], head_axis=1),
            l2norm=True,
        )
        token_bytes = self.q.nbytes + self.k.nbytes + 2 * self.v.nbytes
        least_bytes = token_bytes + self.requests * states_moved * state.nbytes
        limit = COMBA_LIMITS[DTYPE]
        return Contender("longwave", call, want, limit, 0, least_bytes, self.checked)

    def on_pool(
        self,
        function: Callable[..., Tensor],
        slots: Tensor,
        pool_dtype: torch.dtype = torch.float32,
        **options: Any,
    ) -> Contender:
        """Each request reads the first slot of its row of `slots`, and writes them all."""
        pool = self.states(slots.numel()).to(pool_dtype).mT
        options |= {"state": pool, "state_indices": slots[:, 0].contiguous(), **self.raw_gates()}
        call = partial(function, self.q, self.k, self.v, None, l2norm=True, beta_max=1.0, **options)
        return self.contender(call, pool[int(slots[self.checked_request, 0])], 1 + slots.shape[1])


def decode(requests: int, tokens: int, pool_dtype: torch.dtype = torch.float32) -> Contender:
    """Stores the state after each token."""
    batch = Batch(requests, [tokens])
    slots = batch.slots(tokens)
    write_indices = slots if tokens > 1 else None
    return batch.on_pool(longwave.comba_step, slots, pool_dtype, write_indices=write_indices)


def replay(requests: int, accepted: int, tokens: int) -> Contender:
    """Verifies `tokens` behind the accepted ones of the last draft, and stores only their state."""
    batch = Batch(requests, [accepted + tokens])
    slots = batch.slots(1)
    write_indices = slots.new_full((requests, accepted + tokens), -1)
    write_indices[:, accepted - 1] = slots[:, 0]
    return batch.on_pool(longwave.comba_step, slots, write_indices=write_indices)


def prefill(prompts: Prompts, invariant: bool = False) -> Contender:
    batch = Batch.packed(prompts)
    options = {"cu_seqlens": batch.cu_seqlens, "invariant": invariant}
    return batch.on_pool(longwave.comba_prefill, batch.slots(1), **options)


def compat_decode(requests: int, v_first: bool, peers: bool) -> list[Contender]:
    batch = Batch(requests, [1])
    options = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, **batch.raw_gates()}
    return compat("fused_recurrent_gated_delta_rule", batch, v_first, peers, **options)


def compat_prefill(prompts: Prompts, v_first: bool, peers: bool) -> list[Contender]:
    batch = Batch.packed(prompts)
    options = {"cu_seqlens": batch.cu_seqlens, **batch.activated_gates()}
    return compat("chunk_gated_delta_rule", batch, v_first, peers, **options)


def compat(name: str, batch: Batch, v_first: bool, peers: bool, **options: Any) -> list[Contender]:
    """FLA's function of that name, from initial states to new final ones."""
    states = batch.states(batch.requests)
    options |= {"initial_state": states, "output_final_state": True, "state_v_first": v_first}

    def bound(module: str) -> Callable[[], Any]:
        function = getattr(import_module(module), name)
        return partial(function, batch.q, batch.k, batch.v, use_qk_l2norm_in_kernel=True, **options)

    state = states[batch.checked_request]
    ours = batch.contender(bound("longwave.compat"), state.mT if v_first else state, 2)
    ours = replace(ours, checked=lambda result: batch.checked(result[0]))
    if not (peers and find_spec("fla")):
        return [ours]
    return [ours, ours.peer("fla", bound("fla.ops.gated_delta_rule"))]
