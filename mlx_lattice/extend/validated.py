"""The differentiable kernels, behind checks of their arguments."""

from typing import Any

import mlx.core as mx

from .. import kernels
from ..core.quantized import QuantizedWeight, Weight, filters_of
from ..core.tensor import ARITHMETIC_OPS, INTEGER_OPS
from ..core.types import (
    ArrayLike,
    as_array,
    as_floats,
    as_matrix,
    check_fill,
    choice,
    integer,
    per_channel,
)
from ..kernels import RowMap, Segments, Table


def _expect(value: Any, kind: type, name: str) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def _mapped_rows(x: mx.array, rows: RowMap | None) -> int:
    if rows is None:
        return x.shape[0]
    _expect(rows, RowMap, "rows")
    if x.shape[0] != rows.sources:
        raise ValueError(f"expected features with {rows.sources} rows, got shape {x.shape}")
    return rows.rows.size


def gather_rows(x: ArrayLike, rows: RowMap | None, fill: float = 0) -> mx.array:
    """``x[rows]``, of shape ``(M, C)``.

    Args:
        x: An ``(N, C)`` matrix of any type.
        rows: For each of M results, a row of ``x`` or -1. None keeps every row.
        fill: What a result holds where its row is -1.
    """
    matrix = as_matrix(x, "x")
    _mapped_rows(matrix, rows)
    return kernels.gather_rows(matrix, rows, check_fill(fill, matrix.dtype, "fill"))


def join_rows(
    lhs: ArrayLike,
    rhs: ArrayLike,
    op: str,
    rows: tuple[RowMap | None, RowMap | None] = (None, None),
    fills: tuple[float, float] = (0, 0),
) -> mx.array:
    """``op(lhs[rows[0]], rhs[rows[1]])`` in one pass, of shape ``(M, C)``.

    Args:
        lhs: An ``(N, C)`` matrix.
        rhs: An ``(N', C)`` matrix. For ``'cat'`` its channels may differ, and follow the left's.
        op: add, sub, mul, div, maximum, minimum or cat; for integers also and, or, shl or shr.
        rows: Each side's map of M rows, as for ``gather_rows``.
        fills: What each side counts as where its row is -1.
    """
    left, right = as_matrix(lhs, "lhs"), as_matrix(rhs, "rhs")
    choice(op, (*ARITHMETIC_OPS, *INTEGER_OPS, "cat"), "op")
    counts, dtype = list(map(_mapped_rows, (left, right), rows)), mx.result_type(left, right)
    if counts[0] != counts[1] or (op != "cat" and left.shape[1] != right.shape[1]):
        raise ValueError(
            f"both sides must give one shape, got {(counts[0], left.shape[1])} and "
            f"{(counts[1], right.shape[1])}"
        )
    checked = check_fill(fills[0], dtype, "fills"), check_fill(fills[1], dtype, "fills")
    return kernels.join_rows(left, right, op, rows, checked)


def segment_sum(x: ArrayLike, segments: Segments, weights: ArrayLike | None = None) -> mx.array:
    """The sum of each segment's rows, of shape ``(segments.count, C)``. It is kept in float32.

    Args:
        x: A ``(segments.sources, C)`` matrix of floats.
        segments: The rows of each segment.
        weights: A factor for each of the ``segments.edges`` entries.
    """
    _expect(segments, Segments, "segments")
    factors = None if weights is None else per_channel(weights, segments.edges, "weights")
    return kernels.segment_sum(as_floats(x, "x"), segments, factors)


def segment_mean(x: ArrayLike, segments: Segments) -> mx.array:
    """The mean of each segment's rows, of shape ``(segments.count, C)``; 0 if it has none.

    Args:
        x: A ``(segments.sources, C)`` matrix of floats.
        segments: The rows of each segment.
    """
    _expect(segments, Segments, "segments")
    return kernels.segment_mean(as_floats(x, "x"), segments)


def segment_max(x: ArrayLike, segments: Segments) -> mx.array:
    """The maximum of each segment's rows, of shape ``(segments.count, C)``; 0 if it has none.

    NaN is kept, and the gradient goes to the first of equal values.

    Args:
        x: A ``(segments.sources, C)`` matrix of floats.
        segments: The rows of each segment.
    """
    _expect(segments, Segments, "segments")
    return kernels.segment_max(as_floats(x, "x"), segments)


def sampled_dot(a: ArrayLike, b: ArrayLike, segments: Segments) -> mx.array:
    """For each entry, its segment's row of ``a`` dot its own row of ``b``: float32 ``(edges,)``.

    Args:
        a: A ``(segments.count, C)`` matrix of floats.
        b: A ``(segments.sources, C)`` matrix of floats.
        segments: The rows of ``b`` that each row of ``a`` meets.
    """
    _expect(segments, Segments, "segments")
    left, right = as_floats(a, "a"), as_floats(b, "b")
    wanted = (segments.count, right.shape[1]), (segments.sources, right.shape[1])
    if (left.shape, right.shape) != wanted:
        raise ValueError(f"a and b must have shapes {wanted}, got {left.shape}, {right.shape}")
    dtype = mx.result_type(left, right)
    return kernels.sampled_dot(left.astype(dtype), right.astype(dtype), segments)


def checked_filters(weight: Weight, channels: int, taps: int, groups: int) -> kernels.Filters:
    """A weight as the kernels take it, once it is known to fit."""
    filters = weight if isinstance(weight, mx.array) else filters_of(weight)
    if len(filters.shape) != 3 or (
        isinstance(filters, mx.array) and filters.dtype not in kernels.FLOATS
    ):
        raise ValueError(f"weight must be floats of shape (O, K, I), got {filters.shape}")
    (outputs, own_taps, inputs), groups = filters.shape, integer(groups, "groups", 1)
    if own_taps != taps:
        raise ValueError(f"kernel_size has {taps} taps, but the weight has {own_taps}")
    if inputs * groups != channels:
        raise ValueError(
            f"the weight expects {inputs * groups} input channels, but x has {channels}"
        )
    if outputs % groups:
        raise ValueError(f"groups ({groups}) must divide the output channels ({outputs})")
    return filters


def gather_gemm(
    x: ArrayLike, weight: Weight, table: Table, bias: ArrayLike | None = None, *, groups: int = 1
) -> mx.array:
    """``out[r] = bias + sum_k weight[:, k, :] @ x[table.neighbours[k, r]]``: any convolution.

    The sum is over the taps that row r has, in float32. The result is ``(table.outputs, O)``, in
    the type of ``x``.

    Args:
        x: A ``(table.sources, I)`` matrix of floats.
        weight: ``(O, table.taps, I / groups)``, or a ``QuantizedWeight``.
        table: The row that each output reads by each tap.
        bias: ``(O,)``.
        groups: Into how many independent runs the input and output channels are cut.
    """
    _expect(table, Table, "table")
    values = as_floats(x, "x")
    given = weight if isinstance(weight, QuantizedWeight) else as_array(weight, "weight")
    filters = checked_filters(given, values.shape[1], table.taps, groups)
    shift = None if bias is None else per_channel(bias, filters.shape[0], "bias")
    return kernels.gather_gemm(values, filters, table, int(groups), kernels.Epilogue(shift))


def affine(
    x: ArrayLike,
    *,
    centre: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    relu: bool = False,
) -> mx.array:
    """``(x - centre) * scale + shift`` in one float32 pass, in the shape and type of ``x``.

    Args:
        x: An ``(N, C)`` matrix of floats.
        centre: ``(C,)``; 0 if left out.
        scale: ``(C,)``; 1 if left out.
        shift: ``(C,)``; 0 if left out.
        relu: Whether to apply ReLU afterwards.
    """
    values, named = as_floats(x, "x"), {"centre": centre, "scale": scale, "shift": shift}
    given: dict[str, Any] = {
        name: per_channel(vector, values.shape[1], name)
        for name, vector in named.items()
        if vector is not None
    }
    return kernels.affine(values, relu=bool(relu), **given)


def moments(x: ArrayLike) -> tuple[mx.array, mx.array]:
    """The float32 mean and variance (divisor N) of each column of an ``(N, C)`` matrix."""
    return kernels.moments(as_floats(x, "x"))
