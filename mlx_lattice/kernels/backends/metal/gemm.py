"""The ways to run ``gather_gemm``. Each takes a variant's constants, then the kernel's operands."""

import mlx.core as mx

from ...operands import Epilogue, Filters, PackedWeight, dense
from ...tables import Table
from .. import plans, turned
from .channels import bound_epilogue, finish
from .launch import Constants, blocks, launch, per_four
from .rows import segment_sum

_MIRRORED = 16  # as in filters.h


def _tiled(
    name: str,
    block: tuple[int, int],
    constants: Constants,
    x: mx.array,
    weight: Filters,
    table: Table,
    groups: int,
    epilogue: Epilogue,
    transposed: bool,
) -> mx.array:
    """Launch threadgroups that each own a ``block`` of rows and channels."""
    inputs, sizes = bound_epilogue(epilogue, x, not epilogue.only_bias)
    if transposed and table.symmetric:
        sizes["steps"] += _MIRRORED
    elif transposed:
        table = table.inverse
    (sources, channels), rows = x.shape, table.outputs
    width = weight.shape[2] if transposed else weight.shape[0] // groups
    inputs.update(x=x, table=plans.neighbours(table))
    inputs["order"], inputs["masks"] = plans.fragments(table)
    sizes.update(rows=rows, sources=sources, taps=table.taps, groups=groups)
    sizes.update(inputs=channels // groups, outputs=width)
    if isinstance(weight, PackedWeight):
        inputs["weight"], sizes["run"] = weight.words, weight.group_size
        inputs["scales"], inputs["biases"] = (a.astype(mx.float32) for a in weight[1:3])
    else:
        inputs["weight"] = weight
    shape = (128 * blocks(width, block[1]), blocks(rows, block[0]), groups), (128, 1, 1)
    outputs = {"out": ((rows, groups * width), x.dtype)}
    return launch(name, x.dtype, inputs, sizes, outputs, shape, constants=constants)[0]


def direct(
    constants: Constants,
    x: mx.array,
    weight: Filters,
    table: Table,
    groups: int,
    epilogue: Epilogue,
    transposed: bool,
) -> mx.array:
    values = dict(constants)
    block = 32 * values["ROW_FRAGMENTS"] // values["SHARES"], 8 * values["COLUMN_FRAGMENTS"]
    weight = weight if values["BITS"] else dense(weight, x.dtype)
    return _tiled("gemm_direct", block, constants, x, weight, table, groups, epilogue, transposed)


def staged(
    constants: Constants,
    x: mx.array,
    weight: Filters,
    table: Table,
    groups: int,
    epilogue: Epilogue,
    transposed: bool,
) -> mx.array:
    weight = dense(weight, x.dtype)
    return _tiled(
        "gemm_staged", (64, 64), constants, x, weight, table, groups, epilogue, transposed
    )


def depthwise(
    constants: Constants,
    x: mx.array,
    weight: Filters,
    table: Table,
    groups: int,
    epilogue: Epilogue,
    transposed: bool,
) -> mx.array:
    weight = dense(weight, x.dtype)
    if transposed:
        weight, table = turned(weight, table, groups)
    inputs, sizes = bound_epilogue(epilogue, x)
    inputs.update(x=x, weight=weight, table=plans.neighbours(table))
    sizes.update(rows=table.outputs, sources=x.shape[0], taps=table.taps, channels=groups)
    outputs, shape = {"out": ((table.outputs, groups), x.dtype)}, per_four(table.outputs, groups)
    return launch("depthwise", x.dtype, inputs, sizes, outputs, shape, constants=(("FUSED", 1),))[0]


def matmul(
    constants: Constants,
    x: mx.array,
    weight: Filters,
    table: Table,
    groups: int,
    epilogue: Epilogue,
    transposed: bool,
) -> mx.array:
    """MLX's own products, for the one-tap identity."""
    bias = epilogue.bias
    if x.dtype == mx.float16 and not epilogue.only_bias:  # the sum may overflow before its norm
        skip = epilogue.residual
        wide = epilogue._replace(residual=None if skip is None else skip.astype(mx.float32))
        y = matmul(constants, x.astype(mx.float32), weight, table, groups, wide, transposed)
        return y.astype(x.dtype)
    if isinstance(weight, PackedWeight) and dict(constants)["BITS"]:
        if spare := -x.shape[1] % weight.group_size:
            x = mx.pad(x, [(0, 0), (0, spare)])
        words, scales, biases = (a.squeeze(0) for a in weight[:3])
        y = mx.quantized_matmul(
            x, words, scales, biases, group_size=weight.group_size, bits=weight.bits
        ).astype(x.dtype)
    else:
        matrix = dense(weight, x.dtype).squeeze(1)
        matrix = matrix if transposed else matrix.T
        if bias is not None and epilogue.only_bias:
            return mx.addmm(bias.astype(x.dtype), x, matrix)
        y = x @ matrix
    if epilogue.only_bias:
        return y if bias is None else y + bias.astype(x.dtype)
    return finish(y, epilogue)


def gather_mm(
    constants: Constants,
    x: mx.array,
    weight: Filters,
    table: Table,
    groups: int,
    epilogue: Epilogue,
    transposed: bool,
) -> mx.array:
    """MLX's sorted ``gather_mm``, which stores a float32 row for every pair."""
    matrices = dense(weight, mx.float32).transpose((1, 0, 2) if transposed else (1, 2, 0))
    sources, taps, by_row = plans.pairs(table.inverse if transposed else table)
    terms = mx.zeros((0, matrices.shape[2]))
    if sources.size:
        gathered = x.astype(mx.float32)[sources][:, None]
        terms = mx.gather_mm(gathered, matrices, rhs_indices=taps, sorted_indices=True).squeeze(1)
    residual = None if epilogue.residual is None else epilogue.residual.astype(mx.float32)
    y = segment_sum(terms, by_row, None, False)
    if epilogue.bias is not None or not epilogue.only_bias:
        y = finish(y, epilogue._replace(residual=residual))
    return y.astype(x.dtype)
