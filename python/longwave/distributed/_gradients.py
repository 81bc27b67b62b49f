"""Refuses the gradients that an exchange between ranks cannot give."""

from typing import Any

import torch
from torch import Tensor

from longwave._autograd import is_exporting, refuse_transforms
from longwave._library import declare, define


def apply(name: str, function: type[torch.autograd.Function], *args: Any) -> tuple[Tensor, ...]:
    """`function.apply(*args)`, for a Function that returns a tuple of tensors.

    torch.export keeps a Function's forward pass and drops its backward pass, with the collectives
    in it. So the results then pass through an operator that raises when it is differentiated.
    """
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(f"longwave.distributed.{name} does not run under torch.func")
    if not torch.compiler.is_compiling():
        refuse_transforms(f"distributed.{name}", args)
    results: tuple[Tensor, ...] = function.apply(*args)  # type: ignore[no-untyped-call, unused-ignore]
    if is_exporting():
        for source in args:
            if isinstance(source, Tensor):
                results = tuple(_exported_exchange(x, source) for x in results)
    return results


def _copy(result: Tensor, source: Tensor) -> Tensor:
    return result.clone()


define("exported_exchange", _copy)
_exported_exchange = declare("exported_exchange")(_copy)
