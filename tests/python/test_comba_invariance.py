"""With `invariant=True`, the bits of a sequence depend on nothing but the sequence."""

from itertools import pairwise

import pytest
import torch
from serving_cases import (
    TOKEN_NAMES,
    assert_same_bits,
    batch,
    check,
    each_tensor,
    every_order,
    with_indices,
)

from longwave import comba, comba_prefill

# Without the flag, a GPU would decode the first one token by token, and split the last one.
SEQUENCES = {
    "few tokens": (3, (2, 128, 128), {"raw": True, "has_p": False}),
    "served": (131, (1, 128, 128), {"raw": True, "has_p": False, "values_per_key": 2}),
    "fp16": (131, (2, 64, 128), {"dtype": torch.float16}),
    "wide keys": (131, (2, 256, 72), {}),
    "odd sizes": (131, (2, 20, 33), {}),
    "fp32": (131, (2, 32, 32), {"dtype": torch.float32}),
    "long": (4163, (2, 64, 128), {"memory": 2000}),
    "long and prepared": (2100, (1, 128, 72), {"raw": True, "values_per_key": 2}),
}


class Sequence:
    def __init__(self, name, device):
        self.length, self.sizes, self.options = SEQUENCES[name]
        self.device = device
        self.own = self.batch([self.length])
        self.initial = self.own["state"][-1:].clone()
        self.alone = self.run(self.own, self.initial)

    def batch(self, lengths, **options):
        arguments = batch(lengths, self.device, self.sizes, **self.options, **options)
        return arguments | {"l2norm": True, "invariant": True}

    def placed(self, arguments, row, first):
        """The arguments with this sequence's tokens written into them."""
        for name in TOKEN_NAMES:
            if arguments[name] is not None:
                arguments[name][row, first : first + self.length] = self.own[name][0]
        return arguments

    def piece(self, first, end):
        return each_tensor(self.own, lambda x: x[:, first:end], TOKEN_NAMES)

    def pieces(self):
        return pairwise([0, *(end for end in (64, 128, 4096) if end < self.length), self.length])

    @staticmethod
    def run(arguments, states, cu_seqlens=None):
        pool = ("state", "state_indices", "cu_seqlens")
        named = {name: x for name, x in arguments.items() if name not in pool}
        return comba(**named, initial_state=states, output_final_state=True, cu_seqlens=cu_seqlens)


@pytest.fixture(scope="module", params=SEQUENCES)
def sequence(request, device):
    return Sequence(request.param, device)


@every_order
def test_a_prefill_is_accurate_and_agrees_with_comba(v_first, sequence):
    arguments = sequence.batch([sequence.length], v_first=v_first)
    o = check(comba_prefill, arguments)
    assert_same_bits((o, arguments["state"][-1:]), sequence.alone)


@pytest.mark.parametrize("others", [1, 140], ids=["few", "enough to fill a GPU"])
def test_in_a_packed_batch(others, sequence):
    lengths = [37, sequence.length, *([70, 1, 0, 9] * others)[:others]]
    arguments = sequence.placed(sequence.batch(lengths, tail=5, v_first=True), 0, 37)
    rows, slots = slice(37, 37 + sequence.length), arguments["state_indices"].long()
    arguments["state"][-2] = sequence.initial[0]

    o, states = sequence.run(arguments, arguments["state"][slots], arguments["cu_seqlens"])
    assert_same_bits((o[:, rows], states[1:2]), sequence.alone)
    assert_same_bits((comba_prefill(**arguments), arguments["state"][slots]), (o, states))


def test_in_an_unpacked_batch(sequence):
    rows = 70 if sequence.length < 200 else 3
    arguments = sequence.placed(sequence.batch([sequence.length] * rows, is_packed=False), 1, 0)
    states = arguments["state"][:rows]
    states[1] = sequence.initial[0]
    assert_same_bits(tuple(x[1:2] for x in sequence.run(arguments, states)), sequence.alone)


def test_in_pieces(sequence):
    outputs, state = [], sequence.initial
    for first, end in sequence.pieces():
        o, state = sequence.run(sequence.piece(first, end), state)
        outputs.append(o)
    assert_same_bits((torch.cat(outputs, dim=1), state), sequence.alone)


@every_order
def test_in_pieces_through_a_pool(v_first, sequence):
    outputs, pool = [], sequence.batch([1], v_first=v_first)["state"]
    for first, end in sequence.pieces():
        arguments = with_indices(sequence.piece(first, end), cu_seqlens=[0, end - first])
        outputs.append(comba_prefill(**arguments | {"state": pool}))
    assert_same_bits((torch.cat(outputs, dim=1), pool[-1:]), sequence.alone)


def test_a_fresh_request_agrees_with_comba_from_no_state(sequence):
    arguments = with_indices(sequence.batch([sequence.length]), has_state=[False])
    o = comba_prefill(**arguments)
    assert_same_bits((o, arguments["state"][-1:]), sequence.run(sequence.own, None))


@pytest.mark.parametrize("name", ["served", "fp16", "wide keys"])
def test_a_prefix_resumes_from_its_checkpoint(name, device):
    sequence = Sequence(name, device)
    arguments = with_indices(sequence.batch([sequence.length]), checkpoints=[[64, 0]])
    assert_same_bits((comba_prefill(**arguments), arguments["state"][-1:]), sequence.alone)
    o, state = sequence.run(sequence.piece(64, sequence.length), arguments["state"][:1])
    assert_same_bits((o, state), (sequence.alone[0][:, 64:], sequence.alone[1]))
