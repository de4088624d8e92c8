"""The geometry between points and voxels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import mlx.core as mx
import numpy as np

from ..kernels import Array, Segments, geometry, int32, is_traced, segment_sum
from .compat.padding import without_padding
from .conventions import lattice_is_assumed, sampling_convention
from .coordinates import Coordinates
from .setops import CoordinateSet, index_arrays
from .types import (
    COUNTED,
    INT32_MAX,
    ArrayLike,
    Count,
    active,
    as_array,
    as_floats,
    check_dimension,
    choice,
    host,
    host_integers,
)

type Vector = float | Sequence[float]


@dataclass(frozen=True, eq=False)
class SparseQuantization(CoordinateSet):
    """Voxels; per point its voxel row, or -1 if inactive; per voxel its number of points.

    Args:
        coords: ``(N, 1 + D)`` integers: the batch, then the spatial axes.
        active_rows: How many of the first rows exist. The rest are padding.
        inverse_rows: ``(P,)``: each point's voxel.
        counts: ``(N,)``: each voxel's points.
    """

    inverse_rows: mx.array
    counts: mx.array


@dataclass(frozen=True, eq=False)
class PointVoxelMap:
    """Per point, ``(P, 2^D)`` voxel rows (-1 is none) and weights, for corner ``x + 2y + 4z``.

    Args:
        rows: ``(P, 2^D)`` int32.
        weights: ``(P, 2^D)`` float32.
        voxels: The coordinate set whose rows those are, if it is known.
    """

    rows: mx.array
    weights: mx.array
    voxels: Coordinates | None = field(default=None, repr=False)

    @property
    def point_count(self) -> int:
        """The number of points."""
        return self.rows.shape[0]


def float_axes(value: Vector, name: str, dimension: int) -> tuple[float, ...]:
    array = host(value, name).astype(np.float64)
    if array.shape not in ((), (dimension,)) or not np.isfinite(array).all():
        raise ValueError(f"{name} must be a finite number or {COUNTED[dimension]}, got {value!r}")
    return tuple(np.broadcast_to(array, dimension).tolist())


def float_triple(value: Vector, name: str) -> tuple[float, float, float]:
    x, y, z = float_axes(value, name, 3)
    return x, y, z


def _refuse_merged_voxels(xyz: Array, dtype: Any, size: tuple[float, ...]) -> None:
    """Where neighbouring values of ``dtype`` lie more than a voxel apart, cells have been lost."""
    if not xyz.size:
        return
    precision = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    # From each axis's bound on, a step of the last bit is longer than a voxel.
    bounds = np.ldexp(1.0, np.minimum(np.frexp(size)[1] + precision.nmant, 1023))
    if max(-float(xyz.min()), float(xyz.max())) < bounds.min():
        return
    if (coarse := np.isfinite(xyz) & (np.abs(xyz) >= bounds)).any():
        row, axis = np.argwhere(coarse)[0]
        raise ValueError(
            f"point {row} lies at {xyz[row, axis]:g}, where {precision.dtype} positions are "
            f"coarser than the voxels of {size[axis]:g}, so that voxels have merged. Pass the "
            "original positions as NumPy's float64, or subtract an origin before narrowing them"
        )


def _is_float32(values: Sequence[float]) -> bool:
    """Whether float32 holds each of them exactly."""
    with np.errstate(over="ignore"):
        return all(float(np.float32(value)) == value for value in values)


class Points:
    """Checked points on a grid.

    Points of float32 or less are placed in float32, as the artifact dialect has it, unless that
    would round the origin. All others are placed in float64.
    """

    def __init__(
        self,
        points: ArrayLike,
        voxel_size: Vector,
        origin: Vector,
        batch_indices: ArrayLike | None,
        count: Count | None,
        dimension: int = 3,
    ) -> None:
        xyz, dimension = host(points, "points"), check_dimension(dimension)
        if xyz.ndim != 2 or xyz.shape[1] != dimension:
            raise ValueError(f"points must have shape (P, {dimension}), got {xyz.shape}")
        self.given = points
        self.capacity = len(xyz)
        self.size = float_axes(voxel_size, "voxel_size", dimension)
        self.origin = float_axes(origin, "origin", dimension)
        is_narrow = xyz.dtype.kind == "f" and xyz.itemsize <= 4
        in_float32 = is_narrow and (_is_float32(self.origin) or lattice_is_assumed())
        dtype = np.float32 if in_float32 else np.float64
        self.xyz: Array = np.ascontiguousarray(xyz[: active(count, len(xyz))], dtype)
        with np.errstate(over="ignore"):
            if not all(0 < dtype(size) < math.inf for size in self.size):
                raise ValueError(f"voxel_size must be positive, got {voxel_size!r}")
        if is_narrow:
            is_bfloat = isinstance(points, mx.array) and points.dtype == mx.bfloat16
            _refuse_merged_voxels(
                self.xyz, ml_dtypes.bfloat16 if is_bfloat else xyz.dtype, self.size
            )
        self.batches = None
        if batch_indices is not None:
            batches = host(batch_indices, "batch_indices")
            if batches.shape != (self.capacity,):
                raise ValueError(
                    f"batch_indices must have shape ({self.capacity},), got {batches.shape}"
                )
            self.batches = host_integers(batches[: len(self.xyz)], "batch_indices", 0, INT32_MAX)

    def cells(self) -> tuple[Any, mx.array]:
        """The index of the occupied cells, and each active point's row in it."""
        index, rows = geometry.index_cells(self.xyz, self.batches, self.origin, self.size)
        return index, rows

    def map_to(self, voxels: Coordinates, interpolation: str, convention: str) -> PointVoxelMap:
        linear = choice(interpolation, ("nearest", "linear"), "interpolation") == "linear"
        (count, dimension), centred = self.xyz.shape, convention == "centred"
        place, steps = self._in_cells(), np.array(voxels.stride if centred else 1)
        if centred:
            place = place.astype(np.float64) / steps - (0.5 if linear else 0)
        base = np.floor(place if linear or centred else place + place.dtype.type(0.5))
        cells = np.zeros((count, 1 + dimension), np.int64)
        cells[:, 0], cells[:, 1:] = 0 if self.batches is None else self.batches, base
        rows = np.full((self.capacity, 2**dimension), -1, np.int32)
        for corner in range(2**dimension if linear else 1):
            step = [0, *(corner >> axis & 1 for axis in range(dimension))]
            rows[:count, corner] = np.asarray(voxels.index.lookup(cells + step))
        present = (rows >= 0).astype(np.float32)
        if not linear:
            return PointVoxelMap(mx.array(rows), mx.array(present), voxels)
        fraction: Any = np.zeros((self.capacity, dimension), np.float32)
        fraction[:count] = place - base
        library: Any = np
        if isinstance(self.given, mx.array) and is_traced(self.given):
            given = mx.where(mx.arange(self.capacity)[:, None] < count, self.given, 0)
            moved = (given - mx.stop_gradient(given)) / mx.array(steps * self.size)
            fraction, library = mx.array(fraction) + moved, mx
        weights = _corner_weights(fraction, library) * library.array(present)
        if centred:
            total = weights.sum(axis=1, keepdims=True)
            weights = weights / library.where(total > 0, total, 1)
        return PointVoxelMap(mx.array(rows), as_array(weights, "weights"), voxels)

    def _in_cells(self) -> Array:
        """The positions in cells of stride 1, by the arithmetic of ``cells``."""
        real = self.xyz.dtype.type
        with np.errstate(all="ignore"):
            place: Array = (self.xyz - np.array(self.origin, real)) / np.array(self.size, real)
        if not (placed := (np.abs(place) < 2.0**62).all(axis=1)).all():
            raise ValueError(f"point {int(np.argmin(placed))} is not finite, or is out of range")
        return place


def _corner_weights(fraction: Any, library: Any) -> Any:
    weights = [1]
    for axis in range(fraction.shape[1]):
        weights = [w * side for side in (1 - fraction[:, axis], fraction[:, axis]) for w in weights]
    return library.stack(weights, axis=1)


def sparse_quantize(
    points: ArrayLike,
    voxel_size: Vector = 1.0,
    *,
    batch_indices: ArrayLike | None = None,
    origin: Vector = 0.0,
    active_rows: Count | None = None,
    dimension: int = 3,
) -> SparseQuantization:
    """Assign each point to the cell ``floor((point - origin) / voxel_size)``, first seen first.

    ``points`` is ``(P, dimension)``, and ``voxel_size`` and ``origin`` are a number or one for each
    axis.

    Args:
        points: ``(P, D)`` positions.
        voxel_size: A voxel's edge: a number, or one for each axis.
        batch_indices: ``(P,)``: each point's batch. All 0 by default.
        origin: The lower corner of voxel 0.
        active_rows: How many of the first rows exist. The rest are padding.
        dimension: The number of spatial axes, D, from 1 to 4.
    """
    placed = Points(points, voxel_size, origin, batch_indices, active_rows, dimension)
    index, found = placed.cells()
    rows: Array = np.asarray(found)
    counts = int32(np.bincount(rows, minlength=len(index)))
    inverse = int32(np.pad(rows, (0, placed.capacity - len(rows)), constant_values=-1))
    return SparseQuantization(*index_arrays(index), inverse, counts)


def build_point_voxel_map(
    points: ArrayLike,
    voxel_coords: ArrayLike,
    voxel_active_rows: Count | None,
    voxel_size: Vector = 1.0,
    *,
    batch_indices: ArrayLike | None = None,
    point_active_rows: Count | None = None,
    origin: Vector = 0.0,
    interpolation: str = "linear",
    convention: str | None = None,
    dimension: int = 3,
) -> PointVoxelMap:
    """The voxels and weights that ``devoxelize`` takes for each point, to be used many times.

    Args:
        points: ``(P, D)`` positions.
        voxel_coords: ``(N, 1 + D)`` coordinates.
        voxel_active_rows: How many of the first voxels exist.
        voxel_size: A voxel's edge: a number, or one for each axis.
        batch_indices: ``(P,)``: each point's batch. All 0 by default.
        point_active_rows: How many of the first points exist.
        origin: The lower corner of voxel 0.
        interpolation: ``'linear'`` or ``'nearest'``.
        convention: ``'centred'`` or ``'lattice'``, as for ``devoxelize``. One is needed.
        dimension: The number of spatial axes, D, from 1 to 4.
    """
    voxels = without_padding(voxel_coords, (1,) * check_dimension(dimension), voxel_active_rows)
    placed = Points(points, voxel_size, origin, batch_indices, point_active_rows, dimension)
    return placed.map_to(voxels, interpolation, sampling_convention(convention))


def interpolate_point_features(voxel_feats: ArrayLike, point_voxel_map: PointVoxelMap) -> mx.array:
    """Each point's weighted sum of its voxels' features, ``(P, C)``.

    Args:
        voxel_feats: ``(N, C)``.
        point_voxel_map: From ``build_point_voxel_map``.
    """
    feats = as_floats(voxel_feats, "voxel_feats")
    if point_voxel_map.voxels is not None and feats.shape[0] < len(point_voxel_map.voxels):
        raise ValueError(
            f"the map was built for {len(point_voxel_map.voxels)} voxels, got {feats.shape[0]} rows"
        )
    rows, weights = host(point_voxel_map.rows, "rows"), as_array(point_voxel_map.weights, "weights")
    if rows.ndim != 2 or rows.shape != weights.shape:
        raise ValueError(
            f"rows and weights must both be (P, corners), got {rows.shape}, {weights.shape}"
        )
    flat = host_integers(rows.reshape(-1), "the map's rows", -1, feats.shape[0] - 1)
    edges = np.flatnonzero(flat >= 0)
    offsets = np.concatenate([[0], np.cumsum(np.count_nonzero(rows >= 0, axis=1))])
    segments = Segments.trusted(int32(offsets), int32(flat[edges]), feats.shape[0])
    return segment_sum(feats, segments, weights.astype(mx.float32).reshape(-1)[int32(edges)])
