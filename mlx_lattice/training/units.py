"""The scale of a scan: its point spacing, the voxels that suit it, and signs of other units."""

import warnings

import numpy as np

from .. import ops
from ..kernels import Array

type VoxelSize = tuple[float, float, float]

_PATCH = 500_000  # points that the spacing is measured on
_ENOUGH = 1000  # points, below which their statistics prove nothing
_MOST_VOXELS = 2**30  # along an axis, so that a turned scan still fits int32


def lowest_corner(xyz: Array) -> Array:
    """``xyz.min(axis=0)``, which NumPy does ten times slower than this; 0 without points."""
    return np.array([column.min() if len(column) else 0 for column in xyz.T], np.float64)


def _extents(xyz: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.array([np.ptp(column) if len(column) else 0 for column in xyz.T], np.float64)


def patch_around(xyz: Array, centre: Array) -> Array:
    """The points nearest to a place, as many as a spacing needs. Thinning would widen it."""
    if len(xyz) <= _PATCH:
        return xyz
    distances = np.maximum(np.abs(xyz[:, 0] - centre[0]), np.abs(xyz[:, 1] - centre[1]))
    return xyz[np.argpartition(distances, _PATCH)[:_PATCH]]


def point_spacing(xyz: Array) -> float:
    """The median distance to a point's fourth neighbour, or 0 if there is none to be told apart."""
    xyz = patch_around(xyz, xyz[len(xyz) // 2]) if len(xyz) else xyz
    unit = float(_extents(xyz).max()) / 2**40
    if not 0 < unit < np.inf:
        return 0
    grid = np.pad((xyz - lowest_corner(xyz)) / unit, ((0, 0), (1, 0))).astype(np.int64)
    distinct = np.asarray(ops.downsample_coords(grid, 1).coords)
    if len(distinct) < 5:
        return 0
    queries = distinct[:: max(1, len(distinct) // 5000)]
    squares = np.asarray(ops.build_knn_relation(distinct, queries, k=5).distances)
    return float(np.median(np.sqrt(squares.reshape(len(queries), -1)[:, -1]))) * unit


def voxel_size_for(spacing: float) -> VoxelSize:
    """1.5 spacings wide and a quarter as tall, since many classes differ mainly in height."""
    if not spacing:
        raise ValueError(
            "there are too few distinct points to choose a voxel size, or one lies very far from "
            "the rest; remove it or pass --voxel-size"
        )
    size = float(f"{1.5 * spacing:.2g}")
    return size, size, size / 4


def check_positions(xyz: Array, size: VoxelSize, spacing: float, usual: float) -> None:
    """Refuse what no grid of this size holds; warn of what looks unlike the ``usual`` spacing."""
    extents = _extents(xyz)
    if (extents >= _MOST_VOXELS * np.array(size)).any():
        raise ValueError(
            f"its points span {extents.max():.3g}, which is over 2^30 voxels of {min(size)}; "
            "remove the far outliers"
        )
    if len(xyz) < _ENOUGH:
        return
    if extents[2] > 100 * extents[:2].max() > 0:
        warnings.warn("a scan's x and y look like degrees; project it first", stacklevel=1)
    elif spacing and usual and not 1 / 5 < spacing / usual < 5:
        warnings.warn(
            f"a scan's points lie {spacing:.1g} apart, and the model is for {usual:.1g}; "
            "check its units and its density",
            stacklevel=1,
        )


def check_values(name: str, column: Array, mean: float, deviation: float) -> None:
    """Warn of a feature on another scale than in training, such as 0 to 1 for 0 to 65535."""
    values = column[:: max(1, len(column) // 10_000)].astype(np.float64)
    values = values[np.isfinite(values)]
    if len(values) < _ENOUGH or 1 / 30 < values.std() / deviation < 30:
        return
    if abs(values.mean() - mean) > deviation / 2:
        warnings.warn(
            f"a scan's {name} averages {values.mean():.2g}, and the model is for {mean:.2g}; "
            "check its scale",
            stacklevel=1,
        )
