"""A point's height above the ground, and the shape of the surface at it."""

import numpy as np

from ...kernels import Array, geometry
from .schema import Recipe, VoxelSize

SHAPE_COLUMNS = 2
"""The last of the feature: the surface's roughness and its tilt."""

ABOVE_TERRAIN = 7
"""The column with the height above the terrain, unless that is levelled."""

FAR_REACH = 240
"""The distance in voxels up to which ``floor_points`` count, where the terrain is levelled."""

_NEIGHBOURS = 10  # points, which give the surface
_SMOOTHEST = 0.02  # voxel widths
_FLOOR_COLUMN = 8  # voxel widths


def reach_of(recipe: Recipe) -> int:
    """The distance in voxels beyond which other points hardly change a point's heights."""
    return 80 if recipe.levels_terrain else 64


def floor_points(xyz: Array, size: VoxelSize) -> Array:
    """The lowest point of each wide column, which is all that counts of a distant place."""
    places = np.zeros((len(xyz), 4), np.int64)
    places[:, 1:3] = np.floor(xyz[:, :2] / (_FLOOR_COLUMN * size[0]))
    index, rows = geometry.index_rows(places)
    lowest, columns = np.full(len(index), np.inf), np.asarray(rows)
    np.minimum.at(lowest, columns, xyz[:, 2])
    found = np.flatnonzero(xyz[:, 2] == lowest[columns])
    return np.asarray(xyz[found[np.unique(columns[found], return_index=True)[1]]])


def fill_heights(out: Array, xyz: Array, size: VoxelSize, origin: Array, recipe: Recipe) -> Array:
    """Fill the feature ``height`` of the first ``len(out)`` points. The others are context.

    It returns the positions at which the network sees them.
    """
    count, xyz = len(out), np.ascontiguousarray(xyz)
    if not count:
        return xyz[:0]
    out[:] = 0
    if recipe.finds_terrain and count >= _NEIGHBOURS:
        points = np.zeros((count, 4))
        points[:, 1:] = xyz[:count]
        out[:, -SHAPE_COLUMNS:] = geometry.surface_shapes(points, size[0], _SMOOTHEST)
        del points
    if not recipe.levels_terrain:
        heights = geometry.log_heights(xyz, count, origin.tolist(), size, recipe.finds_terrain)
        out[:, : heights.shape[1]] = heights
        return xyz[:count]
    terrain = np.asarray(geometry.terrain_features(xyz, count, origin.tolist(), size))
    out[:, :-SHAPE_COLUMNS], levelled = terrain[:, :-1], xyz[:count].copy()
    levelled[:, 2] -= terrain[:, -1]
    return levelled
