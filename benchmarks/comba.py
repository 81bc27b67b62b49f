"""Contenders for Comba: its forward pass, a training step, and a decoding step."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import reference
from reference.accuracy import COMBA_LIMITS
from reference.inputs import CombaInputs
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

CHUNK = 64


def forward(args: CombaInputs, peers: bool, **options: Any) -> list[Contender]:
    """Takes the options of `longwave.comba` only without peers."""
    q, k, v, p, beta, g = args
    ours = Contender(
        "longwave",
        lambda: longwave.comba(q, k, v, p, beta=beta, g=g, **options)[0],
        expected(args, **options),
        COMBA_LIMITS[v.dtype],
        flops=count_flops(args),
        least_bytes=sum(x.nbytes for x in args if x is not None) + v.nbytes,
    )
    if not (peers and find_spec("fla")):
        return [ours]
    return [ours, ours.peer("fla", partial(fla, *for_fla(args)))]


def training(args: CombaInputs, peers: bool) -> list[Contender]:
    d_o, limit = random_like(args.v), COMBA_LIMITS[args.v.dtype]
    ours = training_step(longwave.comba_forward, reference.comba_forward, args, d_o, limit)
    ours = replace(ours, flops=3 * count_flops(args))
    if not (peers and find_spec("fla")):
        return [ours]
    # FLA refuses its backward pass on Hopper with Triton before 3.7.1, where its results are wrong.
    # Its time and memory are still of use.
    step = patch("fla.ops.common.chunk_o.TRITON_ABOVE_3_7_1", True)(gradients)
    return [ours, ours.peer("fla", partial(step, fla, for_fla(args), d_o))]


def deltanet_training(args: CombaInputs, name: str = "longwave", **options: Any) -> Contender:
    """The gradient of v is checked, as those of q and k are sums over several value heads."""

    def bind(comba: Any) -> Function:
        return lambda q, k, v, beta, g: comba(q, k, v, None, beta=beta, g=g, **options)[0]

    leaves, d_o = [args.q, args.k, args.v, args.beta, args.g], random_like(args.v)
    parts = [checked_part(x).double() for x in leaves]
    return Contender(
        name,
        partial(gradients, bind(longwave.comba), leaves, d_o),
        gradients(bind(reference.comba), parts, checked_part(d_o))[2],
        2 * COMBA_LIMITS[args.v.dtype],
        flops=3 * count_flops(args),
        checked=lambda result: checked_part(result[2]),
    )


def step(args: CombaInputs, state: Tensor) -> list[Contender]:
    """Each call moves the state on, so only the first can be checked."""
    ours = Contender(
        "longwave",
        partial(longwave.comba_step, **args._asdict(), state=state),
        expected(args, initial_state=checked_part(state, head_axis=1)),
        COMBA_LIMITS[args.v.dtype],
        least_bytes=2 * state.nbytes,
    )
    return [ours]


def count_flops(args: CombaInputs) -> int:
    """Per token of the chunked form: three products with the state, and P K^T, Q K^T and the local
    output within the chunk. The triangular solve is not counted."""
    key_dim, value_dim = args.k.shape[-1], args.v.shape[-1]
    return args.g.numel() * (6 * key_dim * value_dim + 2 * CHUNK * (2 * key_dim + value_dim))


def expected(args: CombaInputs, **options: Any) -> Tensor:
    part = CombaInputs(*(x if x is None else checked_part(x) for x in args))
    return reference.comba(**part._asdict(), **options)[0]


def for_fla(args: CombaInputs) -> CombaInputs:
    """FLA reads the state before it decays. Folding the decay into p makes the functions equal."""
    return args._replace(p=(args.g.exp().unsqueeze(-1) * args.p).to(args.p.dtype))


def fla(q: Tensor, k: Tensor, v: Tensor, p: Tensor, beta: Tensor, g: Tensor) -> Tensor:
    from fla.ops.comba import chunk_comba

    return chunk_comba(q, k, v, p, g=g, beta=beta)[0]
