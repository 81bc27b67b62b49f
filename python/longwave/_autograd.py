"""Autograd helpers. A gradient that an operator lacks raises, and is never dropped."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.module_tracker import ModuleTracker

_tracker = ModuleTracker()  # never entered, so it installs no hooks


def call_forward_only(name: str, operator: Callable[..., Any], *args: Any) -> Any:
    """Returns `operator(*args)`. Differentiating the result raises an error that cites `name`."""
    # Not `torch.library.register_autograd`, whose Python kernel would slow every inference call.
    if is_differentiated(args):
        return _ForwardOnly.apply(name, operator, *args)  # type: ignore[no-untyped-call, unused-ignore]
    return operator(*args)


def missing_gradient(name: str, grad: Tensor, like: Tensor) -> Tensor:
    """A placeholder for the gradient of `like`. It can be traced, and raises when it is run."""
    missing: Tensor = _missing_gradient(name, [grad])
    return missing.expand(like.shape)


def _requires_grad(arg: Any) -> bool:
    return isinstance(arg, Tensor) and arg.requires_grad


def is_differentiated(args: tuple[Any, ...]) -> bool:
    """Whether autograd, in either mode, would follow a call with these arguments."""
    if forward_ad._current_level >= 0:
        return True
    if torch.is_grad_enabled():
        for arg in args:
            if getattr(arg, "requires_grad", False):
                return True
    return False


def is_in_backward_pass() -> bool:
    """True in a backward pass, and so when activation checkpointing recomputes a call."""
    in_backward: bool = _tracker.is_bw
    return in_backward


def without_repeats(*args: Any) -> tuple[Any, ...]:
    """The arguments for a Function, with each repeated tensor replaced by a view of it.

    A traced Function keeps only one of the gradients of a tensor that it is given twice.
    """
    if not torch.compiler.is_compiling():
        return args
    distinct: list[Any] = []
    for x in args:
        repeats = isinstance(x, Tensor) and any(x is y for y in distinct if isinstance(y, Tensor))
        distinct.append(x.view_as(x) if repeats else x)
    return tuple(distinct)


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, operator: Callable[..., Any], *args: Any) -> Any:
        ctx.operator_name = name
        ctx.shapes = [x.shape if _requires_grad(x) else None for x in args]
        return operator(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        missing = _missing_gradient(ctx.operator_name, [x for x in grads if x is not None])
        return None, None, *(None if s is None else missing.expand(s) for s in ctx.shapes)


# An operator, because torch.compile traces the backward pass even if only the forward one runs.
@torch.library.custom_op("longwave::missing_gradient", mutates_args=())
def _missing_gradient(name: str, grads: list[Tensor]) -> Tensor:
    raise NotImplementedError(
        f"longwave.{name} has no backward pass: detach its inputs or call it under torch.no_grad()"
    )


@_missing_gradient.register_fake
def _(name: str, grads: list[Tensor]) -> Tensor:
    return grads[0].new_empty(())
