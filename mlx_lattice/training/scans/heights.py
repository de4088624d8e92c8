"""A point's height above the ground, and the shape of the surface at it."""

import numpy as np

from ...kernels import Array, geometry
from .schema import Recipe, VoxelSize

REACH = 64
"""The distance in voxels beyond which other points hardly change a point's heights."""

SHAPE_COLUMNS = 2
"""The last of the feature: the surface's roughness and its tilt."""

_NEIGHBOURS = 10  # points, which give the surface
_SMOOTHEST = 0.02  # voxel widths


def fill_heights(out: Array, xyz: Array, size: VoxelSize, origin: Array, recipe: Recipe) -> None:
    """Fill the feature ``height`` of the first ``len(out)`` points. The others are context."""
    count, xyz = len(out), np.ascontiguousarray(xyz)
    if not count:
        return
    out[:] = 0
    if recipe.finds_terrain and count >= _NEIGHBOURS:
        points = np.zeros((count, 4))
        points[:, 1:] = xyz[:count]
        out[:, -SHAPE_COLUMNS:] = geometry.surface_shapes(points, size[0], _SMOOTHEST)
    heights = geometry.log_heights(xyz, count, origin.tolist(), size, recipe.finds_terrain)
    out[:, : heights.shape[1]] = heights
