"""The geometry of a join: its rows, and where each side's rows land."""

import weakref
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..kernels import Array, RowMap, int32
from .compat.padding import without_padding
from .coordinates import Coordinates
from .setops import CoordinateSet
from .types import ArrayLike, Count, check_dimension, choice, count_array

JOINS = ("inner", "left", "right", "outer")


class Joined(NamedTuple):
    """A join's ``out`` coordinates, and their rows in ``lhs`` and ``rhs``; None is all of them."""

    out: Coordinates
    lhs: RowMap | None
    rhs: RowMap | None


def same_stride(lhs: Coordinates, rhs: Coordinates) -> None:
    if lhs.dimension != rhs.dimension:
        raise ValueError(
            f"both tensors must have one dimension, got {lhs.dimension} and {rhs.dimension}"
        )
    if lhs.stride != rhs.stride:
        raise ValueError(f"both tensors must have one stride, got {lhs.stride} and {rhs.stride}")


def join_coordinates(lhs: Coordinates, rhs: Coordinates, join: str) -> Joined:
    """The geometry of a join. Where it keeps exactly one side's rows, ``out`` is that side's set.

    Args:
        lhs: The left set.
        rhs: The right set, of the same stride.
        join: ``'inner'`` keeps the left rows that the right has too, ``'left'`` and ``'right'``
            one side's rows, and ``'outer'`` the left rows and then the rest of the right.
    """
    choice(join, JOINS, "join")
    same_stride(lhs, rhs)
    if join == "right":
        return Joined(rhs, rhs.rows_in(lhs), None)
    matches = lhs.rows_in(rhs)
    if matches is None or join == "left":
        return Joined(lhs, None, matches)
    # Only weakly: in a chain of joins, each result would keep the next one alive.
    kept: list[weakref.ref[Coordinates] | None] = lhs.cached(f"_{join}", list, rhs)
    if kept == [None]:
        return Joined(lhs, None, matches)
    if not (kept and kept[0] and (out := kept[0]())):
        if not (built := (_inner if join == "inner" else _outer)(lhs, rhs, matches)):
            kept[:] = [None]
            return Joined(lhs, None, matches)
        rows, left, right = built
        out = Coordinates.trusted(rows, lhs.stride, lhs.lineage)
        sides = (
            RowMap.trusted(int32(left), len(lhs), True),
            RowMap.trusted(int32(right), len(rhs), True),
        )
        out.cached("_sides", lambda: sides)
        kept[:] = [weakref.ref(out)]
    return Joined(out, *out.cached("_sides", lambda: (None, None)))


def _inner(
    lhs: Coordinates, rhs: Coordinates, matches: RowMap
) -> tuple[Array, Array, Array] | None:
    found = np.asarray(matches.rows)
    kept = np.flatnonzero(found >= 0)
    return None if len(kept) == len(lhs) else (lhs.rows.take(kept, axis=0), kept, found.take(kept))


def _outer(
    lhs: Coordinates, rhs: Coordinates, matches: RowMap
) -> tuple[Array, Array, Array] | None:
    extra = np.flatnonzero(np.asarray(matches.inverse.rows) < 0).astype(np.int32)
    if not len(extra):
        return None
    left = np.arange(len(lhs) + len(extra), dtype=np.int32)
    left[len(lhs) :] = -1
    right = np.concatenate([np.asarray(matches.rows), extra])
    return np.concatenate([lhs.rows, rhs.rows.take(extra, axis=0)]), left, right


@dataclass(frozen=True, eq=False)
class SparseAlignment(CoordinateSet):
    """The rows of a join, and for each its int32 row on either side or -1.

    Args:
        coords: ``(N, 1 + D)`` integers: the batch, then the spatial axes.
        active_rows: How many of the first rows exist. The rest are padding.
        lhs_rows: ``(N,)``.
        rhs_rows: ``(N,)``.
    """

    lhs_rows: mx.array
    rhs_rows: mx.array


def alignment(lhs: Coordinates, rhs: Coordinates, join: str) -> SparseAlignment:
    out, *maps = join_coordinates(lhs, rhs, join)
    rows = (np.arange(len(out)) if side is None else np.asarray(side.rows) for side in maps)
    return SparseAlignment(mx.array(out.rows), count_array(len(out)), *map(int32, rows))


def build_sparse_alignment(
    lhs_coords: ArrayLike,
    lhs_active_rows: Count | None,
    rhs_coords: ArrayLike,
    rhs_active_rows: Count | None,
    *,
    join: str = "inner",
    dimension: int = 3,
) -> SparseAlignment:
    """The rows of a join of two coordinate arrays, and for each its row on either side or -1.

    Args:
        lhs_coords: ``(N, 1 + D)`` coordinates.
        lhs_active_rows: How many of the first on the left exist.
        rhs_coords: ``(M, 1 + D)`` coordinates.
        rhs_active_rows: How many of the first on the right exist.
        join: The rows of the result: those in both (``'inner'``), in either (``'outer'``), or of
            one side (``'left'``, ``'right'``).
        dimension: The number of spatial axes, D, from 1 to 4.
    """
    stride = (1,) * check_dimension(dimension)
    lhs = without_padding(lhs_coords, stride, lhs_active_rows)
    return alignment(lhs, without_padding(rhs_coords, stride, rhs_active_rows), join)
