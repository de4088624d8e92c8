"""The ways to run ``gather_outer``. Each takes a variant's constants, then its operands."""

import mlx.core as mx

from ...tables import Table
from .. import plans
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
    (rows, channels), depth, parts = grad.shape, x.shape[1] // groups, plans.gemm_parts(table)
    count, width, taps = parts.by_tap.sources, channels // groups, table.taps
    sizes = {"rows": rows, "sources": x.shape[0], "parts": count}
    sizes.update(groups=groups, inputs=depth, outputs=width)
    shape = (128 * blocks(depth, block[1]), groups * blocks(width, block[0]), count), (128, 1, 1)
    inputs, outputs = (
        _inputs(x, grad, table, parts),
        {"out": ((channels, count, depth), mx.float32)},
    )
    (partial,) = launch(name, x.dtype, inputs, sizes, outputs, shape, constants=constants)
    if count == taps:
        return partial
    across = blocks(depth, 4)
    return launch(
        "add_parts",
        mx.float32,
        {"partial": partial, "tap_parts": parts.by_tap.offsets},
        {"parts": count, "taps": taps, "inputs": depth},
        {"out": ((channels, taps, depth), mx.float32)},
        ((across, taps, channels), (min(across, 32), 1, 128 // min(max(across, 1), 32))),
    )[0]


def direct(
    constants: Constants, x: mx.array, grad: mx.array, table: Table, groups: int
) -> mx.array:
    values = dict(constants)
    block = 8 * values["ROW_FRAGMENTS"], 8 * values["COLUMN_FRAGMENTS"]
    return _by_parts("outer_direct", block, constants, x, grad, table, groups)


def staged(
    constants: Constants, x: mx.array, grad: mx.array, table: Table, groups: int
) -> mx.array:
    return _by_parts("outer_staged", (64, 64), constants, x, grad, table, groups)


def depthwise(
    constants: Constants, x: mx.array, grad: mx.array, table: Table, groups: int
) -> mx.array:
    parts = plans.depthwise_parts(table)
    extent = parts.by_tap.sources, groups
    sizes = {"rows": grad.shape[0], "sources": x.shape[0], "channels": groups}
    inputs, outputs = _inputs(x, grad, table, parts), {"out": (extent, mx.float32)}
    (partial,) = launch("depthwise_outer", x.dtype, inputs, sizes, outputs, per_four(*extent))
    return segment_sum(partial, parts.by_tap, None, False).T[:, :, None]


def matmul(
    constants: Constants, x: mx.array, grad: mx.array, table: Table, groups: int
) -> mx.array:
    """MLX's own product, for the one-tap identity. It would round a half-precision result."""
    return mx.expand_dims(grad.astype(mx.float32).T @ x.astype(mx.float32), 1)
