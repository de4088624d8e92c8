"""For ops that treat each row on its own, and so can take a tensor or a plain matrix."""

from collections.abc import Callable

import mlx.core as mx

from ..core.tensor import SparseTensor
from ..core.types import as_floats


def values_of(x: SparseTensor | mx.array) -> mx.array:
    """The ``(N, C)`` float features of a tensor, or the matrix itself."""
    return as_floats(x.values) if isinstance(x, SparseTensor) else as_floats(x, "x")


def map_rows[T: (SparseTensor, mx.array)](x: T, function: Callable[[mx.array], mx.array]) -> T:
    """``function`` of the features, as a tensor on the same coordinates if ``x`` is one.

    Args:
        x: A ``SparseTensor`` or an ``(N, C)`` matrix of floats.
        function: Takes ``(N, C)`` and gives ``(N, C')``.
    """
    result = function(values_of(x))
    return x.with_values(result) if isinstance(x, SparseTensor) else result
