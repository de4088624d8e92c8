"""Putting arrays together: the rows of a join, and whole arrays end to end."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import mlx.core as mx

from .autodiff import define, jvp_of
from .backends import FLOATS, JoinMaps, portable
from .dispatch import backend, backend_name
from .segment import gather_rows
from .tables import RowMap


def concatenate(arrays: Sequence[mx.array]) -> mx.array:
    """The elements of any number of float arrays, end to end, as one vector."""
    dtype = mx.result_type(*arrays)
    result: mx.array = define(
        lambda *arrays: backend().concatenate(*arrays),
        [array.astype(dtype) for array in arrays],
        again=lambda *arrays: concatenate(arrays),
        vjp=lambda grad, _output, *arrays: cut_like(grad, arrays),
        jvp=jvp_of(portable.concatenate),
    )
    return result


def forked(x: mx.array) -> tuple[mx.array, mx.array]:
    """``x`` for two readers, whose gradients we then add: MLX's CPU would do it on one thread."""
    if x.dtype not in FLOATS or backend_name() != "native":
        return x, x
    both: tuple[mx.array, mx.array] = define(
        lambda x: (x, x),
        [x],
        again=forked,
        vjp=lambda grads, _outputs, _x: [join_rows(grads[0], grads[1], "add")],
        jvp=lambda tangents, _x: (tangents[0], tangents[0]),
        vmap=lambda axes, x: ((x, x), (axes[0], axes[0])),
    )
    return both


def cut_like(vector: mx.array, arrays: Sequence[mx.array]) -> list[mx.array]:
    """The inverse of ``concatenate``, as views that copy nothing."""
    offsets = accumulate((array.size for array in arrays), initial=0)
    return [
        mx.as_strided(vector, array.shape, offset=offset).astype(array.dtype)
        for array, offset in zip(arrays, offsets)
    ]


def split_rows(x: mx.array, offsets: Sequence[int]) -> list[mx.array]:
    """``x[offsets[i]:offsets[i + 1]]`` for each i, where the offsets run from 0 to the end.

    A slice each would cost the gradient one pass over ``x`` for each, and in one split MLX lists
    every result with every other. So the splits form a tree.
    """
    if len(offsets) <= 2:
        return [x] * (len(offsets) - 1)
    step = -(-(len(offsets) - 1) // 32)
    groups = [offsets[i : i + step + 1] for i in range(0, len(offsets) - 1, step)]
    parts = mx.split(x, [group[0] - offsets[0] for group in groups[1:]])
    return [piece for part, group in zip(parts, groups) for piece in split_rows(part, group)]


def _unfused_join(
    op: str, rows: JoinMaps, fills: tuple[float, float], lhs: mx.array, rhs: mx.array
) -> mx.array:
    sides = gather_rows(lhs, rows[0], fills[0]), gather_rows(rhs, rows[1], fills[1])
    return portable.COMBINE[op](*sides)


def join_rows_backward(
    grad: mx.array,
    lhs: mx.array,
    rhs: mx.array,
    op: str,
    rows: JoinMaps,
    fills: tuple[float, float],
) -> tuple[mx.array, mx.array]:
    """The join itself is only traced here, and never evaluated."""
    by_lhs, by_rhs = mx.vjp(partial(_unfused_join, op, rows, fills), [lhs, rhs], [grad])[1]
    return by_lhs, by_rhs


def join_rows(
    lhs: mx.array,
    rhs: mx.array,
    op: str,
    rows: tuple[RowMap | None, RowMap | None] = (None, None),
    fills: tuple[float, float] = (0, 0),
) -> mx.array:
    """``op(lhs[rows[0]], rhs[rows[1]])`` with fills, for an op of ``portable.COMBINE``."""
    dtype = mx.result_type(lhs, rhs)
    lhs, rhs = lhs.astype(dtype), rhs.astype(dtype)

    unfused = partial(_unfused_join, op, rows, fills)
    if dtype not in FLOATS:
        return unfused(lhs, rhs)
    result: mx.array = define(
        lambda lhs, rhs: backend().join_rows(lhs, rhs, op, rows, fills),
        [lhs, rhs],
        again=lambda lhs, rhs: join_rows(lhs, rhs, op, rows, fills),
        vjp=lambda grad, _output, lhs, rhs: join_rows_backward(grad, lhs, rhs, op, rows, fills),
        jvp=jvp_of(unfused),
    )
    return result
