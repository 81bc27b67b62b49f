"""A call to be timed, bound to its inputs and to the result that it should give."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from reference import accuracy
from reference.inputs import Random
from torch import Tensor

from benchmarks import timing

CHECKED_HEADS = [0, -1]

Function = Callable[..., Tensor]


def checked_part(x: Tensor, head_axis: int = 2) -> Tensor:
    """The first and last head of the last request: enough to expose a wrong kernel, and cheap."""
    return x[-1:].movedim(head_axis, 0)[CHECKED_HEADS].movedim(0, head_axis)


def checked_output(outputs: Tensor | Sequence[Tensor]) -> Tensor:
    """Of one (T, H, D) output a request."""
    return checked_part(outputs[-1][None])


@dataclass(frozen=True)
class Contender:
    name: str
    call: timing.Call
    want: Tensor  # what `checked` should find in the result
    limit: float | None  # a peer's error is reported and held to no limit
    flops: int = 0
    least_bytes: int = 0  # each input read once and the output written once
    checked: Callable[[Any], Tensor] = checked_output
    clock: Callable[[Sequence[timing.Call]], list[timing.Timing]] = timing.time_in_turns

    def check(self) -> float:
        """Returns the relative error, or raises if it is past the limit."""
        got = self.checked(self.call())
        if self.limit is not None:
            accuracy.assert_accurate(got, self.want, self.limit)
        return accuracy.relative_error(got, self.want)

    def peer(self, name: str, call: timing.Call) -> "Contender":
        return replace(self, name=name, call=call, limit=None)


Cases = Iterator[tuple[str, list[Contender]]]  # the first contender is the one compared


def gradients(
    function: Function, args: Sequence[Tensor], d_output: Tensor, weights: Sequence[Tensor] = ()
) -> Sequence[Tensor]:
    leaves = [x.detach().requires_grad_() for x in args]
    output = function(*leaves)
    return torch.autograd.grad(output, [*leaves, *weights], d_output.to(output.dtype))


def random_like(x: Tensor) -> Tensor:
    return Random(str(x.device), seed=1).normal(*x.shape, dtype=x.dtype)


def training_step(
    function: Function, exact: Function, args: Sequence[Tensor], d_o: Tensor, limit: float
) -> Contender:
    """Forward and backward. `exact` gets the checked parts of the arguments.

    The gradients of the first three, which are q, k and v, are checked side by side as one tensor.
    """
    want = gradients(exact, [checked_part(x).double() for x in args], checked_part(d_o))
    return Contender(
        "longwave",
        partial(gradients, function, args, d_o),
        torch.cat(want[:3], dim=-1),
        2 * limit,
        checked=lambda result: torch.cat([checked_part(x) for x in result[:3]], dim=-1),
    )
