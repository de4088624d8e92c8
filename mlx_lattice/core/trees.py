"""Takes the sparse tensors out of a tree, which MLX's transforms cannot see into, and back in."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import mlx.core as mx

from .coordinates import Coordinates
from .tensor import SparseTensor


def map_leaves(function: Callable[[Any], Any], tree: Any, whole: Any = ()) -> Any:
    """The tree with ``function`` of each leaf. A container in which nothing changes is kept.

    Lists, tuples, dicts and dataclasses are containers, unless they are instances of ``whole``.
    """
    before: dict[Any, Any]
    if isinstance(tree, whole):
        return function(tree)
    if isinstance(tree, list | tuple):
        before = dict(enumerate(tree))
    elif isinstance(tree, dict):
        before = dict(tree)
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        before = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    else:
        return function(tree)
    after = {key: map_leaves(function, value, whole) for key, value in before.items()}
    if all(after[key] is value for key, value in before.items()):
        return tree
    if isinstance(tree, list | tuple):
        return getattr(type(tree), "_make", type(tree))(after.values())
    rebuilt = copy.copy(tree)
    for key, value in after.items():
        (dict.__setitem__ if isinstance(tree, dict) else object.__setattr__)(rebuilt, key, value)
    return rebuilt


class Slot:
    """Where an array was taken from, with the geometry of its tensor if it had one."""

    def __init__(self, coordinates: Coordinates | None = None, batches: int = 0) -> None:
        self.coordinates, self.batches = coordinates, batches


class Skeleton(NamedTuple):
    """A tree with slots in place of its arrays and tensors."""

    tree: Any
    whole: Any = ()

    def filled(self, arrays: Iterable[mx.array]) -> Any:
        remaining = iter(arrays)

        def fill(leaf: Any) -> Any:
            if not isinstance(leaf, Slot):
                return leaf
            if leaf.coordinates is None:
                return next(remaining)
            return SparseTensor.on(leaf.coordinates, next(remaining), leaf.batches)

        return map_leaves(fill, self.tree, self.whole)


def take_arrays(tree: Any, whole: Any = ()) -> tuple[list[mx.array], Skeleton]:
    arrays: list[mx.array] = []

    def take(leaf: Any) -> Any:
        if isinstance(leaf, SparseTensor):
            arrays.append(leaf.values)
            return Slot(leaf.coordinates, leaf.declared_batches)
        if isinstance(leaf, mx.array):
            arrays.append(leaf)
            return Slot()
        return leaf

    return arrays, Skeleton(map_leaves(take, tree, whole), whole)
