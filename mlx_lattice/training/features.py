"""What the network is told about each point, and the size of the voxels that it sees."""

from collections.abc import Sequence

import numpy as np

from .. import ops
from ..io import PointCloud
from ..kernels import Array

HEIGHT = "height"
"""A feature that no file has to hold: height above the lowest point nearby, at four scales."""

_HEIGHT_CELLS = (1, 2, 6, 20)  # in voxels; each looks at 3 x 3 cells
_USUAL = (
    "intensity",
    "scalar_intensity",
    "return_number",
    "returnnumber",
    "number_of_returns",
    "numberofreturns",
    "red",
    "green",
    "blue",
    "nir",
)
_LABELS = (
    "classification",
    "label",
    "labels",
    "class",
    "semantic",
    "scalar_classification",
    "scalar_label",
)

type VoxelSize = tuple[float, float, float]


def default_features(cloud: PointCloud) -> list[str]:
    """Height, and those of the usual sensor fields that vary."""
    return [
        HEIGHT,
        *(name for name in _USUAL if name in cloud and (cloud[name] != cloud[name][:1]).any()),
    ]


def default_label_field(cloud: PointCloud) -> str:
    for name in _LABELS:
        if name in cloud:
            return name
    raise ValueError(
        f"no field looks like labels among {', '.join(cloud.fields) or 'none'}; name one with "
        "--label-field"
    )


def lowest_corner(xyz: Array) -> Array:
    """``xyz.min(axis=0)``, which NumPy does ten times slower than this; 0 without points."""
    return np.array([column.min() if len(column) else 0 for column in xyz.T], np.float64)


def default_voxel_size(xyz: Array) -> VoxelSize:
    """1.5 times the median distance to a point's fourth neighbour, and a quarter as tall.

    Classes such as ground and low vegetation differ mainly in height.
    """
    if len(xyz) > 500_000:  # a patch, since thinning would widen the spacing
        centre = xyz[len(xyz) // 2]
        xyz = xyz[np.argpartition(np.abs(xyz - centre)[:, :2].max(axis=1), 500_000)[:500_000]]
    unit = float(np.ptp(xyz, axis=0).max()) / 2**40 if len(xyz) else 0
    if unit == 0:
        raise ValueError(
            "there are too few distinct points to choose a voxel size; pass --voxel-size"
        )
    grid = np.pad((xyz - xyz.min(axis=0)) / unit, ((0, 0), (1, 0))).astype(np.int64)
    distinct = np.asarray(ops.downsample_coords(grid, 1).coords)
    queries = distinct[:: max(1, len(distinct) // 5000)]
    squares = np.asarray(ops.build_knn_relation(distinct, queries, k=5).distances)
    spacing = np.median(np.sqrt(squares.reshape(len(queries), -1)[:, -1])) * unit
    size = float(f"{1.5 * spacing:.2g}")
    return size, size, size / 4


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
        elif cloud[name].dtype.kind not in "biuf":
            raise ValueError(f"feature {name!r} is not numeric")
        else:
            columns += [cloud[name]] if cloud[name].ndim == 1 else list(cloud[name].T)
    return np.stack(columns, axis=1, dtype=np.float32, casting="unsafe")


def standardize(features: Array, mean: Sequence[float], deviation: Sequence[float]) -> Array:
    """In place: to mean 0 and deviation 1, with outliers clipped and missing values at the mean."""
    if features.shape[1] != len(mean):
        raise ValueError(f"expected {len(mean)} feature values per point, got {features.shape[1]}")
    features -= np.array(mean, np.float32)
    features /= np.array(deviation, np.float32)
    features[np.isnan(features)] = 0
    return np.clip(features, -6, 6, out=features)
