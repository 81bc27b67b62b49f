"""The causal convolution: both passes, states, and refusals."""

import random
from itertools import accumulate, pairwise

import pytest
import reference
import torch
from layer_cases import assert_rounded, check_both_passes, every_dtype, layouts, results
from reference.inputs import Random

from longwave import short_conv


def tensors_for(device, batch, length, channels, width=4, dtype=torch.bfloat16, seed=0):
    """x, weight and bias."""
    normal = Random("cpu", seed).normal
    shapes = (batch, length, channels), (channels, width), (channels,)
    return [normal(*shape, dtype=dtype).to(device) for shape in shapes]


def check(tensors, **options):
    return check_both_passes(short_conv, reference.short_conv, tensors, **options)


@every_dtype
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 8, 4), (3, 2, 7, 4), (2, 300, 1032, 4), (2, 67, 100, 3), (1, 130, 1, 2)],
    ids=str,
)
def test_both_passes(shape, dtype, device):
    check(tensors_for(device, *shape, dtype))


@pytest.mark.parametrize("seed", range(12))
def test_random_packs_and_options(seed, device):
    draw = random.Random(seed)
    lengths = [draw.choice([0, 1, 2, 3, 4, draw.randrange(200)]) for _ in range(draw.randint(1, 9))]
    shape = 1, sum(lengths) + draw.choice([1, 70]), draw.choice([5, 64, 136]), draw.randint(2, 4)
    x, *weights = tensors_for(device, *shape, seed=seed)
    x[:, sum(lengths) :] = torch.nan
    weights = [w.to(draw.choice([torch.float32, torch.float16, x.dtype])) for w in weights]
    index_type = draw.choice([torch.int32, torch.int64])
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=index_type, device=device)
    activation = draw.choice(["silu", None])
    check([x, *weights[: draw.randint(1, 2)]], cu_seqlens=bounds, activation=activation)


@pytest.mark.parametrize("channels", [64, 75])
def test_layouts_give_the_same_bits(channels, device):
    tensors = tensors_for(device, 2, 150, channels)
    d_y = tensors[0].flip(1)
    want = results(short_conv, tensors, d_y)
    for *held, held_d_y in zip(*map(layouts, [*tensors, d_y]), strict=True):
        assert all(map(torch.equal, results(short_conv, held, held_d_y), want))


@pytest.mark.parametrize("width", [2, 3, 4])
def test_nan_reaches_only_the_tokens_that_see_it(width, device):
    tensors = tensors_for(device, 1, 140, 8, width)
    tensors[0][0, [63, 99]] = torch.nan
    bounds = torch.tensor([0, 100, 140], device=device)
    y, d_x, *_ = results(short_conv, tensors, torch.ones(1, 140, 8), cu_seqlens=bounds)
    assert y[0].isnan().any(1).nonzero()[:, 0].tolist() == [*range(63, 63 + width), 99]
    assert d_x[0, 100:].isfinite().all()


@pytest.mark.parametrize("size", [1e-3, 30, 3e3])
def test_fp16_holds_whatever_fits_it(size, device):
    x, weight, _ = tensors_for(device, 1, 40, 256, dtype=torch.float16)
    check([x * size, weight.float()])


@pytest.mark.parametrize("shape", [(0, 5, 8), (2, 0, 8), (2, 5, 0)], ids=str)
def test_empty_inputs(shape, device):
    assert not any(x.any() for x in check(tensors_for(device, *shape)))


@every_dtype
@pytest.mark.parametrize("width", [2, 3, 4])
def test_pieces_give_the_bits_of_the_whole(width, dtype, device):
    x, weight, bias = tensors_for(device, 2, 100, 40, width, dtype)
    state = x.new_zeros(2, 40, width - 1)
    pieces = [short_conv(y, weight, bias, state=state) for y in x.split([1, 2, 8, 9, 5, 74, 1], 1)]
    assert torch.equal(torch.cat(pieces, dim=1), short_conv(x, weight, bias))
    assert torch.equal(state, x[:, 1 - width :].mT)


@pytest.mark.parametrize("seed", range(8))
def test_a_pool_serves_a_random_batch(seed, device):
    draw = random.Random(seed)
    longest = draw.choice([1, 80])
    lengths = [1] + [min(draw.choice([0, 1, 2, 3, 5, 80]), longest) for _ in range(5)]
    bounds, width = [0, *accumulate(lengths)], draw.randint(2, 4)
    x, weight, bias = tensors_for(device, 1, bounds[-1] + 2, 20, width, seed=seed)
    slots = draw.sample([*range(8), -1, -1], len(lengths))
    has_state = [draw.random() < 0.6 for _ in lengths]
    pool = Random(device, seed).normal(
        8, 20, width - 1, dtype=draw.choice([x.dtype, torch.float32])
    )
    pool[[slot for slot, has in zip(slots, has_state, strict=True) if not has and slot >= 0]] = 1e30
    pool = draw.choice(layouts(pool))
    want_y, want_pool = torch.zeros_like(x, dtype=torch.float64), pool.clone()
    for slot, has, (first, end) in zip(slots, has_state, pairwise(bounds), strict=True):
        if slot >= 0 and end > first:
            state, own = pool[slot, None] * has, x[:, first:end]
            want_y[:, first:end] = reference.short_conv(own, weight, bias, state=state)
            want_pool[slot] = torch.cat([state[0], own[0].mT], dim=1)[:, 1 - width :]

    indices = {"cu_seqlens": bounds, "state_indices": slots, "has_state": has_state}
    indices = {name: torch.tensor(values, device=device) for name, values in indices.items()}
    y = short_conv(x, weight, bias, state=pool, **indices)
    assert_rounded(y, want_y)
    assert not y[want_y == 0].any()
    assert torch.equal(pool, want_pool)


FAULTS = {
    "x": [lambda x: x[0], lambda x: x[..., None], torch.Tensor.double, torch.Tensor.long],
    "weight": [lambda w: w[1:], lambda w: w[:, :1], lambda w: w.repeat(1, 2), torch.Tensor.long],
    "bias": [lambda b: b[1:], torch.Tensor.double],
    "activation": [lambda _: "relu"],
    "cu_seqlens": [torch.Tensor.float, lambda bounds: bounds[None]],
    "state": [lambda s: s[..., :2], lambda s: s[:1].expand_as(s), torch.Tensor.long],
    "state_indices": [lambda i: i[:1], torch.Tensor.float],
    "has_state": [lambda has: has[:1], torch.Tensor.float],
}
BAD_VALUES = {"cu_seqlens": [0, 3, 7], "state_indices": [1, 1]}


def pool_call(device):
    x, weight, bias = tensors_for(device, 1, 6, 8)
    indices = {"cu_seqlens": [0, 2, 6], "state_indices": [2, 0], "has_state": [True, False]}
    indices = {name: torch.tensor(values, device=device) for name, values in indices.items()}
    state = x.new_ones(3, 8, 3)
    return {"x": x, "weight": weight, "bias": bias, "activation": "silu", "state": state, **indices}


@pytest.mark.parametrize("name", FAULTS)
def test_a_refusal_names_the_argument_and_keeps_the_pool(name, device):
    arguments = pool_call(device)
    spoilt = [spoil(arguments[name]) for spoil in FAULTS[name]]
    if device == "cpu" and name in BAD_VALUES:
        spoilt.append(torch.tensor(BAD_VALUES[name]))
    for value in spoilt:
        with pytest.raises(ValueError, match=rf"^{name}\b"):
            short_conv(**arguments | {name: value})
    assert (arguments["state"] == 1).all()


def test_what_is_missing_is_named():
    with pytest.raises(ValueError, match=r"^state_indices: expected None without state"):
        short_conv(**pool_call("cpu") | {"state": None})
    for name in ("x", "weight"):
        with pytest.raises(TypeError, match=f"^{name}: expected a tensor"):
            short_conv(**pool_call("cpu") | {name: None})
