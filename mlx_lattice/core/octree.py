"""Morton order and octree occupancy. In both, x is the fastest axis, unlike in kernel taps."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from ..kernels import Array, geometry, int32
from .setops import CoordinateSet, index_arrays
from .types import ArrayLike, Count, active, count_array, host, host_coords, host_integers


@dataclass(frozen=True, eq=False)
class CoordinateOrdering:
    """``coords`` is the input at ``order``; ``inverse_rows[i]`` is where old row i went."""

    coords: mx.array
    order: mx.array
    inverse_rows: mx.array


@dataclass(frozen=True, eq=False)
class SparseOccupancy(CoordinateSet):
    """Parents, each with an int32 mask of its eight children.

    Args:
        coords: ``(N, 4)`` integers: batch, x, y and z.
        active_rows: How many of the first rows exist. The rest are padding.
        occupancy: ``(N,)`` masks of eight bits.
    """

    occupancy: mx.array


@dataclass(frozen=True, eq=False)
class OccupancyExpansion(CoordinateSet):
    """Children, each with its parent's row and its child number.

    Args:
        coords: ``(N, 4)`` integers: batch, x, y and z.
        active_rows: How many of the first rows exist. The rest are padding.
        parent_rows: ``(N,)``.
        child_indices: ``(N,)``, from 0 to 7.
    """

    parent_rows: mx.array
    child_indices: mx.array


def _interleave(xyz: Array) -> Array:
    """The low 21 bits of three columns, woven into 63."""
    bits = xyz.astype(np.int64) & 0x1FFFFF
    for shift, mask in (
        (32, 0x1F00000000FFFF),
        (16, 0x1F0000FF0000FF),
        (8, 0x100F00F00F00F00F),
        (4, 0x10C30C30C30C30C3),
        (2, 0x1249249249249249),
    ):
        bits = (bits | bits << shift) & mask
    code: Array = bits[:, 0] | bits[:, 1] << 1 | bits[:, 2] << 2
    return code


def morton_codes(coords: ArrayLike) -> mx.array:
    """int64 codes: the low 21 bits of x, y and z interleaved, plus ``batch << 60``.

    If that overflows or gives two coordinates one code, it is an error; ``morton_order`` has no
    such limit.
    """
    rows = host_coords(coords)
    batches, spatial = rows[:, 0].astype(np.int64), _interleave(rows[:, 1:])
    codes = spatial + (batches << 60)
    fits = ((batches >= 0) & (batches < 8) & (codes >= 0)).all()
    small = ((rows[:, 1:] >= 0) & (rows[:, 1:] < 2**20)).all()
    if not fits or not (small or len(np.unique(codes)) == len(geometry.index_rows(rows)[0])):
        raise ValueError(
            "these coordinates do not fit distinct 64-bit Morton codes (batches 0 to 7 and "
            "coordinates 0 to 2^20 - 1 always do); use morton_order"
        )
    return mx.array(codes)


def morton_order(coords: ArrayLike) -> mx.array:
    """The stable permutation that sorts by batch and then along the Z curve."""
    rows = host_coords(coords)
    levels = [_interleave(rows[:, 1:] >> shift) for shift in range(0, 8 * rows.itemsize, 21)]
    return int32(np.lexsort([*levels, rows[:, 0]]))


def morton_sort_coords(coords: ArrayLike) -> CoordinateOrdering:
    """The coordinates in ``morton_order``, with the permutation both ways."""
    order = np.asarray(morton_order(coords))
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return CoordinateOrdering(mx.array(host_coords(coords)[order]), int32(order), int32(inverse))


def occupancy_downsample(coords: ArrayLike, active_rows: Count | None = None) -> SparseOccupancy:
    """The parents ``floor(c / 2)``. Bit ``(x&1) + 2(y&1) + 4(z&1)`` marks each child.

    Args:
        coords: ``(N, 4)`` integers: batch, x, y and z.
        active_rows: How many of the first rows exist. The rest are padding.
    """
    rows = host_coords(coords)
    rows = rows[: active(active_rows, len(rows))]
    index, parents = geometry.index_parents(rows, (2, 2, 2))
    children = np.zeros((len(index), 8), bool)
    children[np.asarray(parents), (rows[:, 1:] & 1) @ [1, 2, 4]] = True
    masks = np.packbits(children, axis=1, bitorder="little")[:, 0]
    return SparseOccupancy(*index_arrays(index), int32(masks))


def occupancy_expand(
    coords: ArrayLike, occupancy: ArrayLike, active_rows: Count | None = None
) -> OccupancyExpansion:
    """The inverse of ``occupancy_downsample``: children by parent, then by child number.

    Args:
        coords: ``(N, 4)`` integers: batch, x, y and z.
        occupancy: ``(N,)`` masks of eight bits.
        active_rows: How many of the first rows exist. The rest are padding.
    """
    rows, given = host_coords(coords), host(occupancy, "occupancy")
    if given.shape != (len(rows),):
        raise ValueError(f"occupancy must have shape ({len(rows)},), got {given.shape}")
    masks = host_integers(given[: active(active_rows, len(rows))], "occupancy", 0, 255)
    parents, children = np.nonzero(masks[:, None] >> np.arange(8) & 1)
    found = child_coords_from_indices(rows[parents], children)
    return OccupancyExpansion(found, count_array(len(parents)), int32(parents), int32(children))


def child_coords_from_indices(parent_coords: ArrayLike, child_indices: ArrayLike) -> mx.array:
    """One child of each parent, by its number from 0 to 7.

    Args:
        parent_coords: ``(N, 4)``.
        child_indices: ``(N,)``, from 0 to 7.
    """
    rows = host_coords(parent_coords, "parent_coords").copy()
    children = host_integers(child_indices, "child_indices", 0, 7)
    if len(children) != len(rows):
        raise ValueError(f"expected {len(rows)} child indices, one per parent, got {len(children)}")
    doubled = rows[:, 1:] << 1
    if (doubled >> 1 != rows[:, 1:]).any():
        raise ValueError(f"a child coordinate is outside the range of {rows.dtype}")
    rows[:, 1:] = doubled + (children[:, None] >> np.arange(3) & 1)
    return mx.array(rows)
