"""Loads the compiled operators, and declares each to autograd, tracing and torch.func.

A new operator needs one declaration, which returns the function to call::

    @declare("short_conv", _ShortConv)
    def _short_conv(x, *rest):
        return x.new_empty(x.shape)

The decorated function is the fake kernel. `_ShortConv` is an autograd.Function with the schema's
arguments and results. Without one, differentiating the operator raises. What the operator writes
is read from its schema.
"""

from collections.abc import Callable
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled
from torch._C import (  # type: ignore[attr-defined, unused-ignore]
    _are_functorch_transforms_active,
    _AutoDispatchBelowAutograd,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

from longwave._arguments import require_tensors, require_tensors_or_none
from longwave._autograd import call_forward_only, call_in_place, mark_written, refuse_transforms

Function = Callable[..., Any]

_PATH = Path(__file__).with_name("liblongwave_torch.so")
torch.ops.load_library(_PATH)  # type: ignore[no-untyped-call, unused-ignore]
_library = torch.library.Library("longwave", "FRAGMENT")  # type: ignore[no-untyped-call, unused-ignore]


def define(name: str, kernel: Function, schema: str | None = None) -> None:
    """Makes a Python function an operator, opaque to compilers. `declare` it too.

    By default the schema follows from the function's annotations.
    """
    schema = schema or torch.library.infer_schema(kernel, mutates_args=())
    torch.library.define(f"longwave::{name}", schema, lib=_library)
    torch.library.impl(f"longwave::{name}", "CompositeExplicitAutograd", kernel, lib=_library)


def declare(
    name: str, formula: type[torch.autograd.Function] | None = None
) -> Callable[[Function], Function]:
    """Registers an operator's fake, autograd and vmap kernels. See the module's docstring."""
    operator = getattr(torch.ops.longwave, name).default

    def refuse_vmap(*_: Any) -> None:
        raise NotImplementedError(f"longwave.{name} has no rule for vmap: use its batch axis")

    def register(fake: Function) -> Function:
        kernel = _autograd_kernel(name, operator, formula)
        torch.library.register_fake(operator, partial(_run_fake, operator, fake), lib=_library)
        for key, function in ("Autograd", kernel), ("FuncTorchBatched", refuse_vmap):
            torch.library.impl(f"longwave::{name}", key, function, lib=_library)
        return _entry_point(operator, kernel)

    return register


def _entry_point(operator: Any, kernel: Function) -> Function:
    names = [x.name for x in operator._schema.arguments]
    types = [str(x.type) for x in operator._schema.arguments]

    def check_tensors(args: tuple[Any, ...]) -> None:
        for name, kind, x in zip(names, types, args, strict=False):
            if kind == "Tensor":
                require_tensors(**{name: x})
            elif kind == "Optional[Tensor]":
                require_tensors_or_none(**{name: x})

    def call(*args: Any) -> Any:
        # A graph holds the operator, so whether to differentiate is decided when the graph runs.
        if is_compiling() or _are_functorch_transforms_active():
            check_tensors(args)
            return operator(*args)
        try:
            # Called from here, the kernel spares the dispatcher's costly return to Python.
            return kernel(*args)
        except Exception:
            check_tensors(args)
            raise

    return call


def _autograd_kernel(
    name: str, operator: Any, formula: type[torch.autograd.Function] | None
) -> Function:
    arguments = operator._schema.arguments
    defaults = tuple(x.default_value for x in arguments)
    written = [i for i, x in enumerate(arguments) if x.alias_info and x.alias_info.is_write]
    is_tensor = ["Tensor" in str(x.type) for x in arguments]
    dispatch = operator._op  # without the frame of OpOverload.__call__

    # Once a function has raised while traced, Dynamo runs it eagerly and starts to trace in those
    # that it calls. So a trace can start in any of these three, and then holds the operator too.
    def run(*args: Any) -> Any:
        if is_dynamo_compiling():
            return operator(*args)
        with _AutoDispatchBelowAutograd():
            return dispatch(*args)

    def differentiate(*args: Any) -> Any:
        if is_dynamo_compiling():
            return operator(*args)
        if written:
            return call_in_place(name, run, args, written)
        if formula is None:
            return call_forward_only(name, run, *args)
        return formula.apply(*args)  # type: ignore[no-untyped-call, unused-ignore]

    def kernel(*args: Any) -> Any:
        if is_dynamo_compiling():
            return operator(*args)
        # The dispatcher omits trailing arguments that have their default values.
        args += defaults[len(args) :]
        if is_grad_enabled():
            for x in compress(args, is_tensor):
                if x is not None and x.requires_grad:
                    refuse_transforms(name, args)
                    return differentiate(*args)
        if forward_ad._current_level >= 0:
            refuse_transforms(name, args)
        if is_inference_mode_enabled():  # which is below autograd already
            result = dispatch(*args)
        else:
            with _AutoDispatchBelowAutograd():
                result = dispatch(*args)
        for i in written:
            if args[i] is not None:
                mark_written(name, args[i])
        return result

    return kernel


def _run_fake(operator: Any, fake: Function, *args: Any) -> Any:
    """Refuses a mix of meta and real tensors.

    One meta tensor sends a call to the fake kernel, which skips the core's checks and would
    return uninitialised memory as a real result.
    """
    arguments = operator._schema.arguments
    args += tuple(x.default_value for x in arguments[len(args) :])
    tensors = [(a.name, x) for a, x in zip(arguments, args, strict=True) if isinstance(x, Tensor)]
    for name, x in tensors[1:]:
        first_name, first = tensors[0]
        if x.is_meta != first.is_meta:
            raise ValueError(
                f"{name}: expected the device of {first_name}, {first.device}, got {x.device}"
            )
    return fake(*args)
