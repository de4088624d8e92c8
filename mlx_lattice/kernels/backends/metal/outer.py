"""The ways to run ``gather_outer``. Each takes a variant's constants, then its operands."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx
import numpy as np

from ...tables import Table, int32
from .. import plans
from . import pieces
from .launch import Constants, blocks, launch, per_four
from .rows import segment_sum


def _inputs(x: mx.array, grad: mx.array, table: Table, parts: plans.Parts) -> dict[str, mx.array]:
    return {
        "x": x,
        "grad": grad,
        "table": plans.neighbours(table),
        "pair_rows": plans.pair_rows(table),
        "part_offsets": parts.offsets,
        "part_taps": parts.taps,
    }


def _by_parts(
    name: str,
    block: tuple[int, int],
    constants: Constants,
    x: mx.array,
    grad: mx.array,
    table: Table,
    groups: int,
) -> mx.array:
    """Launch threadgroups that each own a ``block`` of outputs and inputs, for one part."""
    (rows, channels), depth, width = grad.shape, x.shape[1] // groups, grad.shape[1] // groups
    columns, lines = blocks(depth, block[1]), groups * blocks(width, block[0])
    parts = plans.gemm_parts(table, columns * lines)
    count, taps = parts.by_tap.sources, table.taps
    sizes = {"rows": rows, "sources": x.shape[0], "parts": count}
    sizes.update(groups=groups, inputs=depth, outputs=width)
    shape = (128 * columns, lines, count), (128, 1, 1)
    inputs, outputs = (
        _inputs(x, grad, table, parts),
        {"out": ((channels, count, depth), mx.float32)},
    )
    (sums,) = launch(name, x.dtype, inputs, sizes, outputs, shape, constants=constants)
    if count == taps:
        return sums
    across = blocks(depth, 4)
    return launch(
        "add_parts",
        mx.float32,
        {"partial": sums, "tap_parts": parts.by_tap.offsets},
        {"parts": count, "taps": taps, "inputs": depth},
        {"out": ((channels, taps, depth), mx.float32)},
        ((across, taps, channels), (min(across, 32), 1, 128 // min(max(across, 1), 32))),
    )[0]


def _in_pieces(
    run: Callable[[mx.array, mx.array, Table, int], mx.array],
    x: mx.array,
    grad: mx.array,
    table: Table,
    groups: int,
    bytes_of_a_pair: int = 0,
) -> mx.array:
    most = pieces.most_pairs(x.shape[1] * grad.shape[1] // groups, bytes_of_a_pair)
    (rows, first), *others = pieces.by_pairs(table, most)
    total = run(x, grad[rows] if others else grad, first, groups)
    for rows, piece in others:
        total = total + run(pieces.after(x, total), grad[rows], piece, groups)
    return total


def direct(
    constants: Constants, x: mx.array, grad: mx.array, table: Table, groups: int
) -> mx.array:
    values = dict(constants)
    block = 8 * values["ROW_FRAGMENTS"], 8 * values["COLUMN_FRAGMENTS"]
    return _in_pieces(partial(_by_parts, "outer_direct", block, constants), x, grad, table, groups)


def staged(
    constants: Constants, x: mx.array, grad: mx.array, table: Table, groups: int
) -> mx.array:
    return _in_pieces(
        partial(_by_parts, "outer_staged", (64, 64), constants), x, grad, table, groups
    )


def depthwise(
    constants: Constants, x: mx.array, grad: mx.array, table: Table, groups: int
) -> mx.array:
    parts = plans.depthwise_parts(table)
    extent = parts.by_tap.sources, groups
    sizes = {"rows": grad.shape[0], "sources": x.shape[0], "channels": groups}
    inputs, outputs = _inputs(x, grad, table, parts), {"out": (extent, mx.float32)}
    (sums,) = launch("depthwise_outer", x.dtype, inputs, sizes, outputs, per_four(*extent))
    return segment_sum(sums, parts.by_tap, None, False).T[:, :, None]


def matmul(
    constants: Constants, x: mx.array, grad: mx.array, table: Table, groups: int
) -> mx.array:
    """MLX's own product, for the one-tap identity. It would round a half-precision result."""
    x, grad = x.astype(mx.float32), grad.astype(mx.float32)
    spans = pieces.of_linear(x.shape[0], x.shape[1] * grad.shape[1])
    terms = [grad.T @ x] if len(spans) == 1 else [grad[s].T @ x[s] for s in spans]
    return mx.expand_dims(sum(terms[1:], terms[0]), 1)


def _tap_by_tap(x: mx.array, grad: mx.array, table: Table, groups: int) -> mx.array:
    sources, starts = plans.pairs(table)[0], plans.tap_starts(table)
    if not sources.size:
        return mx.zeros((grad.shape[1], table.taps, x.shape[1]))
    spans = int32(np.column_stack([starts[:-1], starts[1:]])).view(mx.uint32)
    left, right = grad[plans.pair_rows(table)].astype(mx.float32), x[sources].astype(mx.float32)
    return mx.segmented_mm(left.T, right, spans).swapaxes(0, 1)


def segmented_mm(
    constants: Constants, x: mx.array, grad: mx.array, table: Table, groups: int
) -> mx.array:
    """MLX's ``segmented_mm`` over each tap's pairs. It would round a half-precision result."""
    return _in_pieces(_tap_by_tap, x, grad, table, groups, 4 * (x.shape[1] + grad.shape[1]))
