"""Functions on bare ``(N, 1 + dimension)`` coordinate arrays, in which repeats are allowed."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from ..kernels import Array, geometry, int32
from .types import ArrayLike, AxesLike, count_array, host_coords, per_axis


@dataclass(frozen=True, eq=False)
class CoordinateSet:
    """Coordinates, of which the first ``active_rows[0]`` exist.

    Args:
        coords: ``(N, 1 + D)`` integers: the batch, then the spatial axes.
        active_rows: How many of the first rows exist. The rest are padding.
    """

    coords: mx.array
    active_rows: mx.array

    @property
    def capacity(self) -> int:
        """The number of rows, padding included."""
        return self.coords.shape[0]

    @property
    def active_count(self) -> mx.array:
        """The same as ``active_rows``."""
        return self.active_rows


def index_arrays(index: Any) -> tuple[mx.array, mx.array]:
    """The coordinates and count of a hash index."""
    return mx.array(index.coords()), count_array(len(index))


def _distinct(rows: Array) -> CoordinateSet:
    return CoordinateSet(*index_arrays(geometry.index_rows(rows)[0]))


def downsample_coords(
    coords: ArrayLike, stride: AxesLike = 2, *, dimension: int = 3
) -> CoordinateSet:
    """The distinct ``floor(c / stride)``, in first-seen order.

    Args:
        coords: ``(N, 1 + D)`` integers: the batch, then the spatial axes.
        stride: How many cells of the finer side one cell of the coarser spans.
        dimension: The number of spatial axes, D, from 1 to 4.
    """
    rows, steps = host_coords(coords, dimension=dimension), per_axis(stride, "stride", 1, dimension)
    return CoordinateSet(*index_arrays(geometry.index_parents(rows, steps)[0]))


def union_coords(lhs: ArrayLike, rhs: ArrayLike, *, dimension: int = 3) -> CoordinateSet:
    """The distinct rows of either array, in first-seen order, ``lhs`` first.

    Args:
        lhs: ``(N, 1 + D)`` coordinates.
        rhs: ``(M, 1 + D)`` coordinates.
        dimension: The number of spatial axes, D, from 1 to 4.
    """
    sides = host_coords(lhs, "lhs", dimension), host_coords(rhs, "rhs", dimension)
    return _distinct(np.concatenate(sides))


def intersection_coords(lhs: ArrayLike, rhs: ArrayLike, *, dimension: int = 3) -> CoordinateSet:
    """The distinct rows of ``lhs`` that ``rhs`` has too, in first-seen order.

    Args:
        lhs: ``(N, 1 + D)`` coordinates.
        rhs: ``(M, 1 + D)`` coordinates.
        dimension: The number of spatial axes, D, from 1 to 4.
    """
    rows, others = host_coords(lhs, "lhs", dimension), host_coords(rhs, "rhs", dimension)
    return _distinct(rows[np.asarray(contains_coords(others, rows, dimension=dimension))])


def lookup_coords(coords: ArrayLike, queries: ArrayLike, *, dimension: int = 3) -> mx.array:
    """For each query, its first row in ``coords`` or -1.

    Args:
        coords: ``(N, 1 + D)`` integers: the batch, then the spatial axes.
        queries: ``(M, 1 + D)`` coordinates.
        dimension: The number of spatial axes, D, from 1 to 4.
    """
    index, rows = geometry.index_rows(host_coords(coords, dimension=dimension))
    found: mx.array = index.lookup(host_coords(queries, "queries", dimension))
    if len(index) == rows.size:
        return found
    offsets, order = map(np.asarray, geometry.group_by(np.asarray(rows), len(index)))
    first_rows = np.pad(order[offsets[:-1]], (0, 1), constant_values=-1)  # -1 finds the last
    return int32(first_rows[np.asarray(found)])


def inverse_map(source: ArrayLike, target: ArrayLike, *, dimension: int = 3) -> mx.array:
    """For each row of ``target``, its first row in ``source`` or -1.

    Args:
        source: ``(N, 1 + D)`` coordinates.
        target: ``(M, 1 + D)`` coordinates.
        dimension: The number of spatial axes, D, from 1 to 4.
    """
    return lookup_coords(source, target, dimension=dimension)


def contains_coords(coords: ArrayLike, queries: ArrayLike, *, dimension: int = 3) -> mx.array:
    """For each query, whether ``coords`` has it.

    Args:
        coords: ``(N, 1 + D)`` integers: the batch, then the spatial axes.
        queries: ``(M, 1 + D)`` coordinates.
        dimension: The number of spatial axes, D, from 1 to 4.
    """
    return mx.array(np.asarray(lookup_coords(coords, queries, dimension=dimension)) >= 0)  # type: ignore[arg-type]
