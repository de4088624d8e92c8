"""The scale of a scan: its point spacing, the voxels that suit it, and signs of other units."""

from typing import Any

import numpy as np

from ... import ops
from ...io import PointCloud
from ...kernels import Array
from .problems import warn_of_scan

type VoxelSize = tuple[float, float, float]

_PATCH = 500_000  # points that the spacing is measured on
_ENOUGH = 1000  # points, below which their statistics prove nothing
_MOST_VOXELS = 2**30  # along an axis, so that a turned scan still fits int32
_METRES = {"m": 1.0, "ft": 0.3048, "us-ft": 1200 / 3937, "cm": 0.01, "mm": 0.001}
_SPELLED_OUT = {
    "metre": "m",
    "metres": "m",
    "meter": "m",
    "meters": "m",
    "foot": "ft",
    "feet": "ft",
}


def parse_units(units: str) -> Array:
    """The metres in a unit of each axis, from one name, or from a horizontal and a vertical one."""
    names = [_SPELLED_OUT.get(name.strip(), name.strip()) for name in str(units).lower().split(",")]
    if len(names) > 2 or set(names) - set(_METRES):
        raise ValueError(f"units must be one or two of {', '.join(_METRES)}, got {units!r}")
    return np.array([_METRES[names[i]] for i in (0, 0, -1)])


def metres_per_unit(cloud: PointCloud, units: str | None) -> Array | None:
    """By the caller's word, or else the file's. A unit that is not told is like the other."""
    if units:
        return parse_units(units)
    flat, upright = cloud.units
    if not (flat := flat or upright):
        return None
    if flat.metres is None:
        raise ValueError(f"its x and y are in {flat.name}s; project it first, or name its --units")
    return np.array([flat.metres, flat.metres, (upright or flat).metres or flat.metres])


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
    nearest: Array = np.argpartition(distances, _PATCH)[:_PATCH]
    return xyz[nearest]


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


def check_positions(overview: Any, size: VoxelSize, usual: float) -> None:
    """Refuse what no grid of this size holds; warn of what looks unlike the ``usual`` spacing."""
    with np.errstate(over="ignore"):
        extents = overview.in_metres(overview.high - overview.low)
    if (extents >= _MOST_VOXELS * np.array(size)).any():
        raise ValueError(
            f"its points span {extents.max():.3g}, which is over 2^30 voxels of {min(size)}; "
            "remove the far outliers"
        )
    if overview.points < _ENOUGH:
        return
    ratio = overview.spacing / usual if usual and overview.spacing else 1
    apart = f"a scan's points lie {ratio * usual:.2g} apart, and the model is for {usual:.2g}"
    if extents[2] > 100 * extents[:2].max() > 0:
        warn_of_scan("a scan's x and y look like degrees; project it first")
    elif not 1 / 5 < ratio < 5:
        warn_of_scan(f"{apart}; check its units and its density")
    elif ratio > 2.3 and overview.scale is None:
        warn_of_scan(f"{apart}; if it is in feet, pass --units ft")
    elif ratio < 1 / 2.3:
        warn_of_scan(f"{apart}; check its units, and those of the training scans")


def check_fit(overview: Any, size: VoxelSize) -> None:
    """For a model of any density: warn if its voxels cannot show the scan at all."""
    if overview.points < _ENOUGH:
        return
    width = overview.in_metres(overview.high - overview.low)[:2].max()
    if overview.spacing > 10 * size[0] or width < 10 * size[0]:
        warn_of_scan(
            f"a scan is {width:.3g} wide and its points lie {overview.spacing:.2g} apart, which "
            f"voxels of {size[0]} m do not suit; check its units and its density"
        )


def check_values(name: str, column: Array, mean: float, deviation: float) -> None:
    """Warn of a feature on another scale than in training, such as 0 to 1 for 0 to 65535."""
    values = column[:: max(1, len(column) // 10_000)].astype(np.float64)
    values = values[np.isfinite(values)]
    if len(column) >= _ENOUGH and not len(values):
        warn_of_scan(f"a scan has no values in {name}; going without")
    if len(values) < _ENOUGH or 1 / 8 < values.std() / deviation < 8:
        return
    if abs(values.mean() - mean) > deviation / 2:
        warn_of_scan(
            f"a scan's {name} averages {values.mean():.2g}, and the model is for {mean:.2g}; "
            "check its scale"
        )
