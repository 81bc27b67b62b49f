"""Contenders for Based: its forward pass, a training step, and the layer."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

import reference
import torch
from reference.accuracy import BASED_LIMITS
from reference.inputs import BasedInputs, Random
from torch import Tensor

import longwave
from benchmarks.contenders import Contender, checked_part
from longwave.nn import BasedLinearAttention

Function = Callable[..., Tensor]


def beside_fla(ours: Contender, peers: bool, through: Callable[..., object]) -> list[Contender]:
    """`through` does the contender's work with the operator that it is given."""
    if not (peers and find_spec("fla")):
        return [ours]
    from fla.ops.based import parallel_based

    return [ours, ours.peer("fla", partial(through, parallel_based))]


def gradients(
    function: Function, args: Sequence[Tensor], d_output: Tensor, weights: Sequence[Tensor] = ()
) -> Sequence[Tensor]:
    leaves = [x.detach().requires_grad_() for x in args]
    output = function(*leaves)
    return torch.autograd.grad(output, [*leaves, *weights], d_output.to(output.dtype))


def forward(args: BasedInputs, peers: bool) -> list[Contender]:
    ours = Contender(
        "longwave",
        partial(longwave.parallel_based, *args),
        reference.parallel_based(*map(checked_part, args)),
        BASED_LIMITS[args.v.dtype],
        least_bytes=sum(x.nbytes for x in args) + args.v.nbytes,
    )
    return beside_fla(ours, peers, lambda operator: operator(*args))


def training(args: BasedInputs, peers: bool) -> list[Contender]:
    """Forward and backward. The three gradients are checked side by side, as one tensor."""
    d_o = Random(str(args.v.device), seed=1).normal(*args.v.shape, dtype=args.v.dtype)
    step = partial(gradients, args=args, d_output=d_o)
    part = [checked_part(x).double() for x in args]
    ours = Contender(
        "longwave",
        partial(step, longwave.parallel_based),
        torch.cat(gradients(reference.parallel_based, part, checked_part(d_o)), dim=-1),
        2 * BASED_LIMITS[args.v.dtype],
        checked=lambda result: torch.cat([checked_part(x) for x in result], dim=-1),
    )
    return beside_fla(ours, peers, step)


def layer_training(layer: BasedLinearAttention, x: Tensor, peers: bool) -> list[Contender]:
    """Forward and backward, to the input and the weights. The input's gradient is checked."""
    d_y = Random(str(x.device), seed=1).normal(*x.shape, dtype=x.dtype)
    step = partial(gradients, args=[x], d_output=d_y, weights=list(layer.parameters()))

    def last_input_gradient(result: Sequence[Tensor]) -> Tensor:
        return result[0][-1:, :, None]

    exact = partial(layer_through, reference.parallel_based, copy.deepcopy(layer).double())
    ours = Contender(
        "longwave",
        partial(step, layer),
        last_input_gradient(gradients(exact, [x[-1:].double()], d_y[-1:])),
        4 * BASED_LIMITS[x.dtype],  # the projections round too
        checked=last_input_gradient,
    )
    return beside_fla(ours, peers, lambda operator: step(partial(layer_through, operator, layer)))


def layer_through(operator: Function, layer: BasedLinearAttention, x: Tensor) -> Tensor:
    """The layer's projections around another implementation of Based."""
    projections = (layer.q_proj, layer.k_proj, layer.v_proj)
    q, k, v = (project(x).unflatten(2, (layer.num_heads, -1)) for project in projections)
    return layer.o_proj(operator(q, k, v, layer.scale).flatten(2))
