"""Each kernel's gradients as a plain function, for an autograd other than MLX's.

None evaluates its forward pass again. MLX's own rules call the same code.
"""

from collections.abc import Sequence

import mlx.core as mx

from .. import kernels
from ..core.types import ArrayLike, as_array, as_floats, per_channel, positive
from ..kernels import AttentionGroups, RowMap, Segments, Table
from . import validated
from .validated import attention_options, checked_filters, checked_heads, expect


def _shaped(value: ArrayLike, name: str, *shape: int | None) -> mx.array:
    array = as_array(value, name)
    fits = array.ndim == len(shape) and all(n in (None, own) for n, own in zip(shape, array.shape))
    if not fits:
        wanted = ", ".join("C" if n is None else str(n) for n in shape)
        raise ValueError(f"{name} must have shape ({wanted}), got {array.shape}")
    return array


def _by_segment(grad: ArrayLike, segments: Segments) -> mx.array:
    expect(segments, Segments, "segments")
    return as_floats(_shaped(grad, "grad", segments.count, None), "grad")


def gather_gemm_backward(
    grad: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    table: Table,
    groups: int = 1,
    wanted: Sequence[bool] = (True, True, True),
) -> tuple[mx.array | None, mx.array | None, mx.array | None]:
    """The gradients of ``gather_gemm``'s ``x``, weight and bias. The last two are float32.

    Args:
        grad: The gradient of the result, ``(table.outputs, O)``.
        x: The input, ``(table.sources, I)``.
        weight: The weight, ``(O, table.taps, I / groups)``.
        table: The row that each output read by each tap.
        groups: Into how many independent runs the channels are cut.
        wanted: Three flags, for the gradients to compute. The others are None.
    """
    expect(table, Table, "table")
    if len(wanted) != 3:
        raise ValueError(f"wanted must have three flags, for x, weight and bias, got {wanted}")
    values, filters = as_floats(_shaped(x, "x", table.sources, None)), as_array(weight, "weight")
    checked_filters(filters, values.shape[1], table.taps, groups)
    given = _shaped(grad, "grad", table.outputs, len(filters)).astype(values.dtype)
    return kernels.gather_gemm_backward(given, values, filters, table, int(groups), wanted)


def gather_rows_backward(grad: ArrayLike, rows: RowMap | None) -> mx.array:
    """The gradient of ``gather_rows``'s ``x``, of shape ``(rows.sources, C)``.

    Args:
        grad: The gradient of the result, ``(M, C)``.
        rows: The map of M rows that was read, or None if all were read in order.
    """
    if rows is None:
        return as_floats(grad, "grad")
    expect(rows, RowMap, "rows")
    given = as_floats(_shaped(grad, "grad", rows.rows.size, None), "grad")
    return kernels.gather_rows_backward(given, rows)


def join_rows_backward(
    grad: ArrayLike,
    lhs: ArrayLike,
    rhs: ArrayLike,
    op: str,
    rows: tuple[RowMap | None, RowMap | None] = (None, None),
    fills: tuple[float, float] = (0, 0),
) -> tuple[mx.array, mx.array]:
    """The gradients of ``join_rows``'s two sides.

    Args:
        grad: The gradient of the result.
        lhs: The left side, an ``(N, C)`` matrix of floats.
        rhs: The right side.
        op: How they were combined.
        rows: Each side's map.
        fills: What each side counted as where its row is -1.
    """
    left, right = as_floats(lhs, "lhs"), as_floats(rhs, "rhs")
    lazy = validated.join_rows(left, right, op, rows, fills)
    given = _shaped(grad, "grad", *lazy.shape).astype(lazy.dtype)
    return kernels.join_rows_backward(given, left, right, op, rows, fills)


def segment_sum_backward(
    grad: ArrayLike, segments: Segments, weights: ArrayLike | None = None
) -> mx.array:
    """The gradient of ``segment_sum``'s ``x``. The weights' is ``sampled_dot(grad, x, segments)``.

    Args:
        grad: The gradient of the result, ``(segments.count, C)``.
        segments: The rows of each segment.
        weights: A factor for each of the ``segments.edges`` entries.
    """
    given = _by_segment(grad, segments)
    factors = None if weights is None else per_channel(weights, segments.edges, "weights")
    return kernels.segment_sum_backward(given, segments, factors)


def segment_mean_backward(grad: ArrayLike, segments: Segments) -> mx.array:
    """The gradient of ``segment_mean``'s ``x``, of shape ``(segments.sources, C)``.

    Args:
        grad: The gradient of the result, ``(segments.count, C)``.
        segments: The rows of each segment.
    """
    return kernels.segment_mean_backward(_by_segment(grad, segments), segments)


def segment_max_backward(grad: ArrayLike, rows: ArrayLike, segments: Segments) -> mx.array:
    """The gradient of ``segment_max``'s ``x``, of shape ``(segments.sources, C)``.

    Args:
        grad: The gradient of the maxima, ``(segments.count, C)``.
        rows: The second result of ``segment_max_with_rows``.
        segments: The rows of each segment.
    """
    given = _by_segment(grad, segments)
    winners = _shaped(rows, "rows", *given.shape).astype(mx.int32)
    return kernels.segment_max_backward(given, winners, segments)


def sampled_dot_backward(
    grad: ArrayLike, a: ArrayLike, b: ArrayLike, segments: Segments
) -> tuple[mx.array, mx.array]:
    """The gradients of ``sampled_dot``'s two matrices.

    Args:
        grad: The gradient of the result, ``(segments.edges,)``.
        a: The ``(segments.count, C)`` matrix.
        b: The ``(segments.sources, C)`` matrix.
        segments: The rows of ``b`` that each row of ``a`` met.
    """
    lazy = validated.sampled_dot(a, b, segments)
    given = per_channel(grad, lazy.size, "grad")
    return kernels.sampled_dot_backward(given, as_floats(a), as_floats(b), segments)


def affine_backward(
    grad: ArrayLike,
    x: ArrayLike,
    centre: ArrayLike,
    scale: ArrayLike,
    rectified: ArrayLike | None = None,
) -> tuple[mx.array, ...]:
    """The gradients of ``affine``'s ``x``, centre, scale and shift.

    Args:
        grad: The gradient of the result, ``(N, C)``.
        x: The input, ``(N, C)``.
        centre: The ``(C,)`` values that were subtracted.
        scale: The ``(C,)`` factors.
        rectified: The result, if ReLU was applied.
    """
    values = as_floats(x, "x")
    given = _shaped(grad, "grad", *values.shape).astype(values.dtype)
    gate = None
    if rectified is not None:
        gate = _shaped(rectified, "rectified", *values.shape).astype(values.dtype)
    middle, gain = (per_channel(v, values.shape[1], "centre and scale") for v in (centre, scale))
    return kernels.affine_backward(given, values, middle, gain, gate)


def normalize_backward(
    grad: ArrayLike, x: ArrayLike, scale: ArrayLike, moments: ArrayLike, *, eps: float = 1e-5
) -> tuple[mx.array, mx.array, mx.array]:
    """The gradients of ``normalize``'s ``x``, scale and shift.

    Args:
        grad: The gradient of the first result, ``(N, C)``.
        x: The input, ``(N, C)``.
        scale: The ``(C,)`` factors.
        moments: The second result.
        eps: What kept the divisor from 0.
    """
    values = as_floats(x, "x")
    given = _shaped(grad, "grad", *values.shape).astype(values.dtype)
    saved = _shaped(moments, "moments", 2, values.shape[1]).astype(mx.float32)
    gain = per_channel(scale, values.shape[1], "scale")
    return kernels.normalize_backward(values, gain, saved, given, None, positive(eps, "eps"))


def attention_backward(
    grad: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    results: Sequence[ArrayLike],
    groups: AttentionGroups,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
) -> tuple[mx.array, ...]:
    """The gradients of ``attention``'s ``q``, ``k`` and ``v``, on the back end that it ran on.

    Args:
        grad: The gradient of the first result, shaped like ``q``.
        q: The queries.
        k: The keys.
        v: The values.
        results: Both results of ``attention``.
        groups: Which rows attended to which.
        scale: What multiplied each dot product.
        dropout: The chance that a weight was dropped.
        seed: The seed that fixed which. It is needed with dropout.
    """
    if dropout and seed is None:
        raise ValueError("with dropout, attention and its backward need the same seed")
    q, k, v = checked_heads(q, k, v)
    options = attention_options(q, k, groups, scale, dropout, seed)
    out, given = (
        _shaped(a, "grad and result", *q.shape).astype(q.dtype) for a in (results[0], grad)
    )
    softmax = _shaped(results[1], "the second result", len(q), 2 * q.shape[1]).astype(mx.float32)
    return tuple(kernels.attention_backward([q, k, v, out, softmax, given], groups, options)[:3])
