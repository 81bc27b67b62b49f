"""The gated norm: both passes, layouts, and refusals."""

import random

import pytest
import reference
import torch
from layer_cases import check_both_passes, every_dtype, layouts, results
from reference.inputs import Random

from longwave import gated_rms_norm


def tensors_for(device, shape, dtype=torch.bfloat16, seed=0):
    """x, gate and weight."""
    normal = Random("cpu", seed).normal
    return [normal(*sizes, dtype=dtype).to(device) for sizes in (shape, shape, shape[-1:])]


def check(tensors, **options):
    return check_both_passes(gated_rms_norm, reference.gated_rms_norm, tensors, **options)


@every_dtype
@pytest.mark.parametrize(
    "shape",
    [(128,), (2, 77, 3, 128), (5, 100), (9, 512), (7, 2056), (20000, 8), (2, 1, 3, 2, 2, 3, 24)],
    ids=str,
)
def test_both_passes(shape, dtype, device):
    check(tensors_for(device, shape, dtype))


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_mixed_dtypes(seed, device):
    draw = random.Random(seed)
    shape = (*(draw.randint(1, 6) for _ in range(draw.randint(1, 4))), draw.randint(3, 700))
    dtypes = [torch.bfloat16, torch.float16, torch.float32]
    tensors = [x.to(draw.choice(dtypes)) for x in tensors_for(device, shape, seed=seed)]
    check(tensors, eps=draw.choice([0, 1e-6, 0.5]))


@pytest.mark.parametrize("width", [64, 75])
def test_layouts_give_the_same_bits(width, device):
    tensors = tensors_for(device, (2, 40, 3, width))
    d_y = tensors[0].flip(1)
    want = results(gated_rms_norm, tensors, d_y)
    for *held, held_d_y in zip(*map(layouts, [*tensors, d_y]), strict=True):
        assert all(map(torch.equal, results(gated_rms_norm, held, held_d_y), want))


@pytest.mark.parametrize(("size", "gate_size"), [(1e-3, 1), (1e3, 1), (1, 300)])
def test_fp16_holds_whatever_fits_it(size, gate_size, device):
    x, gate, weight = tensors_for(device, (30, 128), torch.float16)
    check([x * size, gate * gate_size, weight])


def test_a_row_of_zeros_is_finite_and_nan_stays_in_its_row(device):
    x, gate, weight = tensors_for(device, (9, 32))
    x[2], x[5, 7] = 0, torch.nan
    for result in results(gated_rms_norm, [x, gate, weight], gate)[:3]:
        assert (~result.isfinite()).any(1).nonzero()[:, 0].tolist() == [5]


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (3, 0)], ids=str)
def test_empty_inputs(shape, device):
    assert not any(x.any() for x in check(tensors_for(device, shape)))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("x", torch.Tensor.double),
        ("x", lambda x: x[0, 0]),
        ("gate", lambda gate: gate[:1]),
        ("gate", torch.Tensor.long),
        ("weight", lambda weight: weight[1:]),
        ("weight", lambda weight: weight[None]),
        ("eps", lambda eps: -eps),
        ("eps", lambda _: torch.nan),
    ],
)
def test_a_refusal_names_the_argument(name, spoil, device):
    x, gate, weight = tensors_for(device, (3, 8))
    arguments = {"x": x, "gate": gate, "weight": weight, "eps": 1e-6}
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        gated_rms_norm(**arguments | {name: spoil(arguments[name])})
