"""What ``compile`` and ``checkpoint`` return, and how they find the modules of a function."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, Self

import mlx.core as mx
from mlx import nn


class Wrapper:
    """Stands in for a function. A closure would go on calling the original in a model's copy.

    ``parts`` are the arguments from which the subclass makes it again.
    """

    def __init__(self, function: Callable[..., Any], parts: tuple[Any, ...]) -> None:
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self._function, self._parts = function, parts

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._parts

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(mx.random.state)] = mx.random.state
        return type(self)(*copy.deepcopy(self._parts, memo))


def _named_by(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents
    yield from map(function.__globals__.get, function.__code__.co_names)


def modules_in(thing: Any, seen: set[int]) -> Iterator[nn.Module]:
    """The modules that a function or a tree reaches, but for the ids in ``seen``."""
    if id(thing) in seen:
        return
    seen.add(id(thing))
    parts: Iterable[Any] = ()
    if isinstance(thing, nn.Module):
        yield thing
    elif isinstance(thing, list | tuple | dict):
        parts = thing.values() if isinstance(thing, dict) else thing
    elif isinstance(thing, functools.partial):
        parts = thing.func, thing.args, thing.keywords
    elif inspect.ismethod(thing):
        parts = thing.__self__, thing.__func__
    elif inspect.isfunction(thing):
        parts = [thing.__defaults__, thing.__kwdefaults__, *_named_by(thing)]
    elif hasattr(thing, "__dict__") and not (inspect.ismodule(thing) or inspect.isclass(thing)):
        parts = [part for part in vars(thing).values() if isinstance(part, list | tuple | dict)]
    for part in parts:
        yield from modules_in(part, seen)
