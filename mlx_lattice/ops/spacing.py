"""The scale of some points: their corners, their spacing, and the voxels that suit it."""

import numpy as np

from ..core.setops import downsample_coords
from ..kernels import Array
from .relations import build_knn_relation

PATCH = 500_000
"""The points that a spacing is measured on."""

_COLUMN_POINTS = 16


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
        unit = float((highest_corner(xyz) - lowest_corner(xyz)).max()) / 2**40
    if not 0 < unit < np.inf:
        return 0
    grid = np.pad((xyz - lowest_corner(xyz)) / unit, ((0, 0), (1, 0))).astype(np.int64)
    distinct = np.asarray(downsample_coords(grid, 1).coords)
    if len(distinct) < 5:
        return 0
    queries = distinct[:: max(1, len(distinct) // 5000)]
    squares = np.asarray(build_knn_relation(distinct, queries, k=5).distances)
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
    width = max(5, np.sqrt(_COLUMN_POINTS / plan_density(xyz)))
    columns = np.floor(xyz[:, :2] / width) @ [2**26, 1]
    order = np.lexsort((xyz[:, 2], columns))
    _, starts, counts = np.unique(columns[order], return_index=True, return_counts=True)
    starts, counts = starts[counts > 4], counts[counts > 4]
    strays, z = 1 + counts // 30, xyz[order, 2]
    heights = z[starts + counts - 1 - strays] - z[starts + strays]
    heights = heights[heights > width] - (width - 5)
    return float(np.quantile(heights, 0.9)) if len(heights) >= 20 else 0
