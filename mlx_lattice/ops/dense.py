"""The dense ops of the artifact dialect. Unlike raw MLX ops, these can be exported."""

import mlx.core as mx

from ..core.records import Embedding, Rowwise, Value, emit
from ..core.types import ArrayLike, as_floats, choice, host_integers
from ..extend import RowMap, gather_rows
from ..kernels import int32


def embedding_lookup(indices: ArrayLike, weight: ArrayLike) -> mx.array:
    """``weight[indices]`` for a vector of row numbers, which are checked."""
    table = as_floats(weight, "weight")
    rows = host_integers(indices, "indices", 0, table.shape[0] - 1)
    y = gather_rows(table, RowMap.trusted(int32(rows), table.shape[0]))
    emit(Embedding("embedding_lookup", Value(y), indices, weight))
    return y


def elementwise(x: ArrayLike, *, kind: str) -> mx.array:
    """``'exp'``, or ``'round'`` with ties to even, on a matrix."""
    x = as_floats(x, "x")
    function = mx.exp if choice(kind, ("exp", "round"), "kind") == "exp" else mx.round
    y = function(x.astype(mx.float32)).astype(x.dtype)
    emit(Rowwise("elementwise", Value(y), x, "elementwise", {"kind": kind}))
    return y


def softmax(x: ArrayLike) -> mx.array:
    """The softmax over the channels of a matrix, computed in float32."""
    x = as_floats(x, "x")
    y = mx.softmax(x.astype(mx.float32), axis=1).astype(x.dtype)
    emit(Rowwise("softmax", Value(y), x, "softmax", {"axis": -1}))
    return y
