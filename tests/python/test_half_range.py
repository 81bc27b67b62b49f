"""In fp16, whatever lies between inputs and exact results that fit the type must fit it too.

Each sweep scales every input and the cotangent, and checks the results whose exact values fit.
"""

import itertools

import pytest
import reference
import torch
from operators import BASED, COMBA, VIDEO
from reference import inputs
from reference.accuracy import relative_error

import longwave

FP16 = torch.float16
SIZES = (1e-3, 1, 1e3)


def fits(x):
    return x.square().mean().sqrt() > 2e-4 and x.abs().max() < 3e4


def results(call, tensors, d_o):
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    o = call(**leaves)
    gradients = torch.autograd.grad(o, list(leaves.values()), d_o.to(o.dtype))
    return {"o": o.detach(), **{f"d_{name}": x for name, x in zip(leaves, gradients, strict=True)}}


def sweep(ours, exact, tensors, sizes, limit, served=lambda size, want: want):
    """`sizes` maps names joined by spaces to the factors that they take together."""
    shape = tensors.pop("d_o")
    failures, checked = [], 0
    combinations = list(itertools.product(*sizes.values()))
    if shape.is_cpu:  # which computes in fp32
        combinations = combinations[::7]
    for factors in combinations:
        size = {name: f for names, f in zip(sizes, factors, strict=True) for name in names.split()}
        scaled = {
            name: (x * size[name]).half() if name in size else x for name, x in tensors.items()
        }
        d_o = (shape * size["d_o"]).half()
        want = results(exact, {name: x.double() for name, x in scaled.items()}, d_o)
        got = results(ours, scaled, d_o)
        for name, value in served(size, want).items():
            if fits(value):
                checked += 1
                error = relative_error(got[name], value)
                if not error <= {"o": 1, "d_g": 5}.get(name, 2) * limit:
                    failures.append(f"{name} is off by {error:.1e} at {size}")
    assert not failures, f"{len(failures)} of {checked}:\n" + "\n".join(failures[:40])
    assert checked > len(combinations)


def comba_sweep(device, key_dim, has_p, sizes, l2norm):
    args = inputs.comba(
        1, 150, 1, key_dim, 64, values_per_key=2, memory=20, dtype=torch.float32, device=device
    )
    tensors = args._asdict() | {"d_o": inputs.Random(device, 1).normal(*args.v.shape)}
    if not has_p:
        del tensors["p"]

    def call(function):
        return lambda q, k, v, beta, g, p=None: function(q, k, v, p, beta=beta, g=g, l2norm=l2norm)[
            0
        ]

    def served(size, want):
        """A state outside fp16's range is a documented limit, and so is such a gradient of one."""
        q, k = (key_dim**-0.5,) * 2 if l2norm else (size["q"], size["k"] * key_dim**-0.5)
        state, d_state = k * size.get("beta", 1) * size["v"], q * key_dim**-0.5 * size["d_o"]
        if not 5e-5 < state < 2e3:
            return {}
        if not 1e-5 < d_state < 2e3:
            return {"o": want["o"]}
        # d_beta is formed from d_v, so it loses digits where that is itself deeply subnormal.
        return {name: x for name, x in want.items() if name != "d_beta" or k * d_state > 1e-6}

    sweep(call(longwave.comba), call(reference.comba), tensors, sizes, COMBA.limits[FP16], served)


@pytest.mark.parametrize(("key_dim", "has_p"), [(64, True), (128, False), (256, True)])
def test_comba_with_l2norm(key_dim, has_p, device):
    sizes = {"q": (1e-4, 300), "k p": (1e-3, 40, 1e4), "v": SIZES, "d_o": (1e-2, 1e3)}
    comba_sweep(device, key_dim, has_p, sizes, l2norm=True)


@pytest.mark.parametrize(("key_dim", "has_p"), [(64, False), (128, True), (256, False)])
def test_comba(key_dim, has_p, device):
    sizes = {"q": SIZES, "k p": (1e-2, 1), "v": SIZES, "d_o": SIZES}
    comba_sweep(device, key_dim, has_p, sizes, l2norm=False)


def test_comba_with_small_steps(device):
    sizes = {"q": (1, 1e3), "k p": (1,), "beta": (1e-2, 1e-4, 1e-6), "v": (1e3,), "d_o": (1, 1e3)}
    comba_sweep(device, 128, True, sizes, l2norm=False)


@pytest.mark.parametrize(
    ("length", "key_dim", "use_norm"),
    [(700, 16, True), (700, 16, False), (600, 32, True), (100, 64, True), (100, 64, False)],
)
def test_based(length, key_dim, use_norm, device):
    args = inputs.based(1, length, 1, key_dim, 72, dtype=torch.float32, device=device)
    tensors = args._asdict() | {"d_o": inputs.Random(device, 1).normal(*args.v.shape)}
    sizes = {"q": (1e-3, 1, 30), "k": (1e-3, 1, 300), "v": SIZES, "d_o": SIZES}

    def call(function):
        return lambda q, k, v: function(q, k, v, use_norm=use_norm)

    sweep(call(BASED.call), call(BASED.reference), tensors, sizes, BASED.limits[FP16])


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_video(head_dim, device):
    args = inputs.video([5], 1, 70, 1, head_dim, dtype=torch.float32, device=device)
    tensors = {name: x.nan_to_num() for name, x in zip(args._fields[:5], args, strict=False)}
    tensors["d_o"] = inputs.Random(device, 1).normal(*args.q.shape)

    def call(function):
        return lambda **frames: function(*frames.values(), *args[5:])

    for q, k in [(1, 1), (1e-3, 1e3), (1e3, 1e-3), (1e-3, 1e-3)]:
        sizes = {"q": (q,), "k_new k_cache": (k,), "v_new v_cache": SIZES, "d_o": SIZES}
        sweep(call(VIDEO.call), call(VIDEO.reference), dict(tensors), sizes, VIDEO.limits[FP16])


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["request", "token", "head"])
def test_a_large_cotangent_spoils_no_other_query_of_video_attention(axis, device):
    args = inputs.video([12, 12], 1, 64, 2, 64, dtype=FP16, device=device)
    d_o = 1e-2 * inputs.Random(device, 1).normal(*args.q.shape)
    d_o.select(axis, 0).mul_(1e6)
    got, want = (
        results(lambda q, f=f: f(q, *args[1:]), {"q": q}, d_o.half())["d_q"].movedim(axis, 0)[1:]
        for f, q in [(VIDEO.call, args.q), (VIDEO.reference, args.q.double())]
    )
    assert relative_error(got, want) <= 2 * VIDEO.limits[FP16]
