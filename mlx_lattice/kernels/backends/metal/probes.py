"""Tiny cases that reach every source file and branch of each variant."""

import math
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from ...groups import AttentionGroups
from ...operands import (
    NO_EPILOGUE,
    AdamLaw,
    AttentionOptions,
    Dropping,
    Epilogue,
    Filters,
    PackedWeight,
    PositionBias,
    Running,
    Update,
)
from ...tables import RandomStreams, RowMap, Segments, Table, int32
from .. import JOIN_OPS, portable
from ..plans import LONG_SEGMENT, LONGEST_SEGMENT
from .launch import blocks
from .variants import Variant

_ROWS, _CHANNELS = 69, 5
_DEPTH = 53  # several turns of a loop, and a ragged end


def probes(variant: Variant) -> Iterator[tuple[Any, ...]]:
    """Operands for the variant's kernel. MLX's random state is left alone."""
    kernel, dtype, constants = variant.kernel, variant.dtype, dict(variant.constants)
    rng = np.random.default_rng(0)

    def values(*shape: int, kind: mx.Dtype = dtype) -> mx.array:
        return mx.array(rng.uniform(-1, 1, shape).astype(np.float32)).astype(kind)

    def segments(*lengths: int) -> Segments:
        indices = int32(rng.integers(0, _ROWS, sum(lengths)))
        return Segments.trusted(int32(np.cumsum([0, *lengths])), indices, _ROWS)

    def partial_permutation() -> Any:
        return np.where(rng.random(_ROWS) < 0.7, rng.permutation(_ROWS), -1)

    def epilogue(channels: int) -> Epilogue:
        bias, mean, var, scale, shift = values(5, channels, kind=f32)
        return Epilogue(bias, mean, var + 2, scale, shift, values(_ROWS, channels), 0.5, True)

    def filters(outputs: int, inputs: int) -> Filters:
        gain = min(4 / math.sqrt(table.taps * max(inputs, outputs)), 1)  # keeps the sums near 1
        if not (bits := constants["BITS"]):
            return values(outputs, table.taps, inputs) * gain
        runs = blocks(inputs, 32)
        shapes = [
            (1, outputs, n) if table.taps == 1 else (table.taps, n, outputs)
            for n in (runs * bits, runs)
        ]
        words = mx.array(rng.integers(0, 2**32, shapes[0], np.uint32))
        scales, biases = values(2, *shapes[1], kind=f32) * gain / 2
        return PackedWeight(
            words, scales / 2**bits, biases, 32, bits, (outputs, table.taps, inputs)
        )

    x, y, f32 = values(_ROWS, _CHANNELS), values(_ROWS, _CHANNELS), mx.float32
    rows = RowMap.trusted(int32(partial_permutation()), _ROWS)
    mixed, split = segments(3, 0, LONG_SEGMENT + 9, 1), segments(2, LONGEST_SEGMENT + 1)
    taps = constants.get("TAPS", 5)
    table = Table.trusted(int32(np.stack([partial_permutation() for _ in range(taps)])), _ROWS)
    table = Table.identity(_ROWS) if variant.name == "matmul" else table
    groups = _CHANNELS if variant.name == "depthwise" else constants.get("GROUPS", 1)
    # One short of a whole block, or for the staged kernels, a little more than one.
    height, width = (
        constants.get(f"{side}_FRAGMENTS", 1) * (18 if variant.name == "staged" else 8) - 1
        for side in ("ROW", "COLUMN")
    )
    match kernel:
        case "gather_rows":
            yield x, rows, 0.5
        case "join_rows":
            yield from ((x, y, op, (None, rows), (0.5, 2.0)) for op in JOIN_OPS)
        case "concatenate":
            yield tuple(values(size, 2) for size in range(26))
        case "segment_sum":
            yield x, mixed, values(mixed.edges, kind=f32), False
            yield x, split, None, True
        case "segment_max":
            yield from ((x, mixed), (x, split))
        case "segment_route":
            yield x, int32(rng.integers(0, 4, x.shape)), mixed
        case "sampled_dot":
            yield values(mixed.count, _CHANNELS), y, mixed
        case "gather_gemm":
            depth, width = (1, 1) if variant.name == "depthwise" else (_DEPTH, width)
            depth, width = constants.get("INPUTS", depth), constants.get("OUTPUTS", width)
            features, after = values(_ROWS, groups * depth), epilogue(groups * width)
            if not constants["TRANSPOSED"]:
                after = after if constants["FUSED"] else Epilogue(after.bias)
                yield features, filters(groups * width, depth), table, groups, after, False
            else:
                yield features, filters(groups * depth, width), table, groups, NO_EPILOGUE, True
        case "gather_outer" if variant.name == "depthwise":
            yield x, y, table, groups
        case "gather_outer":
            if variant.name != "matmul":  # one tap of two parts, and one of a few pairs
                full = rng.integers(0, _ROWS, 530)
                table = Table.trusted(int32(np.stack([full, np.where(full < 5, full, -1)])), _ROWS)
            width, height = constants.get("INPUTS", width), constants.get("OUTPUTS", height)
            grad = values(table.outputs, groups * height) / 4
            yield values(_ROWS, groups * width), grad, table, groups
        case "finish":
            yield x, epilogue(_CHANNELS)
        case "affine":
            yield x, values(4, _CHANNELS, kind=f32), y, True
        case "channel_sums":
            yield x, y, values(2, _CHANNELS, kind=f32)
        case "normalize":
            scale, shift, mean, var = values(4, _CHANNELS, kind=f32)
            yield x, scale, shift, y, Running(mean, var, 0.25), 1e-3, True
        case "normalize_gradient":
            scale, mean, var = values(3, _CHANNELS, kind=f32)
            yield x, scale, mx.stack([mean, var + 2]), y, values(*x.shape), 1e-3
        case "attention" | "attention_gradient":
            chosen = int32(rng.permutation(_ROWS)[:45])
            queries = Segments.trusted(int32(np.array([0, 35, 35, 37, 45])), chosen, _ROWS)
            pairs = AttentionGroups.trusted(queries, segments(41, 2, 0, 5))
            q, k, v, grad = values(4, _ROWS, 2, constants.get("SIZE", 8 * constants["EIGHTS"] - 3))
            cells = int32(rng.integers(0, 6, (2, _ROWS, 3)))
            bias = PositionBias(values(2, 15, kind=f32), cells[0], cells[1])
            dropping = Dropping(mx.array([1, 2], mx.uint32), 2**30, 4 / 3)
            options = AttentionOptions(
                0.5,
                bias if constants["BIASED"] else None,
                dropping if constants["DROPPING"] else None,
            )
            if kernel == "attention":
                yield q, k, v, pairs, options
            else:
                yield q, k, v, *portable.attention(q, k, v, pairs, options), grad, pairs, options
        case "event_product":
            matrix = segments(1, 100, 40)
            weights, (reverse, order) = values(matrix.edges), matrix.reversal
            for events in ([1.0, 0, 0], [1.0, -2, 3]):  # pushed, then pulled
                sides = (matrix, weights, None), (reverse, weights, order.rows)
                yield mx.array(events), False, False, *sides, _ROWS
        case "random_product":
            streams = RandomStreams(_ROWS, _ROWS, 0.2, 1)
            for push in (False, True):
                for levels in (None, mx.linspace(-2, 1, 2**16)):
                    yield values(_ROWS, 2, kind=f32), streams, push, levels
        case "adam_step":
            vectors = [values(300, kind=f32) for _ in range(4)]
            yield (
                *vectors[:3],
                mx.abs(vectors[3]) + 1,
                mx.array([0.9, 0.5, 2]),
                AdamLaw(0.8, 0.7, 0.1),
            )
        case "event_update":
            matrix, spikes = segments(1, 100, 40), mx.array([True, False, True])
            yield (
                values(matrix.edges),
                spikes,
                values(_ROWS, kind=f32),
                Update(matrix, True, -0.5, 1),
            )
        case _:
            raise KeyError(kernel)
