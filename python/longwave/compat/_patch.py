"""Monkey-patches FLA's functions with Longwave's, reversibly."""

import sys
import warnings
from collections.abc import Callable, Iterable
from functools import cache, wraps
from importlib import import_module
from typing import Any

from longwave.compat import _fla_based, _fla_comba
from longwave.compat._arguments import UnsupportedError

Function = Callable[..., Any]

_FUNCTIONS: tuple[Function, ...] = (
    _fla_based.fused_chunk_based,
    _fla_based.parallel_based,
    _fla_comba.chunk_comba,
    _fla_comba.chunk_gated_delta_rule,
    _fla_comba.fused_recurrent_comba,
    _fla_comba.fused_recurrent_gated_delta_rule,
)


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

    Models that exist already are included. Code outside FLA that has imported one of the functions
    by name keeps FLA's, so patch before that import.

    Args:
        fallback: a call that Longwave cannot serve goes to FLA's function, with a RuntimeWarning.
            With False it raises ValueError. Of several patches in force, the latest decides.

    Returns:
        A context manager, which also has an `undo()` method.
    """
    _rebind(_replacements())
    _active.append(Patch(fallback))
    return _active[-1]


@cache
def _replacements() -> list[tuple[Function, Function]]:
    """Each of FLA's functions, with its replacement."""
    operators = import_module("fla.ops")
    pairs = [(getattr(operators, ours.__name__), ours) for ours in _FUNCTIONS]
    return [(original, _wrap(original, ours)) for original, ours in pairs]


def _wrap(original: Function, ours: Function) -> Function:
    @wraps(ours)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _active:  # a reference to this function may outlive the patch
            try:
                return ours(*args, **kwargs)
            except UnsupportedError as reason:
                if not _active[-1]._fallback:
                    raise
                message = f"Longwave leaves this {ours.__name__} to FLA. {reason}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return original(*args, **kwargs)

    return wrapper


def _rebind(changes: Iterable[tuple[Function, Function]]) -> None:
    """Replaces old functions by new ones in all of FLA's modules, under whatever names."""
    new_by_id = {id(old): new for old, new in changes}
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == "fla":
            for name, value in list(vars(module).items()):
                if id(value) in new_by_id:
                    setattr(module, name, new_by_id[id(value)])
