"""Calls of `comba_step` and `comba_prefill` as dictionaries of keywords, held to the reference.

Inputs are drawn and references computed on the CPU, so every device is given the same numbers.
"""

from itertools import accumulate, pairwise

import pytest
import reference
import torch
from operators import COMBA, one_thread
from reference import inputs
from reference.accuracy import assert_accurate
from torch.nn.functional import softplus

from longwave import comba_prefill, comba_step

TOKEN_NAMES = ("q", "k", "v", "p", "beta", "g")
ROUNDING = {torch.float32: 0, torch.bfloat16: 2.5e-3, torch.float16: 3.5e-4}  # once, not twice

every_call = pytest.mark.parametrize("call", [comba_step, comba_prefill], ids=["step", "prefill"])
every_order = pytest.mark.parametrize("v_first", [False, True], ids=["K-first", "V-first"])
every_pool_type = pytest.mark.parametrize(
    "pool_type", ROUNDING, ids=["fp32 pool", "bf16 pool", "fp16 pool"]
)


def each_tensor(arguments, change, names=None):
    return arguments | {
        name: change(x)
        for name, x in arguments.items()
        if torch.is_tensor(x) and (names is None or name in names)
    }


def on(device, arguments):
    return each_tensor(arguments, lambda x: x.to(device))


def tokens(batch, length, sizes=(2, 64, 64), *, raw=False, has_p=True, memory=100, **options):
    """The tensors of the tokens, on the CPU. `sizes` is (H, K, V)."""
    args = inputs.comba(batch, length, *sizes, memory=memory, **options)
    arguments = args._asdict() | {"p": args.p if has_p else None}
    if not raw:
        return arguments
    random, dtype = inputs.Random("cpu", seed=2 + options.get("seed", 0)), args.v.dtype
    return arguments | {
        "A_log": random.uniform(args.g.shape[2]) - 0.5,
        "dt_bias": random.uniform(args.g.shape[2]) - 5,
        "beta": random.normal(*args.g.shape, dtype=dtype) - 1,
        "g": random.normal(*args.g.shape, dtype=dtype),
        "beta_max": 1,
    }


def activated(arguments):
    """The arguments with raw gates replaced by what they stand for, in float64."""
    rest = dict(arguments)
    a_log, dt_bias, beta_max = (rest.pop(name, None) for name in ("A_log", "dt_bias", "beta_max"))
    if a_log is not None:
        shifted = rest["g"].double() + (0 if dt_bias is None else dt_bias.double())
        rest["g"] = -a_log.double().exp() * softplus(shifted)
    if beta_max is not None:
        rest["beta"] = beta_max * rest["beta"].double().sigmoid()
    return rest


def new_pool(shape, device, pool_type=torch.float32, v_first=False, gap=0):
    """Random (slots, HV, K, V) states, with `gap` elements of NaN after each slot."""
    values = inputs.Random("cpu", seed=1).normal(*shape, dtype=pool_type)
    stored = values.mT if v_first else values
    size = stored[0].numel()
    memory = torch.full((shape[0], size + gap), torch.nan, dtype=pool_type)
    memory[:, :size] = stored.flatten(1)
    pool = memory.to(device)[:, :size].view(stored.shape)
    return pool.mT if v_first else pool


def batch(
    lengths,
    device,
    sizes=(2, 64, 64),
    *,
    is_packed=True,
    tail=0,
    spare=2,
    pool_type=torch.float32,
    v_first=False,
    gap=0,
    **options,
):
    """Requests that own the last slots in falling order. The first `spare` slots are free.

    `tail` tokens follow the last packed request. Unpacked requests have the same length.
    """
    count = len(lengths)
    shape = (1, sum(lengths) + tail) if is_packed else (count, lengths[0])
    arguments = tokens(*shape, sizes, **options)
    arguments["state_indices"] = (spare + torch.arange(count).flip(0)).int()
    if is_packed:
        arguments["cu_seqlens"] = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    pool_shape = (spare + count, arguments["v"].shape[2], *sizes[1:])
    return on(device, arguments) | {"state": new_pool(pool_shape, device, pool_type, v_first, gap)}


def with_indices(arguments, index_type=torch.int32, **values):
    """The arguments with more index tensors, given as lists."""
    return arguments | {
        name: torch.tensor(
            x, dtype=torch.bool if name == "has_state" else index_type, device=arguments["v"].device
        )
        for name, x in values.items()
    }


def spans(arguments):
    """(row, first token, end) of each request."""
    rows, length = arguments["v"].shape[:2]
    if "cu_seqlens" not in arguments:
        return [(row, 0, length) for row in range(rows)]
    return [(0, first, end) for first, end in pairwise(arguments["cu_seqlens"].tolist())]


def stores(arguments, row, first, end, slot):
    """The (end, slot) of every state that a request stores, in order."""
    if "write_indices" in arguments:
        targets = arguments["write_indices"][row, first:end].tolist()
        return [*enumerate(targets, first + 1)]
    rows = arguments["checkpoints"].tolist() if "checkpoints" in arguments else []
    return [*((stop, target) for stop, target in rows if first < stop <= end), (end, slot)]


@one_thread()
def expect(arguments):
    """The output, and by slot the states that are stored."""
    arguments = activated(on("cpu", arguments))
    options = {name: arguments[name] for name in ("scale", "read", "l2norm") if name in arguments}
    o, stored = torch.zeros(arguments["v"].shape, dtype=torch.float64), {}
    for i, (row, first, end) in enumerate(spans(arguments)):
        slot = int(arguments["state_indices"][i]) if "state_indices" in arguments else i
        if slot == -1 or first == end:
            continue
        is_read = "has_state" not in arguments or arguments["has_state"][i]
        state = arguments["state"][slot, None] if is_read else None
        for stop, target in stores(arguments, row, first, end, slot):
            piece = (slice(row, row + 1), slice(first, stop))
            named = {n: None if arguments[n] is None else arguments[n][piece] for n in TOKEN_NAMES}
            o[piece], state = reference.comba(
                **named, initial_state=state, output_final_state=True, **options
            )
            stored[target], first = state[0], stop
    stored.pop(-1, None)
    return o, stored


def assert_same_bits(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, check_stride=False)


def assert_served(call, o, pool, before, want):
    """Padding gives zeros, and no slot changes but those that `want`, from `expect`, names."""
    o, pool, (want_o, stored) = o.cpu(), pool.cpu(), want
    assert not o[~want_o.flatten(2).any(2)].any()
    others = [slot for slot in range(len(pool)) if slot not in stored]
    assert_same_bits(pool[others], before[others])
    if want_o.any():
        assert_accurate(o, want_o, COMBA.limits[o.dtype])
    if stored:
        limit = COMBA.limits[torch.float32 if call is comba_step else o.dtype]
        states = pool[[*stored]], torch.stack([*stored.values()])
        assert_accurate(*(x.transpose(1, 2) for x in states), limit + ROUNDING[pool.dtype])


def check(call, arguments, run=None):
    """`run`, if given, makes the call in another way. Returns the output."""
    before, want = arguments["state"].to("cpu", copy=True), expect(arguments)
    o = run() if run else call(**arguments)
    assert o.dtype == arguments["v"].dtype
    assert_served(call, o, arguments["state"], before, want)
    return o


# For requests of 70 and 130 tokens in slots 3 and 2 of 4, followed by 64 tokens of padding.
BAD_VALUES = {
    "a slot past the pool": (comba_prefill, "state_indices", [3, 4]),
    "a slot of -2": (comba_prefill, "state_indices", [3, -2]),
    "a slot twice": (comba_prefill, "state_indices", [3, 3]),
    "a slot twice in a step": (comba_step, "state_indices", [3, 3]),
    "bounds from 1": (comba_prefill, "cu_seqlens", [1, 70, 200]),
    "falling bounds": (comba_prefill, "cu_seqlens", [0, 70, 69]),
    "bounds past the tokens": (comba_step, "cu_seqlens", [0, 70, 265]),
    "a checkpoint inside a chunk": (comba_prefill, "checkpoints", [[65, 0]]),
    "a checkpoint counted from token 0": (comba_prefill, "checkpoints", [[128, 0]]),
    "a checkpoint at 0": (comba_prefill, "checkpoints", [[0, 0]]),
    "a checkpoint at a start": (comba_prefill, "checkpoints", [[70, 0]]),
    "a checkpoint in the padding": (comba_prefill, "checkpoints", [[264, 0]]),
    "unsorted checkpoints": (comba_prefill, "checkpoints", [[134, 0], [64, 1]]),
    "padding before a checkpoint": (comba_prefill, "checkpoints", [[0, -1], [64, 1]]),
    "a checkpoint past the pool": (comba_prefill, "checkpoints", [[64, 4]]),
    "a checkpoint in slot -2": (comba_prefill, "checkpoints", [[64, -2]]),
    "a checkpoint in a request's slot": (comba_prefill, "checkpoints", [[64, 2]]),
    "two checkpoints in one slot": (comba_prefill, "checkpoints", [[64, 0], [134, 0]]),
    "a write past the pool": (comba_step, "write_indices", [[-1] * 199 + [4] + [-1] * 64]),
    "a write to slot -2": (comba_step, "write_indices", [[-2] + [-1] * 263]),
    "a write to a neighbour's slot": (comba_step, "write_indices", [[2] + [-1] * 263]),
    "two writes to one slot": (comba_step, "write_indices", [([0] + [-1] * 131) * 2]),
}


def assert_refused(call, arguments, name):
    before = arguments["state"].clone()
    with pytest.raises(ValueError, match=rf"^{name}\b.*: expected"):
        call(**arguments)
    assert_same_bits(arguments["state"], before)


def check_bad_values(case, device):
    call, name, values = BAD_VALUES[case]
    arguments = batch([70, 130], device, (1, 8, 8), tail=64)
    assert_refused(call, with_indices(arguments, **{name: values}), name)
