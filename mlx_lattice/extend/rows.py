"""For ops that treat each row on its own, and so can take a tensor or a plain matrix."""

import math
from collections.abc import Callable

import mlx.core as mx

from ..core.tensor import SparseTensor
from ..core.types import as_array, as_floats


def values_of(x: SparseTensor | mx.array) -> mx.array:
    """The ``(N, C)`` float features of a tensor, or the matrix itself."""
    return as_floats(x.values) if isinstance(x, SparseTensor) else as_floats(x, "x")


def map_rows[T: (SparseTensor, mx.array)](x: T, function: Callable[[mx.array], mx.array]) -> T:
    """``function`` of the features, as a tensor on the same coordinates if ``x`` is one.

    Args:
        x: A ``SparseTensor``, or floats of shape ``(..., C)``, whose leading axes count as rows.
        function: Takes ``(N, C)`` and gives ``(N, C')``.
    """
    if isinstance(x, SparseTensor):
        return x.with_values(function(values_of(x)))
    array = as_array(x, "x")
    if array.ndim in (0, 2):
        return function(values_of(array))
    *leading, channels = array.shape
    result = function(values_of(array.reshape(math.prod(leading), channels)))
    return result.reshape(*leading, result.shape[1])
