"""The Apple GPU back end: launches of the sources in ``metal/``."""

import math
from functools import partial

import mlx.core as mx

from ..tables import RandomStreams, RowMap, Segments, Table, int32
from . import JOIN_OPS, JoinMaps, Weighted, native, norm, plans, portable
from .launch import Grid, launch, per_element
from .plans import TILE

_F32 = mx.float32
_UNUSED_ROWS, _UNUSED_FLOATS = mx.array([0] * 8), mx.array([0.0] * 8)


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def gather_rows(x: mx.array, rows: RowMap, fill: float) -> mx.array:
    shape = rows.rows.size, x.shape[1]
    inputs = {"x": x, "rows": rows.rows, "fills": mx.array([float(fill)] * 8)}
    sizes = {"sources": x.shape[0], "channels": x.shape[1]}
    return launch(
        "gather_rows", x.dtype, inputs, sizes, {"out": (shape, x.dtype)}, per_element(*shape)
    )[0]


def join_rows(
    lhs: mx.array, rhs: mx.array, op: str, rows: JoinMaps, fills: tuple[float, float]
) -> mx.array:
    count = lhs.shape[0] if rows[0] is None else rows[0].rows.size
    shape = count, lhs.shape[1] + (rhs.shape[1] if op == "cat" else 0)
    inputs = {"lhs": lhs, "rhs": rhs, "fills": mx.array([*map(float, fills)] * 4)}
    sizes = {"op": JOIN_OPS.index(op), "channels": shape[1]}
    for name, x, side in (("lhs", lhs, rows[0]), ("rhs", rhs, rows[1])):
        inputs[f"{name}_rows"] = _UNUSED_ROWS if side is None else side.rows
        sizes[f"{name}_mapped"] = side is not None
        sizes[f"{name}_sources"], sizes[f"{name}_channels"] = x.shape
    outputs = {"out": (shape, lhs.dtype)}
    return launch("join_rows", lhs.dtype, inputs, sizes, outputs, per_element(*shape))[0]


def _reduction(
    x: mx.array, segments: Segments
) -> tuple[dict[str, mx.array], dict[str, int], tuple[Grid, Grid]]:
    """The inputs, sizes and launch shape that ``share_of`` in common.h expects."""
    long, channels = plans.long_segments(segments), x.shape[1]
    inputs = {
        "x": x,
        "offsets": segments.offsets,
        "indices": segments.indices,
        "long_segments": long,
    }
    sizes = {"count": segments.count, "sources": x.shape[0], "channels": channels}
    grid = 32 * _blocks(channels, 32), segments.count + long.size * min(channels, 32), 1
    return inputs, sizes, (grid, (32, 4, 1))


def segment_sum(x: mx.array, segments: Segments, weights: mx.array | None, mean: bool) -> mx.array:
    if levels := plans.two_levels(segments):
        pieces = segment_sum(x.astype(_F32), levels[0], weights, False)
        total = segment_sum(pieces, levels[1], None, False)
        return (total / mx.maximum(segments.lengths, 1)[:, None] if mean else total).astype(x.dtype)
    inputs, sizes, shape = _reduction(x, segments)
    inputs["weights"] = _UNUSED_FLOATS if weights is None else weights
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
    sizes = {"sources": x.shape[0], "channels": x.shape[1]}
    return launch(
        "segment_route", x.dtype, inputs, sizes, {"out": (shape, x.dtype)}, per_element(*shape)
    )[0]


def sampled_dot(a: mx.array, b: mx.array, segments: Segments) -> mx.array:
    inputs = {"a": a, "b": b, "owners": plans.owners(segments), "indices": segments.indices}
    sizes = {"sources": b.shape[0], "channels": b.shape[1]}
    shape = (segments.edges, 1, 1), (128, 1, 1)
    return launch("sampled_dot", a.dtype, inputs, sizes, {"out": ((segments.edges,), _F32)}, shape)[
        0
    ]


def gather_gemm(
    x: mx.array, weight: mx.array, bias: mx.array | None, table: Table, groups: int
) -> mx.array:
    channels, taps, depth = weight.shape
    rows, bias = table.outputs, mx.zeros(channels) if bias is None else bias
    if rows == 0:
        return mx.zeros((0, channels), x.dtype)
    neighbours = int32(table.host()) if table.neighbours is None else table.neighbours
    inputs = {"x": x, "weight": weight, "bias": bias, "table": neighbours}
    sizes = {"rows": rows, "sources": x.shape[0], "taps": taps}
    outputs = {"out": ((rows, channels), x.dtype)}
    if groups == channels == x.shape[1]:
        inputs["weight"], sizes["channels"] = weight[:, :, 0].T, channels
        return launch("depthwise", x.dtype, inputs, sizes, outputs, per_element(rows, channels))[0]
    inputs["order"], inputs["tile_offsets"], inputs["tile_taps"] = plans.tiles(table)
    sizes.update(groups=groups, inputs=depth, outputs=channels // groups)
    grid = 128 * _blocks(channels // groups, TILE), _blocks(rows, TILE), groups
    return launch("gather_gemm", x.dtype, inputs, sizes, outputs, (grid, (128, 1, 1)))[0]


def gather_outer(x: mx.array, grad: mx.array, table: Table, groups: int) -> mx.array:
    channels, depth = grad.shape[1], x.shape[1] // groups
    depthwise = groups == channels == x.shape[1]
    parts = plans.depthwise_parts(table) if depthwise else plans.gemm_parts(table)
    count = parts.by_tap.sources
    inputs = {
        "x": x,
        "grad": grad,
        "pair_sources": parts.sources,
        "pair_rows": parts.rows,
        "part_offsets": parts.offsets,
    }
    sizes = {"rows": grad.shape[0], "sources": x.shape[0]}
    if depthwise:
        name, shape, sizes["channels"] = "depthwise_outer", per_element(count, channels), channels
    else:
        sizes.update(groups=groups, inputs=depth, outputs=channels // groups)
        grid = 128 * _blocks(depth, TILE), groups * _blocks(channels // groups, TILE), count
        name, shape = "gather_outer", (grid, (128, 1, 1))
    partial = launch(
        name, x.dtype, inputs, sizes, {"out": ((count, channels * depth), _F32)}, shape
    )[0]
    total = segment_sum(partial, parts.by_tap, None, False)
    return total.reshape(table.taps, channels, depth).swapaxes(0, 1)


def affine(x: mx.array, coefficients: mx.array, residual: mx.array | None, relu: bool) -> mx.array:
    inputs = {"x": x, "residual": x if residual is None else residual, "coefficients": coefficients}
    sizes = {"channels": x.shape[1], "has_residual": residual is not None, "relu": relu}
    return launch(
        "affine", x.dtype, inputs, sizes, {"out": (x.shape, x.dtype)}, per_element(*x.shape)
    )[0]


def channel_sums(a: mx.array, b: mx.array, centres: mx.array) -> mx.array:
    (rows, channels), part_rows = a.shape, 128
    parts = _blocks(rows, part_rows)
    inputs = {"a": a, "b": b, "centres": centres}
    sizes = {"rows": rows, "channels": channels, "part_rows": part_rows}
    outputs = {"out": ((parts, 2, channels), _F32)}
    (sums,) = launch("channel_sums", a.dtype, inputs, sizes, outputs, per_element(parts, channels))
    return sums.sum(axis=0)


normalize = partial(norm.normalize, channel_sums, affine)
normalize_gradient = partial(norm.normalize_gradient, channel_sums, affine)


def _columns(x: mx.array) -> mx.array:
    return (x[:, None] if x.ndim == 1 else x).astype(_F32)


def event_product(
    x: mx.array,
    binary: bool,
    batch_major: bool,
    by_source: Weighted,
    by_target: Weighted,
    targets: int,
) -> mx.array:
    events = _columns(mx.not_equal(x, 0) if binary else x)
    events = events.T if batch_major else events
    sources, columns = events.shape
    if by_target is None:  # pushing alone would put no bound on a thread's work
        assert by_source is not None
        (reverse, order), weights = by_source[0].reversal, by_source[1]
        if weights.size != 1:
            weights = portable.gather_rows(weights[:, None], order, 0)[:, 0]
        by_target = reverse, weights
    pushing, partial, parts = _UNUSED_ROWS, _UNUSED_FLOATS, 0
    sizes = {
        "sources": sources,
        "columns": columns,
        "targets": targets,
        "weight_step": by_target[1].size != 1,
    }

    def run(
        name: str,
        side: tuple[Segments, mx.array],
        rows: int,
        out: tuple[int, ...],
        **more: mx.array,
    ) -> mx.array:
        inputs = {
            "x": events,
            "offsets": side[0].offsets,
            "indices": side[0].indices,
            "weights": side[1],
            "pushing": pushing,
            **more,
        }
        shape = (32, rows, columns), (32, 4, 1)
        return launch(
            name, side[1].dtype, inputs, sizes, {"out": (out, _F32)}, shape, zeroed=not more
        )[0]

    if by_source and sources * columns * targets:
        # The choice is made on the GPU, so nothing is read back. A pushed edge occupies a whole
        # SIMD-group and a pulled one a lane.
        parts = max(1, min(_blocks(sources, 32), 64, 2**22 // (targets * columns)))
        work = mx.where(mx.not_equal(events, 0), by_source[0].lengths[:, None].astype(_F32), 0).sum(
            axis=0
        )
        cheaper = (32 * work.mean() < by_source[0].edges) & (work.max() < 2**16)
        pushing = cheaper.astype(mx.int32)
        sizes["part_sources"] = _blocks(sources, parts)
        partial = run("event_push", by_source, parts, (parts, columns, targets))
        del sizes["part_sources"]
    sizes["parts"] = parts
    total = run("event_pull", by_target, targets, (targets, columns), partial=partial)
    return total[:, 0] if x.ndim == 1 else total.T if batch_major else total


def random_product(x: mx.array, streams: RandomStreams, push: bool) -> mx.array:
    # A thread walks a whole stream, and the watchdog ends a launch that runs for too long.
    draws = streams.length * streams.prob
    if draws > 2**16 or draws * streams.count * math.prod(x.shape[1:]) > 2**30:
        return native.random_product(x, streams, push)
    events = _columns(x)
    columns = events.shape[1]
    law = mx.array([*streams.seed_words, *streams.survival], mx.uint32)
    sizes = {"positions": streams.length, "columns": columns, "levels": len(streams.survival)}
    shape = per_element(streams.count, columns)
    if not push:
        outputs = {"out": ((streams.count, columns), _F32)}
        total = launch("random_pull", _F32, {"x": events, "law": law}, sizes, outputs, shape)[0]
        return total.reshape(streams.count, *x.shape[1:])
    # Fixed point with as many fraction bits below each column's largest value as cannot overflow.
    finite = mx.where(mx.isfinite(events), events, 0)
    largest = mx.maximum(mx.abs(finite).max(axis=0), 2.0**-126)
    unit = 2.0 ** (62 - streams.count.bit_length())
    kinds = mx.where(
        mx.isfinite(events), 0, mx.where(mx.isnan(events), 3, mx.where(events > 0, 1, 2))
    )
    inputs = {
        "amounts": (finite / largest * unit).astype(mx.int64),
        "kinds": kinds.astype(mx.uint32),
        "law": law,
    }
    three_words = {"out": ((streams.length, columns, 3), mx.uint32)}
    words = launch(
        "random_push", _F32, inputs, sizes, three_words, shape, zeroed=True, atomic=True
    )[0]
    fixed = (words[..., 1].astype(mx.int64) << 32) | words[..., 0].astype(mx.int64)
    total = (
        fixed.astype(_F32) / unit * largest + mx.array([0, mx.inf, -mx.inf, mx.nan])[words[..., 2]]
    )
    return total.reshape(streams.length, *x.shape[1:])
