"""Checking and converting sparse structure. Every conversion is stable, and indices are int32."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..core.types import INT32_MAX, ArrayLike, host, host_integers, integer
from ..kernels import Segments, int32

type Shape = tuple[int, int]


def checked_shape(shape: Sequence[int]) -> Shape:
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise ValueError(f"shape must be (rows, columns), got {shape!r}")
    return integer(shape[0], "shape[0]", 0, INT32_MAX - 1), integer(
        shape[1], "shape[1]", 0, INT32_MAX - 1
    )


def checked_segments(
    indptr: ArrayLike, indices: ArrayLike, count: int | None, sources: int
) -> Segments:
    """A private copy of a compressed structure with ``count`` segments, or any number for None."""
    if (entries := host(indices, "indices")).size > INT32_MAX:
        raise ValueError(
            f"an MLX axis holds at most 2^31 - 1 entries, but indices has {entries.size}"
        )
    minor = host_integers(entries, "indices", 0, sources - 1)
    offsets = host_integers(indptr, "indptr", -INT32_MAX, INT32_MAX)
    if len(offsets) == 0 or count not in (None, len(offsets) - 1):
        raise ValueError(f"indptr must have length {(count or 0) + 1}, got {len(offsets)}")
    if offsets[0] != 0:
        raise ValueError(f"indptr must start at 0, got {offsets[0]}")
    if (falls := offsets[1:] < offsets[:-1]).any():
        raise ValueError(
            f"indptr must be in non-decreasing order, but falls at {np.argmax(falls) + 1}"
        )
    if offsets[-1] != len(minor):
        raise ValueError(
            f"indptr must end at the number of indices, {len(minor)}, got {offsets[-1]}"
        )
    return Segments.trusted(int32(offsets), int32(minor), sources)


def csr_to_coo_index(indptr: ArrayLike, indices: ArrayLike) -> tuple[mx.array, mx.array]:
    """The row and the column of each entry.

    Args:
        indptr: Where each row's entries start, and then where the last ends.
        indices: Each entry's column.
    """
    segments = checked_segments(indptr, indices, None, INT32_MAX)
    return int32(segments.owners()), segments.indices


def _compress(
    rows: ArrayLike, cols: ArrayLike, shape: Shape, axis: int
) -> tuple[mx.array, mx.array, mx.array]:
    sizes = checked_shape(shape)
    ends = [
        host_integers(v, name, 0, size - 1)
        for v, name, size in zip((rows, cols), ("rows", "cols"), sizes)
    ]
    if len(ends[0]) != len(ends[1]):
        raise ValueError(
            f"rows and cols must have one length, got {len(ends[0])} and {len(ends[1])}"
        )
    groups = Segments.grouping(ends[axis], sizes[axis])
    return groups.offsets, int32(ends[1 - axis].take(np.asarray(groups.indices))), groups.indices


def coo2csr(
    rows: ArrayLike, cols: ArrayLike, *, shape: Shape
) -> tuple[mx.array, mx.array, mx.array]:
    """``(indptr, indices, permutation)`` by rows; the new data is ``data[permutation]``.

    Args:
        rows: Each entry's row.
        cols: Each entry's column.
        shape: The matrix's rows and columns.
    """
    return _compress(rows, cols, shape, 0)


def coo_to_csc_index(
    rows: ArrayLike, cols: ArrayLike, *, shape: Shape
) -> tuple[mx.array, mx.array, mx.array]:
    """``(indptr, indices, permutation)`` by columns; the new data is ``data[permutation]``.

    Args:
        rows: Each entry's row.
        cols: Each entry's column.
        shape: The matrix's rows and columns.
    """
    return _compress(rows, cols, shape, 1)


def csr_to_csc_index(
    indptr: ArrayLike, indices: ArrayLike, *, shape: Shape, include_perm: bool = True
) -> tuple[mx.array, mx.array, mx.array | None]:
    """``(indptr, indices, permutation or None)`` of the same matrix by columns.

    Args:
        indptr: Where each row's entries start, and then where the last ends.
        indices: Each entry's column.
        shape: The matrix's rows and columns.
        include_perm: Whether to give the permutation, by which the new data is
            ``data[permutation]``.
    """
    reverse, order = checked_segments(indptr, indices, *checked_shape(shape)).reversal
    return reverse.offsets, reverse.indices, order.rows if include_perm else None


def csc_to_csr_index(
    indptr: ArrayLike, indices: ArrayLike, *, shape: Shape, include_perm: bool = True
) -> tuple[mx.array, mx.array, mx.array | None]:
    """``(indptr, indices, permutation or None)`` of a CSC matrix by rows.

    Args:
        indptr: Where each column's entries start, and then where the last ends.
        indices: Each entry's row.
        shape: The matrix's rows and columns.
        include_perm: Whether to give the permutation, by which the new data is
            ``data[permutation]``.
    """
    return csr_to_csc_index(
        indptr, indices, shape=checked_shape(shape)[::-1], include_perm=include_perm
    )
