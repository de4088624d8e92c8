"""The differentiable kernels, behind checks of their arguments."""

import math
import numbers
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
    chance,
    check_fill,
    choice,
    integer,
    per_channel,
    positive,
)
from ..kernels import AttentionGroups, RowMap, Segments, Table


def expect(value: Any, kind: type, name: str) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def mapped_rows(x: mx.array, rows: RowMap | None) -> int:
    if rows is None:
        return x.shape[0]
    expect(rows, RowMap, "rows")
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
    mapped_rows(matrix, rows)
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
    counts, dtype = list(map(mapped_rows, (left, right), rows)), mx.result_type(left, right)
    if counts[0] != counts[1] or (op != "cat" and left.shape[1] != right.shape[1]):
        raise ValueError(
            f"both sides must give one shape, got {(counts[0], left.shape[1])} and "
            f"{(counts[1], right.shape[1])}"
        )
    checked = check_fill(fills[0], dtype, "fills"), check_fill(fills[1], dtype, "fills")
    return kernels.join_rows(left, right, op, rows, checked)


def segment_sum(x: ArrayLike, segments: Segments, weights: ArrayLike | None = None) -> mx.array:
    """The sum of each segment's rows, of shape ``(segments.count, C)``. It accumulates in float32.

    Args:
        x: A ``(segments.sources, C)`` matrix of floats.
        segments: The rows of each segment.
        weights: A factor for each of the ``segments.edges`` entries.
    """
    expect(segments, Segments, "segments")
    factors = None if weights is None else per_channel(weights, segments.edges, "weights")
    return kernels.segment_sum(as_floats(x, "x"), segments, factors)


def segment_mean(x: ArrayLike, segments: Segments) -> mx.array:
    """The mean of each segment's rows, of shape ``(segments.count, C)``; 0 if it has none.

    Args:
        x: A ``(segments.sources, C)`` matrix of floats.
        segments: The rows of each segment.
    """
    expect(segments, Segments, "segments")
    return kernels.segment_mean(as_floats(x, "x"), segments)


def segment_max(x: ArrayLike, segments: Segments) -> mx.array:
    """The maximum of each segment's rows, of shape ``(segments.count, C)``; 0 if it has none.

    NaN is kept, and the gradient goes to the first of equal values.

    Args:
        x: A ``(segments.sources, C)`` matrix of floats.
        segments: The rows of each segment.
    """
    expect(segments, Segments, "segments")
    return kernels.segment_max(as_floats(x, "x"), segments)


def segment_max_with_rows(x: ArrayLike, segments: Segments) -> tuple[mx.array, mx.array]:
    """``segment_max``, and the int32 row of ``x`` that gave each maximum; -1 if there is none.

    Args:
        x: A ``(segments.sources, C)`` matrix of floats.
        segments: The rows of each segment.
    """
    expect(segments, Segments, "segments")
    return kernels.segment_max_with_rows(as_floats(x, "x"), segments)


def sampled_dot(a: ArrayLike, b: ArrayLike, segments: Segments) -> mx.array:
    """For each entry, its segment's row of ``a`` dot its own row of ``b``: float32 ``(edges,)``.

    Args:
        a: A ``(segments.count, C)`` matrix of floats.
        b: A ``(segments.sources, C)`` matrix of floats.
        segments: The rows of ``b`` that each row of ``a`` meets.
    """
    expect(segments, Segments, "segments")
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
    expect(table, Table, "table")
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


def normalize(
    x: ArrayLike, scale: ArrayLike, shift: ArrayLike, *, eps: float = 1e-5
) -> tuple[mx.array, mx.array]:
    """Batch normalization by the rows' own statistics, and those as ``(2, C)``: mean and variance.

    Only the first result has a gradient.

    Args:
        x: An ``(N, C)`` matrix of floats.
        scale: ``(C,)``, which multiplies the normalized values.
        shift: ``(C,)``, added last.
        eps: Keeps the divisor from 0.
    """
    values = as_floats(x, "x")
    gain, offset = (per_channel(v, values.shape[1], "scale and shift") for v in (scale, shift))
    zeros = kernels.constant(values.shape[1], 0)
    running = kernels.Running(zeros, zeros, 0)
    y, own, *_ = kernels.normalize(values, gain, offset, None, running, positive(eps, "eps"), False)
    return y, mx.stop_gradient(own)


def attention_options(
    q: mx.array, k: mx.array, groups: AttentionGroups, scale: Any, dropout: float, seed: int | None
) -> kernels.AttentionOptions:
    """The options as the kernels take them, once they and the groups are known to fit."""
    expect(groups, AttentionGroups, "groups")
    if (wanted := (groups.queries.sources, groups.keys.sources)) != (q.shape[0], k.shape[0]):
        raise ValueError(f"the groups are of {wanted} rows, but q and k are {q.shape}, {k.shape}")
    if scale is not None and not (isinstance(scale, numbers.Real) and math.isfinite(scale)):
        raise ValueError(f"scale must be a finite number, got {scale!r}")
    number = None if seed is None else integer(seed, "seed", 0, 2**63 - 1)
    dropping = kernels.Dropping.drawn(dropout, number) if chance(dropout, "dropout") else None
    factor = q.shape[2] ** -0.5 if scale is None else float(scale)
    return kernels.AttentionOptions(factor, None, dropping)


def checked_heads(q: ArrayLike, k: ArrayLike, v: ArrayLike) -> list[mx.array]:
    arrays = [as_array(value, name) for value, name in zip((q, k, v), "qkv")]
    kinds = {(array.shape[1:], array.dtype) for array in arrays}
    is_usable = arrays[0].ndim == 3 and arrays[0].shape[2] and arrays[0].dtype in kernels.FLOATS
    if len(kinds) > 1 or not is_usable or len(arrays[1]) != len(arrays[2]):
        raise ValueError(
            "q, k and v must be floats of shape (rows, heads, size) that agree in type, heads and "
            f"size, and k and v in rows; got {', '.join(f'{a.dtype} {a.shape}' for a in arrays)}"
        )
    return arrays


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    groups: AttentionGroups,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
) -> tuple[mx.array, mx.array]:
    """The kernel of ``ops.segment_attention``: its result, and a record for ``attention_backward``.

    Args:
        q: The queries, ``(rows, heads, size)`` floats.
        k: The keys, ``(key_rows, heads, size)``, in the same type.
        v: The values, shaped and typed like the keys.
        groups: Which rows attend to which.
        scale: What multiplies each dot product; ``size ** -0.5`` by default.
        dropout: The chance that a weight is set to zero, while the rest are scaled up.
        seed: Fixes which weights are dropped. By default MLX's random state does.
    """
    q, k, v = checked_heads(q, k, v)
    options = attention_options(q, k, groups, scale, dropout, seed)
    out, softmax = kernels.attention_with_softmax(q, k, v, groups, options)
    return out, mx.stop_gradient(softmax)


def moments(x: ArrayLike) -> tuple[mx.array, mx.array]:
    """The float32 mean and variance (divisor N) of each column of an ``(N, C)`` matrix."""
    return kernels.moments(as_floats(x, "x"))
