"""The CPU back end: the lazy primitives of ``native/bind``."""

from typing import Any, cast

import mlx.core as mx

from ..extension import native
from ..groups import AttentionGroups
from ..operands import (
    AdamLaw,
    AttentionOptions,
    Epilogue,
    Filters,
    PackedWeight,
    Running,
    Update,
    dense,
)
from ..tables import RandomStreams, RowMap, Segments, Table
from . import JOIN_OPS, JoinMaps, Weighted, portable, turned
from .norm import Normalized, ThreeArrays


def gather_rows(x: mx.array, rows: RowMap, fill: float) -> mx.array:
    return cast(mx.array, native.gather_rows(x, rows.rows, float(fill)))


def join_rows(
    lhs: mx.array, rhs: mx.array, op: str, rows: JoinMaps, fills: tuple[float, float]
) -> mx.array:
    maps = [side and side.rows for side in rows]
    return cast(mx.array, native.join_rows(lhs, rhs, *maps, JOIN_OPS.index(op), *map(float, fills)))


concatenate = portable.concatenate  # MLX's own costs a CPU no more than the copy


def segment_sum(x: mx.array, segments: Segments, weights: mx.array | None, mean: bool) -> mx.array:
    return cast(mx.array, native.segment_sum(x, segments.offsets, segments.indices, weights, mean))


def segment_max(x: mx.array, segments: Segments) -> tuple[mx.array, mx.array]:
    values, winners = native.segment_max(x, segments.offsets, segments.indices)
    return values, winners


def segment_route(x: mx.array, winners: mx.array, segments: Segments) -> mx.array:
    return cast(mx.array, native.segment_route(x, winners, segments.offsets, segments.indices))


def sampled_dot(a: mx.array, b: mx.array, segments: Segments) -> mx.array:
    return cast(mx.array, native.sampled_dot(a, b, segments.offsets, segments.indices))


def _packed_gemm(
    x: mx.array, weight: PackedWeight, table: Table, groups: int, epilogue: Epilogue
) -> mx.array:
    packing = *(array.flatten(0, 1) for array in weight.by_output()), weight.bits, weight.group_size
    result = native.packed_gemm(x, *packing, epilogue.bias, table.neighbours, groups, epilogue[1:])
    return cast(mx.array, result)


def gather_gemm(
    x: mx.array, weight: Filters, table: Table, groups: int, epilogue: Epilogue, transposed: bool
) -> mx.array:
    if isinstance(weight, PackedWeight) and not transposed and weight.shape[2] > 1:
        return _packed_gemm(x, weight, table, groups, epilogue)
    weight = dense(weight, x.dtype)
    if transposed:
        weight, table = turned(weight, table, groups)
    result = native.gather_gemm(x, weight, epilogue.bias, table.neighbours, groups, epilogue[1:])
    return cast(mx.array, result)


def finish(x: mx.array, epilogue: Epilogue) -> mx.array:
    return cast(mx.array, native.finish(x, epilogue.bias, epilogue[1:]))


def gather_outer(x: mx.array, grad: mx.array, table: Table, groups: int) -> mx.array:
    return cast(mx.array, native.gather_outer(x, grad, table.neighbours, groups))


def affine(x: mx.array, coefficients: mx.array, residual: mx.array | None, relu: bool) -> mx.array:
    return cast(mx.array, native.affine(x, coefficients, residual, bool(relu)))


def channel_sums(a: mx.array, b: mx.array, centres: mx.array) -> mx.array:
    return cast(mx.array, native.channel_sums(a, b, centres))


def normalize(
    x: mx.array,
    scale: mx.array,
    shift: mx.array,
    residual: mx.array | None,
    running: Running,
    eps: float,
    relu: bool,
) -> Normalized:
    mean, var, momentum = running
    return tuple(native.normalize(x, scale, shift, residual, mean, var, eps, momentum, bool(relu)))


def normalize_gradient(
    x: mx.array,
    scale: mx.array,
    moments: mx.array,
    grad: mx.array,
    gate: mx.array | None,
    eps: float,
) -> ThreeArrays:
    grad = grad if gate is None else join_rows(grad, gate, "gate", (None, None), (0, 0))
    return tuple(native.normalize_gradient(x, scale, moments, grad, eps))


def _sides(groups: AttentionGroups) -> list[Any]:
    return [(side.offsets, side.indices) for side in (groups.queries, groups.keys)]


def attention(
    q: mx.array, k: mx.array, v: mx.array, groups: AttentionGroups, options: AttentionOptions
) -> tuple[mx.array, mx.array]:
    out, softmax = native.attention(q, k, v, *_sides(groups), options)
    return out, softmax


def attention_gradient(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    out: mx.array,
    softmax: mx.array,
    grad: mx.array,
    groups: AttentionGroups,
    options: AttentionOptions,
) -> tuple[mx.array, ...]:
    return tuple(native.attention_gradient(q, k, v, out, softmax, grad, *_sides(groups), options))


def event_product(
    x: mx.array,
    binary: bool,
    batch_major: bool,
    by_source: Weighted,
    by_target: Weighted,
    targets: int,
) -> mx.array:
    sides = [s and (s[0].offsets, s[0].indices, *s[1:]) for s in (by_source, by_target)]
    return cast(mx.array, native.event_product(x, binary, batch_major, *sides, targets))


def random_product(
    x: mx.array, streams: RandomStreams, push: bool, levels: mx.array | None
) -> mx.array:
    return cast(mx.array, native.random_product(x, streams.fields, push, levels))


def event_update(weights: mx.array, spikes: mx.array, trace: mx.array, how: Update) -> mx.array:
    rows, order = (how.segments, None) if how.by_segment else how.segments.reversal
    side = rows.offsets, rows.indices, weights, order and order.rows
    return cast(mx.array, native.event_update(side, spikes, trace, how.low, how.high))


def adam_step(
    values: mx.array,
    grad: mx.array,
    mean: mx.array,
    square: mx.array,
    rates: mx.array,
    law: AdamLaw,
) -> ThreeArrays:
    values, mean, square = native.adam_step(values, grad, mean, square, rates, *law)
    return values, mean, square
