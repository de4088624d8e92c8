"""Gathers, joins and segment reductions."""

from itertools import batched, chain, repeat

import mlx.core as mx

from ...tables import RowMap, Segments
from .. import JOIN_OPS, JoinMaps, plans
from .launch import UNUSED_FLOATS, UNUSED_ROWS, Grid, blocks, float_bits, launch, per_four

_MOST_PARTS = 24  # as in concatenate.metal
_PARTS, _SIZES = ([f"{name}{i}" for i in range(_MOST_PARTS)] for name in ("part", "size"))


def gather_rows(x: mx.array, rows: RowMap, fill: float) -> mx.array:
    shape = rows.rows.size, x.shape[1]
    sizes = {"sources": x.shape[0], "channels": x.shape[1], "fill": float_bits(fill)}
    inputs, outputs = {"x": x, "rows": rows.rows}, {"out": (shape, x.dtype)}
    return launch("gather_rows", x.dtype, inputs, sizes, outputs, per_four(*shape))[0]


def join_rows(
    lhs: mx.array, rhs: mx.array, op: str, rows: JoinMaps, fills: tuple[float, float]
) -> mx.array:
    count = lhs.shape[0] if rows[0] is None else rows[0].rows.size
    appended = rhs.shape[1] if op == "cat" else 0
    inputs, sizes = {"lhs": lhs, "rhs": rhs}, {"op": JOIN_OPS.index(op)}
    for name, x, side, fill in zip(("lhs", "rhs"), (lhs, rhs), rows, fills):
        inputs[f"{name}_rows"] = UNUSED_ROWS if side is None else side.rows
        sizes[f"{name}_mapped"], sizes[f"{name}_fill"] = side is not None, float_bits(fill)
        sizes[f"{name}_sources"], sizes[f"{name}_channels"] = x.shape
    outputs = {"out": ((count, lhs.shape[1] + appended), lhs.dtype)}
    shape = per_four(count, 4 * blocks(lhs.shape[1], 4) + appended)
    return launch("join_rows", lhs.dtype, inputs, sizes, outputs, shape)[0]


def concatenate(*arrays: mx.array) -> mx.array:
    if len(arrays) > _MOST_PARTS:
        return concatenate(*(concatenate(*some) for some in batched(arrays, _MOST_PARTS)))
    inputs = dict(zip(_PARTS, chain(arrays, repeat(max(arrays, key=lambda array: array.size)))))
    sizes = dict(zip(_SIZES, chain((array.size for array in arrays), repeat(0))))
    total, dtype = sum(sizes.values()), arrays[0].dtype
    shape = (total, 1, 1), (256, 1, 1)
    return launch("concatenate", dtype, inputs, sizes, {"out": ((total,), dtype)}, shape)[0]


def _reduction(
    x: mx.array, segments: Segments
) -> tuple[dict[str, mx.array], dict[str, int], tuple[Grid, Grid]]:
    """The inputs, sizes and launch shape that ``share_of`` in segments.h expects."""
    long, (sources, channels) = plans.long_segments(segments), x.shape
    inputs = {
        "x": x,
        "offsets": segments.offsets,
        "indices": segments.indices,
        "long_segments": long,
    }
    threads = max(blocks(channels, 4), 1)
    span = min(1 << (threads - 1).bit_length(), 32)
    across, rows_each = span * blocks(threads, span), 32 // span
    sizes = {"count": segments.count, "across": across, "sources": sources, "channels": channels}
    grid = across, rows_each * blocks(segments.count, rows_each) + 32 * long.size, 1
    return inputs, sizes, (grid, (span, 4 * rows_each, 1))


def segment_sum(x: mx.array, segments: Segments, weights: mx.array | None, mean: bool) -> mx.array:
    if levels := plans.two_levels(segments):
        pieces = segment_sum(x.astype(mx.float32), levels[0], weights, False)
        total = segment_sum(pieces, levels[1], None, False)
        return (total / mx.maximum(segments.lengths, 1)[:, None] if mean else total).astype(x.dtype)
    inputs, sizes, shape = _reduction(x, segments)
    inputs["weights"] = UNUSED_FLOATS if weights is None else weights
    sizes.update(weighted=weights is not None, mean=mean)
    outputs = {"out": ((segments.count, x.shape[1]), x.dtype)}
    return launch("segment_sum", x.dtype, inputs, sizes, outputs, shape)[0]


def segment_max(x: mx.array, segments: Segments) -> tuple[mx.array, mx.array]:
    if levels := plans.two_levels(segments):
        pieces, rows = segment_max(x, levels[0])
        values, best_piece = segment_max(pieces, levels[1])
        return values, mx.take_along_axis(rows, best_piece, axis=0)
    inputs, sizes, shape = _reduction(x, segments)
    extent = segments.count, x.shape[1]
    outputs = {"out": (extent, x.dtype), "winners": (extent, mx.int32)}
    values, winners = launch("segment_max", x.dtype, inputs, sizes, outputs, shape)
    return values, winners


def segment_route(x: mx.array, winners: mx.array, segments: Segments) -> mx.array:
    shape = segments.count, x.shape[1]
    inputs = {"x": x, "winners": winners, "offsets": segments.offsets, "indices": segments.indices}
    sizes, outputs = {"sources": x.shape[0], "channels": x.shape[1]}, {"out": (shape, x.dtype)}
    return launch("segment_route", x.dtype, inputs, sizes, outputs, per_four(*shape))[0]


def sampled_dot(a: mx.array, b: mx.array, segments: Segments) -> mx.array:
    inputs = {"a": a, "b": b, "owners": plans.owners(segments), "indices": segments.indices}
    sizes = {"sources": b.shape[0], "channels": b.shape[1]}
    outputs, shape = {"out": ((segments.edges,), mx.float32)}, ((segments.edges, 1, 1), (128, 1, 1))
    return launch("sampled_dot", a.dtype, inputs, sizes, outputs, shape)[0]
