"""The scale of some points: their corners, their spacing, and the voxels that suit it."""

import numpy as np

from ..core.setops import downsample_coords
from ..kernels import Array
from .relations import build_knn_relation

PATCH = 500_000
"""The points that a spacing is measured on."""

_GRID = 2**40  # cells along the longest side, in which positions are compared
_QUERIES = 5000
_NEAREST = 5  # a point and its four neighbours
_COLUMN_POINTS, _FEWEST_IN_A_COLUMN, _POINTS_TO_A_STRAY = 16, 5, 30
_NARROWEST_COLUMN = 5  # units of the positions
_FEWEST_COLUMNS = 20


def lowest_corner(xyz: Array) -> Array:
    """``xyz.min(axis=0)``, which NumPy does ten times slower than this; 0 without points."""
    return np.array([column.min() if len(column) else 0 for column in xyz.T], np.float64)


def highest_corner(xyz: Array) -> Array:
    return np.array([column.max() if len(column) else 0 for column in xyz.T], np.float64)


def patch_around(xyz: Array, centre: Array, count: int = PATCH) -> Array:
    """The points nearest to a place in plan. Thinning would widen their spacing."""
    if len(xyz) <= count:
        return xyz
    distances = np.maximum(np.abs(xyz[:, 0] - centre[0]), np.abs(xyz[:, 1] - centre[1]))
    return np.asarray(xyz.take(np.argpartition(distances, count)[:count], axis=0))


def point_spacing(xyz: Array) -> float:
    """The median distance to a point's fourth neighbour, or 0 if there is none to be told apart."""
    xyz = patch_around(xyz, xyz[len(xyz) // 2]) if len(xyz) else xyz
    with np.errstate(over="ignore"):
        unit = float((highest_corner(xyz) - lowest_corner(xyz)).max()) / _GRID
    if not 0 < unit < np.inf:
        return 0
    grid = np.pad((xyz - lowest_corner(xyz)) / unit, ((0, 0), (1, 0))).astype(np.int64)
    distinct = np.asarray(downsample_coords(grid, 1).coords)
    if len(distinct) < _NEAREST:
        return 0
    queries = distinct[:: max(1, len(distinct) // _QUERIES)]
    squares = np.asarray(build_knn_relation(distinct, queries, k=_NEAREST).distances)
    return float(np.median(np.sqrt(squares.reshape(len(queries), -1)[:, -1]))) * unit


def voxel_size_for(spacing: float) -> tuple[float, float, float]:
    """1.5 spacings wide and a quarter as tall, since many classes differ mainly in height."""
    if not spacing:
        raise ValueError(
            "there are too few distinct points to choose a voxel size, or one lies very far from "
            "the rest; remove it or pass `voxel_size`"
        )
    size = float(f"{1.5 * spacing:.2g}")
    return size, size, size / 4


def plan_density(xyz: Array) -> float:
    """The points in a unit of area where there are any, or infinity if that cannot be told."""
    spacing = point_spacing(xyz * [1, 1, 0])
    return 3.7 / (np.pi * spacing**2) if spacing else np.inf  # a Poisson process's median


def standing_height(xyz: Array) -> float:
    """The height that a tenth of what stands on the ground exceeds, as seen from the air.

    Stray points and the slope of the ground hardly count. It is 0 if little stands.
    """
    xyz = xyz - lowest_corner(xyz)
    width = max(_NARROWEST_COLUMN, np.sqrt(_COLUMN_POINTS / plan_density(xyz)))
    columns = np.floor(xyz[:, :2] / width) @ [2**26, 1]
    order = np.lexsort((xyz[:, 2], columns))
    _, starts, counts = np.unique(columns[order], return_index=True, return_counts=True)
    is_filled = counts >= _FEWEST_IN_A_COLUMN
    starts, counts = starts[is_filled], counts[is_filled]
    strays, z = 1 + counts // _POINTS_TO_A_STRAY, xyz[order, 2]
    heights = z[starts + counts - 1 - strays] - z[starts + strays]
    heights = heights[heights > width] - (width - _NARROWEST_COLUMN)
    return float(np.quantile(heights, 0.9)) if len(heights) >= _FEWEST_COLUMNS else 0
