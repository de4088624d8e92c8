"""Products with events."""

import math

import mlx.core as mx

from ...operands import Update
from ...tables import RandomStreams
from .. import Side, Weighted, cpu
from .launch import UNUSED_FLOATS, UNUSED_ROWS, blocks, float_bits, launch, per_element

_F32 = mx.float32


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
        by_target = reverse, weights, None if weights.size == 1 else order.rows
    pushing, partial, parts = UNUSED_ROWS, UNUSED_FLOATS, 0
    sizes: dict[str, int] = {
        "sources": sources,
        "columns": columns,
        "targets": targets,
        "weight_step": by_target[1].size != 1,
    }

    def run(
        name: str,
        side: Side,
        rows: int,
        out: tuple[int, ...],
        **more: mx.array,
    ) -> mx.array:
        inputs = {
            "x": events,
            "offsets": side[0].offsets,
            "indices": side[0].indices,
            "weights": side[1],
            "order": UNUSED_ROWS if side[2] is None else side[2],
            "pushing": pushing,
            **more,
        }
        sizes["reordered"] = side[2] is not None
        shape = (32, rows, columns), (32, 4, 1)
        return launch(
            name, side[1].dtype, inputs, sizes, {"out": (out, _F32)}, shape, zeroed=not more
        )[0]

    if by_source and sources * columns * targets:
        # The choice is made on the GPU, so nothing is read back. A pushed edge occupies a whole
        # SIMD-group and a pulled one a lane.
        parts = max(1, min(blocks(sources, 32), 64, 2**22 // (targets * columns)))
        work = mx.where(mx.not_equal(events, 0), by_source[0].lengths[:, None].astype(_F32), 0).sum(
            axis=0
        )
        cheaper = (32 * work.mean() < by_source[0].edges) & (work.max() < 2**16)
        pushing = cheaper.astype(mx.int32)
        sizes["part_sources"] = blocks(sources, parts)
        partial = run("event_push", by_source, parts, (parts, columns, targets))
        del sizes["part_sources"]
    sizes["parts"] = parts
    total = run("event_pull", by_target, targets, (targets, columns), partial=partial)
    return total[:, 0] if x.ndim == 1 else total.T if batch_major else total


def random_product(
    x: mx.array, streams: RandomStreams, push: bool, levels: mx.array | None
) -> mx.array:
    # A thread walks a whole stream, and the watchdog ends a launch that runs for too long.
    draws = streams.length * streams.prob
    if draws > 2**16 or draws * streams.count * math.prod(x.shape[1:]) > 2**30:
        return cpu.kernels().random_product(x, streams, push, levels)
    events = _columns(x)
    columns = events.shape[1]
    law = mx.array([*streams.seed_words, *streams.survival], mx.uint32)
    sizes = {"positions": streams.length, "columns": columns, "levels": len(streams.survival)}
    sizes["weighted"] = levels is not None
    shape, weights = (
        per_element(streams.count, columns),
        UNUSED_FLOATS if levels is None else levels,
    )
    if not push:
        outputs = {"out": ((streams.count, columns), _F32)}
        total = launch(
            "random_pull",
            _F32,
            {"x": events, "law": law, "weights": weights},
            sizes,
            outputs,
            shape,
        )[0]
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
        "weights": weights,
    }
    if levels is not None:
        heaviest = mx.maximum(mx.abs(levels).max(), 2.0**-126)
        inputs["weights"], largest = levels / heaviest, largest * heaviest
    three_words = {"out": ((streams.length, columns, 3), mx.uint32)}
    words = launch(
        "random_push", _F32, inputs, sizes, three_words, shape, zeroed=True, atomic=True
    )[0]
    fixed = (words[..., 1].astype(mx.int64) << 32) | words[..., 0].astype(mx.int64)
    total = (
        fixed.astype(_F32) / unit * largest + mx.array([0, mx.inf, -mx.inf, mx.nan])[words[..., 2]]
    )
    return total.reshape(streams.length, *x.shape[1:])


def event_update(weights: mx.array, spikes: mx.array, trace: mx.array, how: Update) -> mx.array:
    firing, other = how.ends
    inputs = {
        "weights": weights,
        "spikes": spikes.astype(_F32),
        "trace": trace,
        "firing": firing.rows,
        "other": other.rows,
    }
    sizes = {"low_bits": float_bits(how.low), "high_bits": float_bits(how.high)}
    outputs = {"out": (weights.shape, weights.dtype)}
    return launch(
        "event_update", weights.dtype, inputs, sizes, outputs, per_element(weights.size, 1)
    )[0]
