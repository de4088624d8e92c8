"""The dense ops of the artifact dialect. Unlike raw MLX ops, these can be exported."""

import mlx.core as mx

from ..core.observe import observed
from ..core.types import ArrayLike, as_floats, choice, host_integers
from ..kernels import RowMap, gather_rows, int32


@observed
def embedding_lookup(indices: ArrayLike, weight: ArrayLike) -> mx.array:
    """``weight[indices]`` for a vector of row numbers, which are checked."""
    table = as_floats(weight, "weight")
    rows = host_integers(indices, "indices", 0, table.shape[0] - 1)
    return gather_rows(table, RowMap(int32(rows), table.shape[0]))


@observed
def elementwise(x: ArrayLike, *, kind: str) -> mx.array:
    """``'exp'``, or ``'round'`` with ties to even, on a matrix."""
    x = as_floats(x, "x")
    function = mx.exp if choice(kind, ("exp", "round"), "kind") == "exp" else mx.round
    return function(x.astype(mx.float32)).astype(x.dtype)


@observed
def softmax(x: ArrayLike) -> mx.array:
    """The softmax over the channels of a matrix, computed in float32."""
    x = as_floats(x, "x")
    return mx.softmax(x.astype(mx.float32), axis=1).astype(x.dtype)
