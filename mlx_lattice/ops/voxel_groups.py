"""The points of each voxel as a padded list, as detectors encode them."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..core.types import INT32_MAX, ArrayLike, host, integer
from ..extend import Coordinates
from ..kernels import int32


class VoxelGroups(NamedTuple):
    """The result of ``group_voxels``, for V voxels and P points. All are int32.

    Args:
        cells: ``(V, D)``: each voxel's cell, counted from the lower corner.
        rows: ``(V, max_points)``: the rows of its first points, and then -1.
        counts: ``(V,)``: how many of those there are.
        voxel_of_point: ``(P,)``: each point's voxel, even if that is full; -1 if it has none.
    """

    cells: mx.array
    rows: mx.array
    counts: mx.array
    voxel_of_point: mx.array


def group_voxels(
    points: ArrayLike,
    voxel_size: ArrayLike,
    bounds: ArrayLike,
    *,
    max_points: int,
    max_voxels: int = INT32_MAX,
) -> VoxelGroups:
    """Lists the first points of the first voxels of a grid, both in the order of the points.

    Cells are worked out in the points' own precision. A point outside the grid, or one that is not
    finite, is in no voxel.

    Args:
        points: ``(P, D)`` positions.
        voxel_size: The ``(D,)`` edges of a voxel.
        bounds: ``(2 * D,)``: the lower corner and then the upper. The grid has the nearest whole
            number of cells along each axis.
        max_points: The most points that a voxel lists.
        max_voxels: The most voxels.
    """
    xyz, most = host(points, "points"), integer(max_points, "max_points", 1)
    kind = np.result_type(xyz, np.float32)
    size, corners = host(voxel_size, "voxel_size").astype(kind), host(bounds, "bounds").astype(kind)
    if xyz.ndim != 2 or size.shape != xyz.shape[1:] or corners.shape != (2 * size.size,):
        raise ValueError(
            "points, voxel_size and bounds must have shapes (P, D), (D,) and (2 * D,), got "
            f"{xyz.shape}, {size.shape} and {corners.shape}"
        )
    low, high = corners.reshape(2, -1)
    with np.errstate(all="ignore"):
        grid = np.floor((high - low) / size + 0.5)
    if not ((size > 0) & (grid >= 1) & (grid < INT32_MAX)).all():
        raise ValueError(f"bounds {corners} must span from 1 to 2^31 voxels of {size} on each axis")
    cells = np.floor((xyz - low) / size)
    inside = np.flatnonzero(((cells >= 0) & (cells < grid)).all(1))
    voxels, places = Coordinates.merged(
        np.pad(cells[inside].astype(np.int32), [(0, 0), (1, 0)]), dimension=size.size
    )
    count, members = min(len(voxels), integer(max_voxels, "max_voxels", 1)), places.readers
    owners = members.owners()
    ranks = np.arange(members.edges) - np.asarray(members.offsets)[owners]
    listed = (owners < count) & (ranks < most)
    rows = np.full((count, most), -1, np.int32)
    rows[owners[listed], ranks[listed]] = inside[np.asarray(members.indices)[listed]]
    voxel_of_point = np.full(len(xyz), -1, np.int32)
    voxel_of_point[inside] = np.where(np.asarray(places.rows) < count, places.rows, -1)
    counts = np.minimum(np.asarray(members.lengths)[:count], most)
    return VoxelGroups(*map(int32, (voxels.rows[:count, 1:], rows, counts, voxel_of_point)))
