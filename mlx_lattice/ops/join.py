"""Combining tensors by coordinate.

``'inner'`` keeps the left rows that the right has too, ``'left'`` and ``'right'`` keep one side's
rows, and ``'outer'`` keeps the left rows and then the rest of the right.
"""

from collections.abc import Sequence
from functools import reduce

import mlx.core as mx

from ..core.joins import JOINS, SparseAlignment, alignment, same_stride
from ..core.records import Reindexing, emit
from ..core.tensor import SparseTensor, joined, sparse, sparse_binary, value_of
from ..core.types import ArrayLike, choice, host_integers
from ..extend import Coordinates, RowMap, gather_rows
from ..kernels import int32

sparse_binary_op = sparse_binary


def sparse_add(lhs: SparseTensor, rhs: SparseTensor, *, join: str = "outer") -> SparseTensor:
    """``lhs + rhs``, where a missing side is 0.

    Args:
        lhs: A sparse tensor.
        rhs: Another, of the same stride.
        join: The rows of the result: those in both (``'inner'``), in either (``'outer'``), or of
            one side (``'left'``, ``'right'``).
    """
    return sparse_binary(lhs, rhs, "add", join=join)


def sparse_sub(lhs: SparseTensor, rhs: SparseTensor, *, join: str = "outer") -> SparseTensor:
    """``lhs - rhs``, where a missing side is 0.

    Args:
        lhs: A sparse tensor.
        rhs: Another, of the same stride.
        join: The rows of the result: those in both (``'inner'``), in either (``'outer'``), or of
            one side (``'left'``, ``'right'``).
    """
    return sparse_binary(lhs, rhs, "sub", join=join)


def sparse_mul(lhs: SparseTensor, rhs: SparseTensor, *, join: str = "inner") -> SparseTensor:
    """``lhs * rhs``, where a missing side is 0.

    Args:
        lhs: A sparse tensor.
        rhs: Another, of the same stride.
        join: The rows of the result: those in both (``'inner'``), in either (``'outer'``), or of
            one side (``'left'``, ``'right'``).
    """
    return sparse_binary(lhs, rhs, "mul", join=join)


def sparse_div(lhs: SparseTensor, rhs: SparseTensor, *, join: str = "inner") -> SparseTensor:
    """``lhs / rhs``, where a missing side is 0.

    Args:
        lhs: A sparse tensor.
        rhs: Another, of the same stride.
        join: The rows of the result: those in both (``'inner'``), in either (``'outer'``), or of
            one side (``'left'``, ``'right'``).
    """
    return sparse_binary(lhs, rhs, "div", join=join)


def sparse_maximum(lhs: SparseTensor, rhs: SparseTensor, *, join: str = "inner") -> SparseTensor:
    """The larger value, where a missing side is 0.

    Args:
        lhs: A sparse tensor.
        rhs: Another, of the same stride.
        join: The rows of the result: those in both (``'inner'``), in either (``'outer'``), or of
            one side (``'left'``, ``'right'``).
    """
    return sparse_binary(lhs, rhs, "maximum", join=join)


def sparse_minimum(lhs: SparseTensor, rhs: SparseTensor, *, join: str = "inner") -> SparseTensor:
    """The smaller value, where a missing side is 0.

    Args:
        lhs: A sparse tensor.
        rhs: Another, of the same stride.
        join: The rows of the result: those in both (``'inner'``), in either (``'outer'``), or of
            one side (``'left'``, ``'right'``).
    """
    return sparse_binary(lhs, rhs, "minimum", join=join)


def sparse_and(lhs: SparseTensor, rhs: SparseTensor, *, join: str = "inner") -> SparseTensor:
    """Bitwise and of integers, where a missing side is 0.

    Args:
        lhs: A sparse tensor.
        rhs: Another, of the same stride.
        join: The rows of the result: those in both (``'inner'``), in either (``'outer'``), or of
            one side (``'left'``, ``'right'``).
    """
    return sparse_binary(lhs, rhs, "and", join=join)


def sparse_or(lhs: SparseTensor, rhs: SparseTensor, *, join: str = "outer") -> SparseTensor:
    """Bitwise or of integers, where a missing side is 0.

    Args:
        lhs: A sparse tensor.
        rhs: Another, of the same stride.
        join: The rows of the result: those in both (``'inner'``), in either (``'outer'``), or of
            one side (``'left'``, ``'right'``).
    """
    return sparse_binary(lhs, rhs, "or", join=join)


def sparse_shl(lhs: SparseTensor, rhs: SparseTensor, *, join: str = "left") -> SparseTensor:
    """``lhs << rhs`` for integers, where a missing side is 0.

    Args:
        lhs: A sparse tensor.
        rhs: Another, of the same stride.
        join: The rows of the result: those in both (``'inner'``), in either (``'outer'``), or of
            one side (``'left'``, ``'right'``).
    """
    return sparse_binary(lhs, rhs, "shl", join=join)


def sparse_shr(lhs: SparseTensor, rhs: SparseTensor, *, join: str = "left") -> SparseTensor:
    """``lhs >> rhs`` for integers, where a missing side is 0.

    Args:
        lhs: A sparse tensor.
        rhs: Another, of the same stride.
        join: The rows of the result: those in both (``'inner'``), in either (``'outer'``), or of
            one side (``'left'``, ``'right'``).
    """
    return sparse_binary(lhs, rhs, "shr", join=join)


def sparse_cat_aligned(
    lhs: SparseTensor, rhs: SparseTensor, *, join: str = "inner"
) -> SparseTensor:
    """The left channels and then the right ones, where a missing side is 0.

    Args:
        lhs: A sparse tensor.
        rhs: Another, of the same stride.
        join: The rows of the result: those in both (``'inner'``), in either (``'outer'``), or of
            one side (``'left'``, ``'right'``).
    """
    return joined("sparse_cat_aligned", sparse(lhs, "lhs"), sparse(rhs, "rhs"), "cat", join, (0, 0))


def cat(tensors: Sequence[SparseTensor], *, join: str = "inner") -> SparseTensor:
    """Concatenate the channels of any number of tensors, where a missing one is 0.

    ``'left'`` keeps the rows of the first and ``'right'`` those of the last.

    Args:
        tensors: Sparse tensors of one stride.
        join: The rows of the result: those in both (``'inner'``), in either (``'outer'``), or of
            one side (``'left'``, ``'right'``).
    """
    choice(join, JOINS, "join")
    parts = [] if isinstance(tensors, SparseTensor) else [sparse(x, "each tensor") for x in tensors]
    if not parts:
        raise ValueError("cat expects a sequence of at least one SparseTensor")
    if join == "right":  # from the last backwards, or a middle tensor would drop rows of the first
        return reduce(lambda tail, x: sparse_cat_aligned(x, tail, join=join), reversed(parts))
    return reduce(lambda head, x: sparse_cat_aligned(head, x, join=join), parts)


def reindex_sparse(
    input: SparseTensor, target: SparseTensor | Coordinates, *, fill: float = 0.0
) -> SparseTensor:
    """The features of ``input`` on the rows of ``target``, with ``fill`` where it has none."""
    source = sparse(input, "input").coordinates
    out = target if isinstance(target, Coordinates) else sparse(target, "target").coordinates
    same_stride(source, out)
    values = gather_rows(input.values, out.rows_in(source), fill)
    if isinstance(target, SparseTensor) and target.declared_batches >= input.declared_batches:
        y = target.with_values(values)
    else:
        y = input.moved_to(out, values)
    emit(Reindexing("reindex_sparse", value_of(y), value_of(input), fill))
    return y


def align_sparse(lhs: SparseTensor, rhs: SparseTensor, *, join: str = "inner") -> SparseAlignment:
    """The rows of a join, and for each its row on either side or -1.

    Args:
        lhs: A sparse tensor.
        rhs: Another, of the same stride.
        join: The rows of the result: those in both (``'inner'``), in either (``'outer'``), or of
            one side (``'left'``, ``'right'``).
    """
    return alignment(sparse(lhs, "lhs").coordinates, sparse(rhs, "rhs").coordinates, join)


def gather_aligned_features(x: SparseTensor, rows: ArrayLike, *, fill: float = 0.0) -> mx.array:
    """``x.feats[rows]``, with ``fill`` where the row is -1.

    Args:
        x: A sparse tensor.
        rows: ``(M,)`` row numbers.
        fill: What a row of -1 gets.
    """
    count = len(sparse(x).coordinates)
    checked = RowMap.trusted(int32(host_integers(rows, "rows", -1, count - 1)), count)
    return gather_rows(x.values, checked, fill)


def replace_feature(x: SparseTensor, feats: ArrayLike) -> SparseTensor:
    """The same coordinate set with other features, one row per row of ``x``.

    Args:
        x: A sparse tensor.
        feats: ``(N, C')``.
    """
    return sparse(x).replace(feats=feats)
