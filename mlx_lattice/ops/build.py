"""Making sparse tensors from coordinates, points and dense grids, and the ways back."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..core.manager import CoordinateManager
from ..core.observe import observed
from ..core.points import (
    Points,
    PointVoxelMap,
    SparseQuantization,
    Vector,
    interpolate_point_features,
)
from ..core.sites import Sites
from ..core.tensor import SparseTensor, check_fill, sparse
from ..core.types import (
    INT32_MAX,
    ArrayLike,
    Count,
    TripleLike,
    active,
    as_array,
    as_floats,
    as_matrix,
    bounded_triple,
    choice,
    host,
    host_coords,
    host_integers,
    triple,
)
from ..kernels import (
    Array,
    RowMap,
    Segments,
    gather_rows,
    int32,
    native,
    segment_max,
    segment_mean,
    segment_sum,
)

REDUCTIONS = {"mean": segment_mean, "sum": segment_sum, "max": segment_max}


def _merged(
    feats: ArrayLike, given: int, rows: mx.array | Array, sites: Sites, how: str
) -> mx.array:
    """Reduce the first ``len(rows)`` of ``given`` feature rows onto the rows of ``sites``."""
    values = as_floats(feats, "feats")
    if values.shape[0] != given:
        raise ValueError(f"feats must have {given} rows, one per input row, got {values.shape}")
    values = values if len(rows) == given else values[: len(rows)]
    return REDUCTIONS[how](values, Segments.grouping(rows, sites.count))


def sparse_from_coordinates(
    coords: ArrayLike,
    feats: ArrayLike,
    *,
    stride: TripleLike = 1,
    batch_counts: Sequence[int] | None = None,
    duplicate_reduction: str = "none",
) -> SparseTensor:
    """A tensor on ``(N, 4)`` coordinates.

    ``'mean'``, ``'sum'`` or ``'max'`` merges repeated ones, in first-seen order; ``batch_counts``
    describes the rows before merging.
    """
    choice(duplicate_reduction, ("none", *REDUCTIONS), "duplicate_reduction")
    x = SparseTensor(coords, feats, stride, batch_counts=batch_counts)
    if duplicate_reduction == "none":
        return x
    index, rows = native.index_rows(x._sites.rows)
    sites = Sites.from_index(x.coord_manager, index, x.stride)
    return x._moved(sites, _merged(x.feats, x.capacity, rows, sites, duplicate_reduction))


def sparse_collate(
    coords: Sequence[ArrayLike],
    feats: Sequence[ArrayLike],
    *,
    stride: TripleLike = 1,
    duplicate_reduction: str = "none",
) -> SparseTensor:
    """One tensor from lists of ``(n, 3)`` and ``(n, C)`` arrays; list position is the batch."""
    if len(coords) != len(feats) or len(coords) == 0:
        raise ValueError(
            f"expected as many coords as feats, at least one, got {len(coords)} and {len(feats)}"
        )
    clouds = [host_coords(cloud, f"coords[{i}]", 3) for i, cloud in enumerate(coords)]
    values = [as_matrix(cloud, f"feats[{i}]") for i, cloud in enumerate(feats)]
    for i, (cloud, value) in enumerate(zip(clouds, values)):
        if value.shape != (len(cloud), values[0].shape[1]):
            raise ValueError(
                f"feats[{i}] must have shape {(len(cloud), values[0].shape[1])}, got {value.shape}"
            )
    counts = [len(cloud) for cloud in clouds]
    batches = np.repeat(np.arange(len(clouds), dtype=np.int32), counts)
    joined = mx.concatenate(values)
    if not any(isinstance(cloud, mx.array) for cloud in feats):
        mx.eval(joined)  # so that a loader thread can hand it over
    return sparse_from_coordinates(
        np.column_stack([batches, np.concatenate(clouds)]),
        joined,
        stride=stride,
        batch_counts=counts,
        duplicate_reduction=duplicate_reduction,
    )


@observed
def voxelize(
    points: ArrayLike,
    feats: ArrayLike,
    voxel_size: Vector = 1.0,
    *,
    batch_indices: ArrayLike | None = None,
    origin: Vector = 0.0,
    active_rows: Count | None = None,
    reduction: str = "mean",
    stride: TripleLike = 1,
) -> SparseTensor:
    """The ``'mean'``, ``'sum'`` or ``'max'`` of the points in each cell of ``sparse_quantize``.

    Pass map coordinates as NumPy float64, which is quantized in float64. ``stride`` only labels
    the result.
    """
    choice(reduction, REDUCTIONS, "reduction")
    placed = Points(points, voxel_size, origin, batch_indices, active_rows)
    index, rows = placed.cells()
    sites = Sites.from_index(CoordinateManager(), index, bounded_triple(stride, "stride", 1))
    return SparseTensor._on(sites, _merged(feats, placed.capacity, rows, sites, reduction), 0)


def voxelize_with_quantization(
    quantization: SparseQuantization,
    feats: ArrayLike,
    *,
    active_rows: Count | None = None,
    reduction: str = "mean",
    stride: TripleLike = 1,
    template: SparseTensor | None = None,
) -> SparseTensor:
    """``voxelize`` on a known assignment.

    ``template``, a tensor on it, lends its coordinate set.
    """
    choice(reduction, REDUCTIONS, "reduction")
    if template is None:
        sites = CoordinateManager()._insert(quantization.coords, stride, quantization.active_rows)
    else:
        sites = _on_assignment(template, quantization, "template")
    rows = host_integers(quantization.inverse_rows, "inverse_rows", -1, sites.count - 1)
    merged = _merged(feats, len(rows), rows[: active(active_rows, len(rows))], sites, reduction)
    return SparseTensor._on(sites, merged, 0 if template is None else template._batches)


def _on_assignment(x: SparseTensor, quantization: SparseQuantization, name: str) -> Sites:
    cells = host_coords(quantization.coords)
    cells = cells[: active(quantization.active_rows, len(cells))]
    if not np.array_equal(sparse(x, name)._sites.rows, cells):
        raise ValueError(f"{name} does not have the quantization's coordinates, in their order")
    return x._sites


def voxels_to_points(voxels: SparseTensor, quantization: SparseQuantization) -> mx.array:
    """The way back from ``voxelize_with_quantization``: each point's own voxel, ``(P, C)``."""
    count = _on_assignment(voxels, quantization, "voxels").count
    rows = host_integers(quantization.inverse_rows, "inverse_rows", -1, count - 1)
    return gather_rows(voxels._values, RowMap(int32(rows), count))


@observed
def devoxelize(
    points: ArrayLike,
    voxels: SparseTensor,
    voxel_size: Vector = 1.0,
    *,
    batch_indices: ArrayLike | None = None,
    point_active_rows: Count | None = None,
    origin: Vector = 0.0,
    interpolation: str = "linear",
    point_voxel_map: PointVoxelMap | None = None,
) -> mx.array:
    """Sample the voxels at points, ``(P, C)``, by ``'linear'`` or ``'nearest'`` interpolation.

    Voxel ``c`` sits at ``origin + c * voxel_size`` and a missing one counts as 0. The nearest voxel
    need not be the cell that holds the point: for that, use ``voxels_to_points``.
    """
    sites = sparse(voxels, "voxels")._sites
    if point_voxel_map is None:
        placed = Points(points, voxel_size, origin, batch_indices, point_active_rows)
        point_voxel_map = placed.map_to(sites, interpolation)
    elif point_voxel_map.point_count != len(points):
        raise ValueError(f"the map has {point_voxel_map.point_count} points, not {len(points)}")
    return interpolate_point_features(voxels._values, point_voxel_map)


def to_dense(
    x: SparseTensor, shape: TripleLike | None = None, *, origin: TripleLike = 0, fill: float = 0.0
) -> mx.array:
    """A ``(B, X, Y, Z, C)`` grid whose cell 0 is the coordinate ``origin``.

    ``shape`` defaults to the smallest that holds every row. A row outside the grid is an error.
    """
    rows, start = sparse(x)._sites.distinct_rows, triple(origin, name="origin")
    needed = [0, 0, 0]
    if len(rows):
        low, high = rows[:, 1:].min(axis=0).tolist(), rows[:, 1:].max(axis=0).tolist()
        if any(least < first for least, first in zip(low, start)):
            raise ValueError(f"x reaches down to {tuple(low)}; pass that as origin, or crop")
        needed = [most + 1 - first for most, first in zip(high, start)]
    extent = bounded_triple(needed if shape is None else shape, "shape", 0)
    if any(need > size for need, size in zip(needed, extent)):
        raise ValueError(f"x needs a grid of shape {tuple(needed)}, got {extent}; crop it first")
    grid = (x.batch_size, *extent)
    if math.prod(grid) > INT32_MAX:
        raise ValueError(f"a grid of shape {grid} is over the limit of 2^31 - 1 cells")
    cells = np.full(grid, -1, np.int32)
    cells[tuple((rows - np.array([0, *start])).T)] = np.arange(len(rows))
    by_cell = RowMap(int32(cells.ravel()), len(rows), distinct=True)
    return gather_rows(x._values, by_cell, check_fill(fill, x.dtype, "fill")).reshape(
        *grid, x.channels
    )


def from_dense(
    dense: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    origin: TripleLike = 0,
    stride: TripleLike = 1,
) -> SparseTensor:
    """The cells of a ``(B, X, Y, Z, C)`` grid where ``mask`` holds, or where a channel is not 0."""
    grid = as_array(dense, "dense")
    if grid.ndim != 5:
        raise ValueError(f"dense must have shape (B, X, Y, Z, C), got {grid.shape}")
    kept = host(mx.any(mx.not_equal(grid, 0), axis=4) if mask is None else mask, "mask")
    if kept.shape != grid.shape[:4] or kept.dtype != bool:
        raise ValueError(f"mask must be booleans of shape {grid.shape[:4]}, got {kept.shape}")
    cells = np.argwhere(kept) + np.array([0, *triple(origin, name="origin")])
    rows = RowMap(int32(np.flatnonzero(kept)), kept.size, distinct=True)
    coords = cells.astype(np.int32) if cells.max(initial=0) <= INT32_MAX else cells
    sites = CoordinateManager()._insert(coords, stride, None)
    return SparseTensor._on(sites, gather_rows(grid.flatten(0, 3), rows), grid.shape[0])
