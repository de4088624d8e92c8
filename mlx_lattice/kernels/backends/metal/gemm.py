"""The ways to run ``gather_gemm``. Each takes a variant's constants, and a ``Product``."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from ...operands import Epilogue, Filters, PackedWeight, dense
from ...tables import Table
from .. import plans, turned
from . import pieces
from .channels import bound_epilogue, finish
from .launch import Constants, blocks, launch, per_four
from .rows import segment_sum

_MIRRORED = 16  # as in filters.h


class Product(NamedTuple):
    """The operands of ``gather_gemm``."""

    x: mx.array
    weight: Filters
    table: Table
    groups: int
    epilogue: Epilogue
    transposed: bool

    @property
    def depth(self) -> int:
        return self.x.shape[1] // self.groups

    @property
    def width(self) -> int:
        return self.weight.shape[2] if self.transposed else self.weight.shape[0] // self.groups

    @property
    def cost_of_a_pair(self) -> int:
        return self.weight.shape[0] * self.weight.shape[2]

    @property
    def may_overflow(self) -> bool:
        """Whether a sum that is rounded to the features' type could overflow before its norm."""
        return self.x.dtype == mx.float16 and not self.epilogue.only_bias

    def widened(self) -> "Product":
        skip = self.epilogue.residual
        epilogue = self.epilogue._replace(
            residual=None if skip is None else skip.astype(mx.float32)
        )
        return self._replace(x=self.x.astype(mx.float32), epilogue=epilogue)

    def piece(self, rows: slice, **changed: Any) -> "Product":
        skip = self.epilogue.residual
        epilogue = self.epilogue._replace(residual=None if skip is None else skip[rows])
        return self._replace(epilogue=epilogue, **changed)


def _in_pieces(
    run: Callable[[Product], mx.array], whole: Product, cut: list[pieces.Piece]
) -> mx.array:
    """``run`` reads a piece's table as it is, whether or not the product is transposed."""
    if len(cut) == 1:
        return run(whole._replace(table=cut[0][1]))
    results: list[mx.array] = []
    for rows, table in cut:
        x = pieces.after(whole.x, results[-1] if results else None)
        results.append(run(whole.piece(rows, x=x, table=table)))
    return mx.concatenate(results)


def _launch_blocks(
    name: str, block: tuple[int, int], constants: Constants, mirrored: bool, product: Product
) -> mx.array:
    """Launch threadgroups that each own a ``block`` of rows and channels."""
    x, weight, table, groups, epilogue, _ = product
    inputs, sizes = bound_epilogue(epilogue, x, not epilogue.only_bias)
    if mirrored:
        sizes["steps"] += _MIRRORED
    rows, width = table.outputs, product.width
    inputs.update(x=x, table=plans.neighbours(table))
    inputs["order"], inputs["masks"] = plans.fragments(table)
    sizes.update(rows=rows, sources=x.shape[0], taps=table.taps, groups=groups)
    sizes.update(inputs=product.depth, outputs=width)
    if isinstance(weight, PackedWeight):
        inputs["weight"], sizes["run"] = weight.words, weight.group_size
        inputs["scales"], inputs["biases"] = (a.astype(mx.float32) for a in weight[1:3])
    else:
        inputs["weight"] = weight
    shape = (128 * blocks(width, block[1]), blocks(rows, block[0]), groups), (128, 1, 1)
    outputs = {"out": ((rows, groups * width), x.dtype)}
    return launch(name, x.dtype, inputs, sizes, outputs, shape, constants=constants)[0]


def _tiled(name: str, block: tuple[int, int], constants: Constants, product: Product) -> mx.array:
    if not dict(constants)["BITS"]:
        product = product._replace(weight=dense(product.weight, product.x.dtype))
    table, mirrored = product.table, product.transposed and product.table.symmetric
    if product.transposed and not mirrored:
        table = table.inverse
    # Rows are multiplied in eights, so a row may cost taps that it lacks.
    cut = pieces.by_rows(table, pieces.most_pairs(product.cost_of_a_pair))
    return _in_pieces(partial(_launch_blocks, name, block, constants, mirrored), product, cut)


def direct(constants: Constants, product: Product) -> mx.array:
    values = dict(constants)
    block = 32 * values["ROW_FRAGMENTS"] // values["SHARES"], 8 * values["COLUMN_FRAGMENTS"]
    return _tiled("gemm_direct", block, constants, product)


def staged(constants: Constants, product: Product) -> mx.array:
    return _tiled("gemm_staged", (64, 64), constants, product)


def depthwise(constants: Constants, product: Product) -> mx.array:
    x, table, groups = product.x, product.table, product.groups
    weight = dense(product.weight, x.dtype)
    if product.transposed:
        weight, table = turned(weight, table, groups)
    inputs, sizes = bound_epilogue(product.epilogue, x)
    inputs.update(x=x, weight=weight, table=plans.neighbours(table))
    sizes.update(rows=table.outputs, sources=x.shape[0], taps=table.taps, channels=groups)
    outputs, shape = {"out": ((table.outputs, groups), x.dtype)}, per_four(table.outputs, groups)
    return launch("depthwise", x.dtype, inputs, sizes, outputs, shape, constants=(("FUSED", 1),))[0]


def _linear(constants: Constants, product: Product) -> mx.array:
    x, weight, epilogue, bias = product.x, product.weight, product.epilogue, product.epilogue.bias
    if product.may_overflow:
        return _linear(constants, product.widened()).astype(x.dtype)
    if isinstance(weight, PackedWeight) and dict(constants)["BITS"]:
        if spare := -x.shape[1] % weight.group_size:
            x = mx.pad(x, [(0, 0), (0, spare)])
        words, scales, biases = (a.squeeze(0) for a in weight[:3])
        y = mx.quantized_matmul(
            x, words, scales, biases, group_size=weight.group_size, bits=weight.bits
        ).astype(x.dtype)
    else:
        matrix = dense(weight, x.dtype).squeeze(1)
        matrix = matrix if product.transposed else matrix.T
        if bias is not None and epilogue.only_bias:
            return mx.addmm(bias.astype(x.dtype), x, matrix)
        y = x @ matrix
    if epilogue.only_bias:
        return y if bias is None else y + bias.astype(x.dtype)
    return finish(y, epilogue)


def matmul(constants: Constants, product: Product) -> mx.array:
    """MLX's own products, for the one-tap identity."""
    spans = pieces.of_linear(product.x.shape[0], product.cost_of_a_pair)
    if len(spans) == 1:
        return _linear(constants, product)
    return mx.concatenate([_linear(constants, product.piece(s, x=product.x[s])) for s in spans])


def _pair_by_pair(matrices: mx.array, product: Product) -> mx.array:
    sources, taps, by_row = plans.pairs(product.table)
    terms = mx.zeros((0, product.width), matrices.dtype)
    if sources.size:
        gathered = product.x[sources][:, None]
        terms = mx.gather_mm(gathered, matrices, rhs_indices=taps, sorted_indices=True).squeeze(1)
    y = segment_sum(terms, by_row, None, False)
    if product.epilogue.bias is None and product.epilogue.only_bias:
        return y
    return finish(y, product.epilogue)


def gather_mm(constants: Constants, product: Product) -> mx.array:
    """MLX's sorted ``gather_mm``, which stores a row for every pair, in the features' type."""
    dtype, table = product.x.dtype, product.table
    if product.may_overflow:
        return gather_mm(constants, product.widened()).astype(dtype)
    axes = (1, 0, 2) if product.transposed else (1, 2, 0)
    matrices = dense(product.weight, dtype).transpose(axes)
    most = pieces.most_pairs(product.cost_of_a_pair, (product.depth + product.width) * dtype.size)
    cut = pieces.by_pairs(table.inverse if product.transposed else table, most)
    return _in_pieces(partial(_pair_by_pair, matrices), product, cut)
