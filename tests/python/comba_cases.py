"""Calls of `comba` and `comba_step` with any options, held to the reference."""

import pytest
import reference
import torch
from operators import COMBA, one_thread
from reference import inputs
from reference.accuracy import assert_accurate

import longwave

LONG_MEMORY = 2000

every_read = pytest.mark.parametrize("read", ["after_decay", "before_decay"])
every_dtype = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"]
)


def call(args, **options):
    return longwave.comba(**args._asdict(), output_final_state=True, **options)


@one_thread()
def expect(args, **options):
    return reference.comba(**args._asdict(), output_final_state=True, **options)


def states_for(args, count=None):
    """Random (N, HV, K, V) states, by default one for each row of the batch."""
    batch, _, heads, value_dim = args.v.shape
    random = inputs.Random(args.v.device.type, seed=1)
    return random.normal(batch if count is None else count, heads, args.k.shape[3], value_dim)


def packed(args, bounds, index_type=torch.int32):
    """The options for sequences with these bounds, each from a state of its own."""
    return {
        "cu_seqlens": torch.tensor(bounds, dtype=index_type, device=args.q.device),
        "initial_state": states_for(args, len(bounds) - 1),
    }


def assert_states_accurate(got, want, limit):
    assert got.dtype == torch.float32
    assert_accurate(got.transpose(1, 2), want.transpose(1, 2), limit)


def assert_results_accurate(got, want, limit=None):
    limit = limit or COMBA.limits[got[0].dtype]
    assert_accurate(got[0], want[0], limit)
    assert_states_accurate(got[1], want[1], limit)


def check(args, limit=None, **options):
    assert_results_accurate(call(args, **options), expect(args, **options), limit)
