"""The dense ops of the artifact dialect. Unlike raw MLX ops, these can be exported."""

import mlx.core as mx

from .. import kernels
from ..core.records import Embedding, Rowwise, Value, emit
from ..core.tensor import SparseTensor
from ..core.types import ArrayLike, as_floats, choice, host_integers
from ..extend import RowMap, gather_rows, map_rows, primitive
from ..kernels import int32


def embedding_lookup(indices: ArrayLike, weight: ArrayLike) -> mx.array:
    """``weight[indices]`` for a vector of row numbers, which are checked.

    Args:
        indices: ``(N,)`` integers.
        weight: ``(V, C)``.
    """
    table = as_floats(weight, "weight")
    rows = host_integers(indices, "indices", 0, table.shape[0] - 1)
    y = gather_rows(table, RowMap.trusted(int32(rows), table.shape[0]))
    emit(Embedding("embedding_lookup", Value(y), indices, weight))
    return y


def elementwise(x: ArrayLike, *, kind: str) -> mx.array:
    """``'exp'``, or ``'round'`` with ties to even, on a matrix.

    Args:
        x: An ``(N, C)`` matrix.
        kind: One of those two.
    """
    x = as_floats(x, "x")
    function = mx.exp if choice(kind, ("exp", "round"), "kind") == "exp" else mx.round
    y = function(x.astype(mx.float32)).astype(x.dtype)
    emit(Rowwise("elementwise", Value(y), x, "elementwise", {"kind": kind}))
    return y


def softmax[T: (SparseTensor, mx.array)](x: T) -> T:
    """The softmax over the channels of a tensor, or of floats of shape ``(..., C)``."""

    def of_rows(values: mx.array) -> mx.array:
        y = kernels.softmax(values)
        emit(Rowwise("softmax", Value(y), values, "softmax", {"axis": -1}))
        return y

    return map_rows(x, of_rows)


@primitive
def log_softmax[T: (SparseTensor, mx.array)](x: T) -> T:
    """The logarithm of ``softmax``, which stays finite where the softmax rounds to 0."""
    return map_rows(x, lambda values: kernels.softmax(values, logarithm=True))
