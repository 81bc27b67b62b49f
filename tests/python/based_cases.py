"""Runs Based and its reference forward and backward, and compares everything they return."""

import reference
import torch
from reference import inputs
from reference.accuracy import BASED_LIMITS, assert_accurate, relative_error

import longwave


def sample(batch, length, *sizes, device, **options):
    """`inputs.based`, with a long sequence shortened on the CPU. See `scaled`."""
    return inputs.based(batch, scaled(length, device), *sizes, device=device, **options)


def scaled(tokens, device):
    """Long sequences span the GPU kernels' groups. The CPU recurrence has none, so fewer do."""
    return tokens if device != "cpu" or tokens <= 130 else 130 + (tokens - 130) // 16


def states_for(args, count):
    """States that 20 earlier tokens would have left, so that the denominators stay positive."""
    earlier = inputs.based(count, 20, *args.k.shape[2:], args.v.shape[3], seed=7)
    return reference.based(*earlier, output_final_state=True)[1].float().to(args.v.device)


def results(based, args, initial_state=None, d_o=None, d_scale=1, **options):
    """The outputs and gradients by name. Output gradients are seeded, and exact in v's dtype."""
    random = inputs.Random("cpu", seed=3)
    if d_o is None:
        d_o = (d_scale * random.normal(*args.v.shape)).to(args.v.dtype).to(args.v.device)
    leaves = args._asdict() | ({} if initial_state is None else {"initial_state": initial_state})
    wide = based is reference.based
    leaves = {n: (x.double() if wide else x).detach().requires_grad_() for n, x in leaves.items()}

    o, state = based(**leaves, **options)
    outputs, d_outputs = {"o": o}, [d_o.to(o.dtype)]
    if state is not None:
        # Small, or it would drown the gradient that comes from o.
        outputs["final_state"] = state
        d_outputs.append((d_scale / 512 * random.normal(*state.shape)).to(state))
    gradients = torch.autograd.grad(list(outputs.values()), list(leaves.values()), d_outputs)
    named = outputs | {f"d_{name}": x for name, x in zip(leaves, gradients, strict=True)}
    return {name: x.detach() for name, x in named.items()}


def assert_results_accurate(got, want):
    assert got.keys() == want.keys()
    limit = BASED_LIMITS[got["o"].dtype]
    assert_accurate(got["o"], want["o"], limit)
    for name in [*got][1:]:
        error = relative_error(got[name], want[name])
        assert error <= (limit if name == "final_state" else 2 * limit), f"{name}: {error:.2e}"
    # Unlike those of d_q and d_k, a block of d_v never cancels, so it can be held to the limit.
    assert_accurate(got["d_v"], want["d_v"], 2 * limit)


def check(args, **options):
    """Returns the library's results."""
    got = results(longwave.based, args, **options)
    assert_results_accurate(got, results(reference.based, args, **options))
    return got


def assert_same_bits(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)
