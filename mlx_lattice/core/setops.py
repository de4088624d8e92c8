"""Functions on bare ``(N, 4)`` coordinate arrays, in which repeats are allowed."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from ..kernels import Array, int32, native
from .types import ArrayLike, TripleLike, bounded_triple, count_array, host_coords


@dataclass(frozen=True, eq=False)
class CoordinateSet:
    """Coordinates, of which the first ``active_rows[0]`` exist."""

    coords: mx.array
    active_rows: mx.array

    @property
    def capacity(self) -> int:
        return self.coords.shape[0]

    @property
    def active_count(self) -> mx.array:
        return self.active_rows


def index_arrays(index: Any) -> tuple[mx.array, mx.array]:
    """The coordinates and count of a hash index."""
    return mx.array(index.coords()), count_array(len(index))


def _distinct(rows: Array) -> CoordinateSet:
    return CoordinateSet(*index_arrays(native.index_rows(rows)[0]))


def downsample_coords(coords: ArrayLike, stride: TripleLike = 2) -> CoordinateSet:
    """The distinct ``floor(c / stride)``, in first-seen order."""
    index, _ = native.index_parents(host_coords(coords), bounded_triple(stride, "stride", 1))
    return CoordinateSet(*index_arrays(index))


def union_coords(lhs: ArrayLike, rhs: ArrayLike) -> CoordinateSet:
    """The distinct rows of either array, in first-seen order, ``lhs`` first."""
    return _distinct(np.concatenate([host_coords(lhs, "lhs"), host_coords(rhs, "rhs")]))


def intersection_coords(lhs: ArrayLike, rhs: ArrayLike) -> CoordinateSet:
    """The distinct rows of ``lhs`` that ``rhs`` has too, in first-seen order."""
    rows = host_coords(lhs, "lhs")
    return _distinct(rows[np.asarray(contains_coords(host_coords(rhs, "rhs"), rows))])


def lookup_coords(coords: ArrayLike, queries: ArrayLike) -> mx.array:
    """For each query, its first row in ``coords`` or -1."""
    index, rows = native.index_rows(host_coords(coords))
    found: mx.array = index.lookup(host_coords(queries, "queries"))
    if len(index) == rows.size:
        return found
    offsets, order = map(np.asarray, native.group_by(np.asarray(rows), len(index)))
    return int32(np.append(order[offsets[:-1]], -1)[np.asarray(found)])


def inverse_map(source: ArrayLike, target: ArrayLike) -> mx.array:
    """For each row of ``target``, its first row in ``source`` or -1."""
    return lookup_coords(source, target)


def contains_coords(coords: ArrayLike, queries: ArrayLike) -> mx.array:
    """For each query, whether ``coords`` has it."""
    return mx.array(np.asarray(lookup_coords(coords, queries)) >= 0)  # type: ignore[arg-type]
