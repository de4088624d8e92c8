"""What ``compile`` and ``checkpoint`` return."""

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, Self

import mlx.core as mx
from mlx.nn import Module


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


def modules_named_in(tree: Any) -> list[Module]:
    """The modules that a tree names outright: as leaves, or as the owners of its methods."""
    if isinstance(tree, Module):
        return [tree]
    if isinstance(tree, MethodType):
        return modules_named_in(tree.__self__)
    if isinstance(tree, Wrapper):
        return modules_named_in(tree._parts)  # noqa: SLF001
    if isinstance(tree, dict):
        return modules_named_in(list(tree.values()))
    if isinstance(tree, list | tuple):
        return [module for part in tree for module in modules_named_in(part)]
    return []
