"""What the network is told about each point."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ...io import PointCloud
from ...kernels import Array
from . import surfaces
from .fields import field_of
from .heights import COLUMNS, heights
from .sensors import UNLIMITED, Curve, within
from .units import VoxelSize, lowest_corner

HEIGHT = "height"
"""A feature that no file has to hold: heights above the ground, and in version 2 the surface."""

_GRID = 3840  # voxels: a multiple of every cell of the heights, and of a network's strides


def grid_origin(low: Array, size: VoxelSize, version: int) -> Array:
    """Where the voxels start for points above ``low``. In version 2, all scans share one grid."""
    if version == 1:
        return low
    period = _GRID * np.array(size)
    return np.asarray(np.floor(low / period) * period)


def feature_fields(
    cloud: PointCloud, names: Sequence[str], curves: Mapping[str, Curve | None]
) -> dict[str, Array]:
    """The fields among the features, as float32, and through its curve if a field has one."""
    fields = {}
    for name in (name for name in names if name != HEIGHT):
        if name in curves and not curves[name]:
            fields[name] = np.full(len(cloud), np.nan, np.float32)
        elif (values := field_of(cloud, name)).dtype.kind not in "biuf":
            raise ValueError(f"feature {name!r} is not numeric")
        else:
            with np.errstate(over="ignore"):
                fields[name] = curve(values) if (curve := curves.get(name)) else values.astype("f4")
    return fields


def point_features(
    cloud: PointCloud,
    names: Sequence[str],
    voxel_size: VoxelSize,
    version: int = 1,
    origin: Array | None = None,
) -> Array:
    """``(N, C)`` float32 features of a cloud of finite points, which has its ``feature_fields``."""
    xyz, columns = cloud.xyz, list[Array]()
    for name in names:
        if name == HEIGHT:
            start = (
                grid_origin(lowest_corner(xyz), voxel_size, version) if origin is None else origin
            )
            columns += heights(xyz, voxel_size, start, version)
            columns += surfaces.surfaces(xyz, voxel_size[0]) if version > 1 else []
        else:
            columns += list(cloud[name].reshape(len(xyz), math.prod(cloud[name].shape[1:])).T)
    return np.stack(columns, axis=1, dtype=np.float32, casting="unsafe")


def column_names(fields: Mapping[str, Array], names: Sequence[str], version: int) -> list[str]:
    """The name of each column of ``point_features``, given the ``feature_fields``."""
    widths = {name: math.prod(values.shape[1:]) for name, values in fields.items()}
    widths[HEIGHT] = COLUMNS[version] + surfaces.COLUMNS * (version > 1)
    return [name for name in names for _ in range(widths[name])]


def standardize(
    features: Array,
    mean: Sequence[float],
    deviation: Sequence[float],
    limits: Sequence[Sequence[float]] = (),
) -> Array:
    """In place: to mean 0 and deviation 1, with outliers clipped and missing values at the mean."""
    if features.shape[1] != len(mean):
        raise ValueError(f"expected {len(mean)} feature values per point, got {features.shape[1]}")
    for column, own in zip(features.T, limits):
        if tuple(own) != UNLIMITED:
            column[~within(column, own)] = np.nan
    features -= np.array(mean, np.float32)
    features /= np.array(deviation, np.float32)
    features[np.isnan(features)] = 0
    return np.clip(features, -6, 6, out=features)
