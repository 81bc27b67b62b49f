"""Monkey-patches FLA's functions with Longwave's, reversibly."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache, wraps
from importlib import import_module
from types import CellType, FunctionType
from typing import Any

from torch.nn import Module

from longwave.compat import _fla_based, _fla_comba, _fla_modules
from longwave.compat._arguments import UnsupportedError

Function = Callable[..., Any]

_OPERATORS: tuple[Function, ...] = (
    _fla_based.fused_chunk_based,
    _fla_based.parallel_based,
    _fla_comba.chunk_comba,
    _fla_comba.chunk_gated_delta_rule,
    _fla_comba.fused_recurrent_comba,
    _fla_comba.fused_recurrent_gated_delta_rule,
)
# All of FLA's layers share these, so what Longwave lacks of them goes to FLA without a word.
_LAYER_PARTS: tuple[Function, ...] = (
    _fla_modules.causal_conv1d,
    _fla_modules.causal_conv1d_update,
    _fla_modules.rms_norm_gated,
)

# transformers keeps the code that it loads with a checkpoint in `transformers_modules`.
_PACKAGES = ("fla", "transformers", "transformers_modules")


class Patch:
    """What `patch` returns. As a context manager, it is undone at the end of the block."""

    def __init__(self, fallback: bool) -> None:
        self._fallback = fallback

    def undo(self) -> None:
        """FLA has its own functions back once every patch is undone. A second call does nothing."""
        if self in _active:
            _active.remove(self)
        if not _active:
            _rebind((wrapper, original) for original, wrapper in _replacements())

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


_active: list[Patch] = []  # oldest first


def patch(*, fallback: bool = True) -> Patch:
    """Makes FLA's operators, layers and models run on Longwave, in the whole process.

    transformers' models are included, and so are models that exist already. Other code that has
    imported one of the functions by name keeps FLA's, so patch before that import.

    Args:
        fallback: an operator's call that Longwave cannot serve goes to FLA's function, with a
            RuntimeWarning. With False it raises ValueError, and a RuntimeWarning names the modules
            that keep FLA's functions. Of several patches in force, the latest decides.

    Returns:
        A context manager, which also has an `undo()` method.
    """
    if not fallback and (names := _names_out_of_reach()):
        message = f"These were imported before the patch, and stay FLA's: {', '.join(names)}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    _rebind(_replacements())
    _active.append(Patch(fallback))
    return _active[-1]


@cache
def _replacements() -> list[tuple[Function, Function]]:
    """Each of FLA's functions, with its replacement."""
    operators = import_module("fla.ops")
    pairs = {getattr(operators, ours.__name__): ours for ours in _OPERATORS}
    # These have moved between FLA's releases.
    for module_name, names in _namespaces():
        for ours in _LAYER_PARTS if module_name.startswith("fla.modules.") else ():
            original = names.get(ours.__name__)
            if callable(original) and original.__module__.startswith("fla."):
                pairs[original] = ours
    return [(original, _wrap(original, ours)) for original, ours in pairs.items()]


def _wrap(original: Function, ours: Function) -> Function:
    is_operator = ours in _OPERATORS

    @wraps(ours)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _active:  # a reference to this function may outlive the patch
            try:
                return ours(*args, **kwargs)
            except UnsupportedError as reason:
                if is_operator and not _active[-1]._fallback:
                    raise
                if is_operator:
                    message = f"Longwave leaves this {ours.__name__} to FLA. {reason}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
        return original(*args, **kwargs)

    return wrapper


def _rebind(changes: Iterable[tuple[Function, Function]]) -> None:
    """Replaces old functions by new ones in the modules of `_PACKAGES`, under whatever names."""
    new_by_id = {id(old): new for old, new in changes}
    # A replacement's own closure must keep FLA's function.
    seen = {id(function) for pair in _replacements() for function in pair}
    for module_name, names in _namespaces():
        package = module_name.partition(".")[0]
        for name, value in list(names.items()) if package in _PACKAGES else ():
            if id(value) in new_by_id:
                names[name] = new_by_id[id(value)]
            elif package != "fla":
                for cell in _cells(value, seen):
                    cell.cell_contents = new_by_id.get(id(cell.cell_contents), cell.cell_contents)


def _cells(value: object, seen: set[int]) -> Iterator[CellType]:
    """The closure of a function, and those of the functions in it.

    A transformers model looks FLA's function up at its import, and keeps it in a decorator's
    closure. The `kernels` package wraps the result in a Module.
    """
    if issubclass(type(value), Module):
        value = type(value).forward  # type: ignore[attr-defined]
    if type(value) is not FunctionType or id(value) in seen:
        return
    seen.add(id(value))
    for cell in value.__closure__ or ():
        try:
            contents = cell.cell_contents
        except ValueError:  # an empty cell
            continue
        yield cell
        yield from _cells(contents, seen)


def _names_out_of_reach() -> list[str]:
    originals = {id(original) for original, _ in _replacements()}
    return [
        f"{module_name}.{name}"
        for module_name, names in _namespaces()
        if module_name.partition(".")[0] not in _PACKAGES
        for name, value in list(names.items())
        if id(value) in originals
    ]


def _namespaces() -> list[tuple[str, dict[str, Any]]]:
    return [(name, getattr(module, "__dict__", {})) for name, module in list(sys.modules.items())]
