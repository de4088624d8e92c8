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


def _parts_of(thing: Any) -> Iterable[Any]:
    if isinstance(thing, list | tuple | dict):
        return thing.values() if isinstance(thing, dict) else thing
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, thing.keywords
    if inspect.ismethod(thing):
        return thing.__self__, thing.__func__
    if inspect.isfunction(thing):
        return thing.__defaults__, thing.__kwdefaults__, *_named_by(thing)
    if hasattr(thing, "__dict__") and not (inspect.ismodule(thing) or inspect.isclass(thing)):
        return [part for part in vars(thing).values() if isinstance(part, list | tuple | dict)]
    return ()


def modules_in(things: Any) -> Iterator[nn.Module]:
    """The modules that a function, or a tree of functions and modules, reaches."""
    pending, seen = [things], set[int]()
    while pending:
        if id(thing := pending.pop()) in seen:
            continue
        seen.add(id(thing))
        if isinstance(thing, nn.Module):
            yield thing
        else:
            pending += _parts_of(thing)
