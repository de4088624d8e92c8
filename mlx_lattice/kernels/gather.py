"""Row gather with fill, alone or fused with the operation of a join."""

from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx

from .autodiff import define, jvp_of
from .backends import FLOATS, portable
from .dispatch import backend
from .tables import RowMap


def gather_rows(x: mx.array, rows: RowMap | None, fill: float = 0) -> mx.array:
    """``x[rows]``, with ``fill`` where the row is -1. No map is the identity."""
    if rows is None:
        return x
    if x.shape[0] != rows.sources:
        raise ValueError(f"expected features with {rows.sources} rows, got shape {x.shape}")
    if x.dtype not in FLOATS:
        return portable.gather_rows(x, rows, fill)

    def transpose(grad: mx.array) -> mx.array:
        from .segment import segment_sum  # the two kernels are each other's transpose

        return gather_rows(grad, rows.inverse) if rows.distinct else segment_sum(grad, rows.readers)

    result: mx.array = define(
        lambda x: backend().gather_rows(x, rows, fill),
        [x],
        again=lambda x: gather_rows(x, rows, fill),
        vjp=lambda grad, _output, _x: [transpose(grad)],
        jvp=lambda tangents, _x: gather_rows(tangents[0], rows),
    )
    return result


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


def cut_like(vector: mx.array, arrays: Sequence[mx.array]) -> list[mx.array]:
    """The inverse of ``concatenate``, as views that copy nothing."""
    offsets = accumulate((array.size for array in arrays), initial=0)
    return [
        mx.as_strided(vector, array.shape, offset=offset).astype(array.dtype)
        for array, offset in zip(arrays, offsets)
    ]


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

    def unfused(lhs: mx.array, rhs: mx.array) -> mx.array:
        sides = gather_rows(lhs, rows[0], fills[0]), gather_rows(rhs, rows[1], fills[1])
        return portable.COMBINE[op](*sides)

    if dtype not in FLOATS:
        return unfused(lhs, rhs)
    result: mx.array = define(
        lambda lhs, rhs: backend().join_rows(lhs, rhs, op, rows, fills),
        [lhs, rhs],
        again=lambda lhs, rhs: join_rows(lhs, rhs, op, rows, fills),
        vjp=lambda grad, _output, lhs, rhs: mx.vjp(unfused, [lhs, rhs], [grad])[1],
        jvp=jvp_of(unfused),
    )
    return result
