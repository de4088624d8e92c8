"""An ``mx.array`` is a mutable handle on an immutable value. These functions see the value.

The native module answers at once. Without it MLX's public functions do, more slowly.
"""

import io
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .extension import native

# Another handle on the same value, which an assignment to the first does not reach.
alias: Callable[[mx.array], mx.array] = mx.array.__copy__


CONSTANTS: list[Any] = []
"""Arrays that never change, and caches of such. A compiled function may read them."""


def cached_constant(make: Callable[..., mx.array]) -> Callable[..., mx.array]:
    cache = lru_cache(maxsize=4096)(make)
    CONSTANTS.append(cache)
    return cache


def to_numpy(array: mx.array) -> NDArray[Any]:
    """A view of an array. If NumPy started the evaluation itself, MLX would drop its error."""
    mx.eval(array)
    return np.asarray(array)


def same_value(a: mx.array, b: mx.array) -> bool:
    """Whether two handles hold one value. Without the native module it walks a lazy one's graph."""
    if native is not None:
        return bool(native.value_id(a) == native.value_id(b))
    # MLX's drawing of a graph has one name for each value.
    drawing = io.StringIO()
    mx.export_to_dot(drawing, first=a, second=b)
    return not all(name in drawing.getvalue() for name in ('"first"', '"second"'))


def known_same(a: mx.array, b: mx.array) -> bool:
    """``same_value`` where that costs nothing, and otherwise False."""
    return native is not None and native.value_id(a) == native.value_id(b)


class Identity:
    """A value as a key. It holds the value, so no other can take its place."""

    def __init__(self, array: mx.array) -> None:
        self._array = alias(array)
        if native is None and start_evaluating(array):
            mx.eval(array)  # which drops its graph

    def __hash__(self) -> int:
        return hash(self._array.shape if native is None else native.value_id(self._array))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and same_value(self._array, other._array)


def may_be_in_transform() -> bool:
    """False only if no ``grad``, ``vmap`` or ``compile`` is tracing on this thread."""
    return native is None or native.in_transform()


def start_evaluating(array: mx.array) -> bool:
    """Begin to evaluate an array unless a transform is tracing it, and say which."""
    if native is not None and native.in_transform():
        return False
    try:
        mx.async_eval(array)
    except ValueError:
        return False
    return True


def is_traced(array: mx.array) -> bool:
    """Whether it depends on a transform's argument. If not, asking may begin to evaluate it."""
    # A new view, because MLX passes over an array that is evaluated already.
    return not start_evaluating(array[None]) if native is None else bool(native.is_traced(array))


def graph_size(arrays: list[mx.array]) -> int:
    """The number of distinct values in the arrays' lazy graphs, their own included."""
    drawing = io.StringIO()
    mx.export_to_dot(drawing, *arrays)
    return drawing.getvalue().count('"; }')
