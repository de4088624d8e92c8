"""What the network is told about each point."""

import math
from collections.abc import Sequence

import numpy as np

from .. import ops
from ..io import PointCloud
from ..kernels import Array
from .fields import field_of
from .units import VoxelSize, lowest_corner

HEIGHT = "height"
"""A feature that no file has to hold: height above the lowest point nearby, at four scales."""

_HEIGHT_CELLS = (1, 2, 6, 20)  # in voxels; each looks at 3 x 3 cells


def _heights(xyz: Array, voxel_size: VoxelSize) -> list[Array]:
    flat = xyz - lowest_corner(xyz)
    depth = -flat[:, 2:].astype(np.float32)
    flat[:, 2] = 0
    cells = ops.sparse_quantize(flat, voxel_size)
    del flat
    lowest = ops.voxelize_with_quantization(cells, depth, reduction="max")
    places, columns = np.asarray(cells.coords)[:, 1:], []
    for size in _HEIGHT_CELLS:
        blocks = ops.sparse_quantize(places, size)
        coarse = ops.voxelize_with_quantization(blocks, lowest.feats, reduction="max")
        ground = ops.voxels_to_points(
            ops.max_pool3d(coarse, kernel_size=(3, 3, 1), stride=1), blocks
        )
        above = np.asarray(ground)[np.asarray(cells.inverse_rows), 0] - depth[:, 0]
        columns.append(np.log1p(above / np.float32(voxel_size[2])))
    return columns


def point_features(cloud: PointCloud, names: Sequence[str], voxel_size: VoxelSize) -> Array:
    """``(N, C)`` float32 features of a cloud whose points are all finite."""
    columns: list[Array] = []
    for name in names:
        if name == HEIGHT:
            columns += (
                _heights(cloud.xyz, voxel_size)
                if len(cloud)
                else [np.zeros(0)] * len(_HEIGHT_CELLS)
            )
        elif (values := field_of(cloud, name)).dtype.kind not in "biuf":
            raise ValueError(f"feature {name!r} is not numeric")
        else:
            columns += [values] if values.ndim == 1 else list(values.T)
    return np.stack(columns, axis=1, dtype=np.float32, casting="unsafe")


def column_names(cloud: PointCloud, names: Sequence[str]) -> list[str]:
    """The name of each column of ``point_features``."""
    widths = (
        len(_HEIGHT_CELLS) if name == HEIGHT else math.prod(field_of(cloud, name).shape[1:])
        for name in names
    )
    return [name for name, width in zip(names, widths) for _ in range(width)]


def standardize(features: Array, mean: Sequence[float], deviation: Sequence[float]) -> Array:
    """In place: to mean 0 and deviation 1, with outliers clipped and missing values at the mean."""
    if features.shape[1] != len(mean):
        raise ValueError(f"expected {len(mean)} feature values per point, got {features.shape[1]}")
    features -= np.array(mean, np.float32)
    features /= np.array(deviation, np.float32)
    features[np.isnan(features)] = 0
    return np.clip(features, -6, 6, out=features)
