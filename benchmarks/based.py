"""Contenders for Based: its forward pass, a training step, and the layer."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

import reference
from reference.accuracy import BASED_LIMITS
from reference.inputs import BasedInputs
from torch import Tensor

import longwave
from benchmarks.contenders import (
    Contender,
    Function,
    checked_part,
    gradients,
    random_like,
    training_step,
)
from longwave.nn import BasedLinearAttention


def beside_fla(ours: Contender, peers: bool, through: Callable[..., object]) -> list[Contender]:
    """`through` does the contender's work with the operator that it is given."""
    if not (peers and find_spec("fla")):
        return [ours]
    from fla.ops.based import parallel_based

    return [ours, ours.peer("fla", partial(through, parallel_based))]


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
    d_o, limit = random_like(args.v), BASED_LIMITS[args.v.dtype]
    ours = training_step(longwave.parallel_based, reference.parallel_based, args, d_o, limit)
    return beside_fla(ours, peers, partial(gradients, args=args, d_output=d_o))


def layer_training(layer: BasedLinearAttention, x: Tensor, peers: bool) -> list[Contender]:
    """Forward and backward, to the input and the weights. The input's gradient is checked."""
    d_y = random_like(x)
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
