"""Making sparse tensors from coordinates, points and dense grids, and the ways back."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..core.compat.manager import register
from ..core.conventions import sampling_convention
from ..core.point_tensor import REDUCTIONS
from ..core.points import (
    Points,
    PointVoxelMap,
    SparseQuantization,
    Vector,
    interpolate_point_features,
)
from ..core.records import Devoxelization, Value, Voxelization, emit
from ..core.tensor import SparseTensor, sparse, value_of
from ..core.types import (
    INT32_MAX,
    ArrayLike,
    AxesLike,
    Count,
    active,
    as_array,
    as_floats,
    as_matrix,
    check_dimension,
    choice,
    host,
    host_coords,
    host_integers,
    per_axis,
)
from ..extend import (
    Coordinates,
    RowMap,
    Segments,
    gather_rows,
)
from ..kernels import Array, geometry, int32, native, use_backend


def _merged(
    feats: ArrayLike, given: int, rows: mx.array | Array, out: Coordinates, how: str
) -> mx.array:
    """Reduce the first ``len(rows)`` of ``given`` feature rows onto the rows of ``out``."""
    values = as_floats(feats, "feats")
    if values.shape[0] != given:
        raise ValueError(f"feats must have {given} rows, one per input row, got {values.shape}")
    values = values if len(rows) == given else values[: len(rows)]
    return REDUCTIONS[how](values, Segments.trusted_grouping(rows, len(out)))


def sparse_from_coordinates(
    coords: ArrayLike,
    feats: ArrayLike,
    *,
    stride: AxesLike = 1,
    batch_counts: Sequence[int] | None = None,
    duplicate_reduction: str = "none",
    dimension: int = 3,
) -> SparseTensor:
    """A tensor on ``(N, 1 + dimension)`` coordinates.

    ``'mean'``, ``'sum'`` or ``'max'`` merges repeated ones, in first-seen order; ``batch_counts``
    describes the rows before merging.

    Args:
        coords: ``(N, 1 + D)`` integers: the batch, then the spatial axes.
        feats: ``(N, C)`` features.
        stride: Of the tensor: how many finest cells one of its cells spans.
        batch_counts: The rows of each batch, which may declare empty ones at the end.
        duplicate_reduction: ``'none'``, or ``'mean'``, ``'sum'`` or ``'max'`` to merge repeated
            coordinates.
        dimension: The number of spatial axes, D, from 1 to 4.
    """
    choice(duplicate_reduction, ("none", *REDUCTIONS), "duplicate_reduction")
    x = SparseTensor(coords, feats, stride, dimension=dimension, batch_counts=batch_counts)
    if duplicate_reduction == "none":
        return x
    index, rows = geometry.index_rows(x.coordinates.rows)
    out = Coordinates.trusted(index, x.stride, x.coordinates.lineage)
    return x.moved_to(out, _merged(x.values, len(x.coordinates), rows, out, duplicate_reduction))


def sparse_collate(
    coords: Sequence[ArrayLike],
    feats: Sequence[ArrayLike],
    *,
    stride: AxesLike = 1,
    duplicate_reduction: str = "none",
    dimension: int = 3,
) -> SparseTensor:
    """One tensor from lists of ``(n, dimension)`` and ``(n, C)`` arrays, one for each batch.

    Args:
        coords: One array for each batch.
        feats: One array for each batch.
        stride: Of the tensor: how many finest cells one of its cells spans.
        duplicate_reduction: ``'none'``, or ``'mean'``, ``'sum'`` or ``'max'`` to merge repeated
            coordinates.
        dimension: The number of spatial axes, D, from 1 to 4.
    """
    if len(coords) != len(feats) or len(coords) == 0:
        raise ValueError(
            f"expected as many coords as feats, at least one, got {len(coords)} and {len(feats)}"
        )
    clouds = [
        host_coords(cloud, f"coords[{i}]", dimension, batch=False) for i, cloud in enumerate(coords)
    ]
    values = [as_matrix(cloud, f"feats[{i}]") for i, cloud in enumerate(feats)]
    for i, (cloud, value) in enumerate(zip(clouds, values)):
        if value.shape != (len(cloud), values[0].shape[1]):
            raise ValueError(
                f"feats[{i}] must have shape {(len(cloud), values[0].shape[1])}, got {value.shape}"
            )
    counts = [len(cloud) for cloud in clouds]
    batches = np.repeat(np.arange(len(clouds), dtype=np.int32), counts)
    return sparse_from_coordinates(
        np.column_stack([batches, np.concatenate(clouds)]),
        mx.concatenate(values),
        stride=stride,
        batch_counts=counts,
        duplicate_reduction=duplicate_reduction,
        dimension=dimension,
    )


def voxelize(
    points: ArrayLike,
    feats: ArrayLike,
    voxel_size: Vector = 1.0,
    *,
    batch_indices: ArrayLike | None = None,
    origin: Vector = 0.0,
    active_rows: Count | None = None,
    reduction: str = "mean",
    stride: AxesLike = 1,
    dimension: int = 3,
) -> SparseTensor:
    """The ``'mean'``, ``'sum'`` or ``'max'`` of the points in each cell of ``sparse_quantize``.

    ``points`` is ``(P, dimension)`` and ``feats`` is ``(P, C)``. Pass map coordinates as NumPy
    float64, which is quantized in float64. ``stride`` only labels the result.

    Args:
        points: ``(P, D)`` positions.
        feats: ``(P, C)`` features.
        voxel_size: A voxel's edge: a number, or one for each axis.
        batch_indices: ``(P,)``: each point's batch. All 0 by default.
        origin: The lower corner of voxel 0.
        active_rows: How many of the first rows exist. The rest are padding.
        reduction: ``'mean'``, ``'sum'`` or ``'max'``.
        stride: Of the tensor: how many finest cells one of its cells spans.
        dimension: The number of spatial axes, D, from 1 to 4.
    """
    choice(reduction, REDUCTIONS, "reduction")
    placed = Points(points, voxel_size, origin, batch_indices, active_rows, dimension)
    index, rows = placed.cells()
    out = Coordinates.trusted(index, per_axis(stride, "stride", 1, dimension))
    y = SparseTensor.on(out, _merged(feats, len(points), rows, out, reduction))
    grid = points, batch_indices, active_rows, voxel_size, origin
    emit(Voxelization("voxelize", value_of(y), *grid, feats, reduction))
    return y


def voxelize_with_quantization(
    quantization: SparseQuantization,
    feats: ArrayLike,
    *,
    active_rows: Count | None = None,
    reduction: str = "mean",
    stride: AxesLike = 1,
    template: SparseTensor | None = None,
) -> SparseTensor:
    """``voxelize`` on a known assignment.

    ``template``, a tensor on it, lends its coordinate set.

    Args:
        quantization: From ``sparse_quantize``.
        feats: ``(P, C)`` features.
        active_rows: How many of the first rows exist. The rest are padding.
        reduction: ``'mean'``, ``'sum'`` or ``'max'``.
        stride: Of the tensor: how many finest cells one of its cells spans.
        template: A tensor whose coordinate set the result shares.
    """
    choice(reduction, REDUCTIONS, "reduction")
    if template is None:
        steps = per_axis(stride, "stride", 1, np.shape(quantization.coords)[-1] - 1)
        out = register(None, quantization.coords, steps, quantization.active_rows)
    else:
        out = _on_assignment(template, quantization, "template")
    rows = host_integers(quantization.inverse_rows, "inverse_rows", -1, len(out) - 1)
    merged = _merged(feats, len(rows), rows[: active(active_rows, len(rows))], out, reduction)
    return SparseTensor.on(out, merged) if template is None else template.with_values(merged)


def _on_assignment(x: SparseTensor, quantization: SparseQuantization, name: str) -> Coordinates:
    cells = host_coords(quantization.coords, dimension=sparse(x, name).dimension)
    cells = cells[: active(quantization.active_rows, len(cells))]
    if not np.array_equal(sparse(x, name).coordinates.rows, cells):
        raise ValueError(f"{name} does not have the quantization's coordinates, in their order")
    return x.coordinates


def voxels_to_points(voxels: SparseTensor, quantization: SparseQuantization) -> mx.array:
    """The way back from ``voxelize_with_quantization``: each point's own voxel, ``(P, C)``.

    Args:
        voxels: A sparse tensor.
        quantization: From ``sparse_quantize``.
    """
    count = len(_on_assignment(voxels, quantization, "voxels"))
    rows = host_integers(quantization.inverse_rows, "inverse_rows", -1, count - 1)
    return gather_rows(voxels.values, RowMap.trusted(int32(rows), count))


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
    convention: str | None = None,
) -> mx.array:
    """Sample the voxels at points, ``(P, C)``, by ``'linear'`` or ``'nearest'`` interpolation.

    Args:
        points: ``(P, D)`` positions.
        voxels: A sparse tensor.
        voxel_size: A voxel's edge: a number, or one for each axis.
        batch_indices: ``(P,)``: each point's batch. All 0 by default.
        point_active_rows: How many of the first points exist.
        origin: The lower corner of voxel 0.
        interpolation: ``'linear'`` or ``'nearest'``.
        point_voxel_map: From ``build_point_voxel_map`` for these voxels, to spare the lookup. It
            brings its own grid, interpolation and convention.
        convention: Where a voxel's features sit. One is needed, unless there is a map.
            ``'centred'`` undoes ``voxelize``: voxel ``c`` of stride ``s`` has its centre at
            ``origin + (c + 0.5) * s * voxel_size``, and the weights of those that exist sum to 1.
            ``'lattice'`` is the artifact dialect's: it sits at ``origin + c * voxel_size`` whatever
            the stride, and a missing voxel counts as 0.
    """
    cells, lookup = sparse(voxels, "voxels").coordinates, point_voxel_map
    reading: tuple[str | None, str | None] = None, None
    if lookup is None:
        convention = sampling_convention(convention)
        reading = interpolation, convention
        placed = Points(
            points, voxel_size, origin, batch_indices, point_active_rows, cells.dimension
        )
        lookup = placed.map_to(cells, interpolation, convention)
    elif lookup.point_count != len(points):
        raise ValueError(f"the map has {lookup.point_count} points, not {len(points)}")
    elif lookup.voxels is not None and not np.array_equal(lookup.voxels.rows, cells.rows):
        raise ValueError("the map was built for other voxels, or for these in another order")
    y = interpolate_point_features(voxels.values, lookup)
    grid = points, batch_indices, point_active_rows, voxel_size, origin
    emit(Devoxelization("devoxelize", Value(y), *grid, value_of(voxels), *reading))
    return y


def to_dense(
    x: SparseTensor, shape: AxesLike | None = None, *, origin: AxesLike = 0, fill: float = 0.0
) -> mx.array:
    """A ``(B, n1, ..., nD, C)`` grid whose cell 0 is the coordinate ``origin``.

    ``shape`` defaults to the smallest that holds every row. A row outside the grid is an error.

    Args:
        x: A sparse tensor.
        shape: The cells along each spatial axis.
        origin: The coordinate of cell 0.
        fill: What an empty cell gets.
    """
    rows = sparse(x).coordinates.distinct_rows
    start = per_axis(origin, "origin", -INT32_MAX, x.dimension)
    needed = [0] * x.dimension
    if len(rows):
        low, high = rows[:, 1:].min(axis=0).tolist(), rows[:, 1:].max(axis=0).tolist()
        if any(least < first for least, first in zip(low, start)):
            raise ValueError(f"x reaches down to {tuple(low)}; pass that as origin, or crop")
        needed = [most + 1 - first for most, first in zip(high, start)]
    extent = per_axis(needed if shape is None else shape, "shape", 0, x.dimension)
    if any(need > size for need, size in zip(needed, extent)):
        raise ValueError(f"x needs a grid of shape {tuple(needed)}, got {extent}; crop it first")
    grid = (x.batch_size, *extent)
    if math.prod(grid) > INT32_MAX:
        raise ValueError(f"a grid of shape {grid} is over the limit of 2^31 - 1 cells")
    cells = np.full(grid, -1, np.int32)
    cells[tuple((rows - np.array([0, *start])).T)] = np.arange(len(rows))
    by_cell = RowMap.trusted(int32(cells.ravel()), len(rows), distinct=True)
    return gather_rows(x.values, by_cell, fill).reshape(*grid, x.channels)


def from_dense(
    dense: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    origin: AxesLike = 0,
    stride: AxesLike = 1,
    dimension: int = 3,
) -> SparseTensor:
    """The cells of a ``(B, n1, ..., nD, C)`` grid where ``mask`` holds, or a channel is not 0.

    Args:
        dense: The grid.
        mask: ``(B, n1, ..., nD)`` booleans.
        origin: The coordinate of cell 0.
        stride: Of the tensor: how many finest cells one of its cells spans.
        dimension: The number of spatial axes, D, from 1 to 4.
    """
    grid, dimension = as_array(dense, "dense"), check_dimension(dimension)
    if grid.ndim != dimension + 2:
        axes = ", ".join("XYZT"[:dimension])
        raise ValueError(f"dense must have shape (B, {axes}, C), got {grid.shape}")
    kept = host(mx.any(mx.not_equal(grid, 0), axis=-1) if mask is None else mask, "mask")
    if kept.shape != grid.shape[:-1] or kept.dtype != bool:
        raise ValueError(f"mask must be booleans of shape {grid.shape[:-1]}, got {kept.shape}")
    cells = np.argwhere(kept) + np.array([0, *per_axis(origin, "origin", -INT32_MAX, dimension)])
    rows = RowMap.trusted(int32(np.flatnonzero(kept)), kept.size, distinct=True)
    coords = cells.astype(np.int32) if cells.max(initial=0) <= INT32_MAX else cells
    out = Coordinates(coords, stride, dimension=dimension)
    return SparseTensor.on(out, gather_rows(grid.flatten(0, dimension), rows), grid.shape[0])


def mean_voxels(
    xyz: Array, features: ArrayLike, size: Vector, batches: Array | None = None
) -> tuple[SparseTensor, mx.array]:
    """Voxels with mean features, and each point's row. Both are evaluated, and on the CPU."""
    index, rows = Points(xyz, size, 0.0, batches, None).cells()
    voxels = Coordinates.trusted(index, (1, 1, 1))
    if native is None:  # the portable path would run on the default device, which may be the GPU
        sums = np.zeros((len(voxels), np.shape(features)[1]))
        np.add.at(sums, np.asarray(rows), np.asarray(features))
        return SparseTensor.on(voxels, (sums / np.bincount(rows)[:, None]).astype(np.float32)), rows
    with use_backend("native"):
        points = Segments.trusted_grouping(rows, len(voxels))
        means = REDUCTIONS["mean"](as_floats(features, "features"), points)
    mx.eval(means)
    return SparseTensor.on(voxels, means), rows
