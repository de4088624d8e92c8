"""The geometry of a join: its rows, and where each side's rows land."""

from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..kernels import RowMap, int32
from .manager import CoordinateManager
from .setops import CoordinateSet
from .sites import Sites
from .types import ArrayLike, Count, choice, count_array

JOINS = ("inner", "left", "right", "outer")


class Joined(NamedTuple):
    """The result's rows, and each one's row on either side. No map is the identity."""

    sites: Sites
    lhs: RowMap | None
    rhs: RowMap | None


def same_stride(lhs: Sites, rhs: Sites) -> None:
    if lhs.stride != rhs.stride:
        raise ValueError(f"both tensors must have one stride, got {lhs.stride} and {rhs.stride}")


def join_sites(lhs: Sites, rhs: Sites, join: str) -> Joined:
    """Where the join keeps exactly one side's rows, the result is that side's set."""
    choice(join, JOINS, "join")
    same_stride(lhs, rhs)
    if join == "right":
        return Joined(rhs, rhs.rows_in(lhs), None)
    matches = lhs.rows_in(rhs)
    if matches is None or join == "left":
        return Joined(lhs, None, matches)
    build = _inner if join == "inner" else _outer
    return lhs.cached(join, lambda: build(lhs, rhs, matches), rhs) or Joined(lhs, None, matches)


def _inner(lhs: Sites, rhs: Sites, matches: RowMap) -> Joined | None:
    found = np.asarray(matches.rows)
    kept = np.flatnonzero(found >= 0)
    if len(kept) == lhs.count:
        return None
    maps = RowMap(int32(kept), lhs.count, True), RowMap(int32(found.take(kept)), rhs.count, True)
    return Joined(lhs.subset(kept), *maps)


def _outer(lhs: Sites, rhs: Sites, matches: RowMap) -> Joined | None:
    extra = np.flatnonzero(np.asarray(matches.inverse.rows) < 0).astype(np.int32)
    if not len(extra):
        return None
    left = np.arange(lhs.count + len(extra), dtype=np.int32)
    left[lhs.count :] = -1
    right = np.concatenate([np.asarray(matches.rows), extra])
    sites = Sites(lhs.manager, np.concatenate([lhs.rows, rhs.rows.take(extra, axis=0)]), lhs.stride)
    return Joined(
        sites, RowMap(int32(left), lhs.count, True), RowMap(int32(right), rhs.count, True)
    )


@dataclass(frozen=True, eq=False)
class SparseAlignment(CoordinateSet):
    """The rows of a join, and for each its int32 row on either side or -1."""

    lhs_rows: mx.array
    rhs_rows: mx.array


def alignment(lhs: Sites, rhs: Sites, join: str) -> SparseAlignment:
    sites, *maps = join_sites(lhs, rhs, join)
    rows = (np.arange(sites.count) if side is None else np.asarray(side.rows) for side in maps)
    return SparseAlignment(mx.array(sites.rows), count_array(sites.count), *map(int32, rows))


def build_sparse_alignment(
    lhs_coords: ArrayLike,
    lhs_active_rows: Count | None,
    rhs_coords: ArrayLike,
    rhs_active_rows: Count | None,
    *,
    join: str = "inner",
) -> SparseAlignment:
    """``align_sparse`` for bare coordinate arrays."""
    manager = CoordinateManager()
    lhs = manager._insert(lhs_coords, 1, lhs_active_rows)
    return alignment(lhs, manager._insert(rhs_coords, 1, rhs_active_rows), join)
