"""The geometry between points and voxels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from ..kernels import Array, Segments, int32, native, segment_sum
from .manager import CoordinateManager
from .setops import CoordinateSet, index_arrays
from .sites import Sites
from .types import (
    INT32_MAX,
    ArrayLike,
    Count,
    active,
    as_array,
    as_floats,
    choice,
    host,
    host_integers,
)

type Vector = float | Sequence[float]

_CORNERS = np.array([[0, n & 1, n >> 1 & 1, n >> 2] for n in range(8)])


@dataclass(frozen=True, eq=False)
class SparseQuantization(CoordinateSet):
    """Voxels; per point its voxel row, or -1 if inactive; per voxel its number of points."""

    inverse_rows: mx.array
    counts: mx.array


@dataclass(frozen=True, eq=False)
class PointVoxelMap:
    """Per point, ``(P, 8)`` voxel rows (-1 is none) and weights, for corner ``x + 2y + 4z``."""

    rows: mx.array
    weights: mx.array

    @property
    def point_count(self) -> int:
        return self.rows.shape[0]


def float_triple(value: Vector, name: str) -> tuple[float, float, float]:
    array = host(value, name).astype(np.float64)
    if array.shape not in ((), (3,)) or not np.isfinite(array).all():
        raise ValueError(f"{name} must be a finite number or three, got {value!r}")
    x, y, z = np.broadcast_to(array, 3).tolist()
    return x, y, z


class Points:
    """Checked points on a grid.

    NumPy's float64 and integers are placed in float64, the rest in float32.
    """

    def __init__(
        self,
        points: ArrayLike,
        voxel_size: Vector,
        origin: Vector,
        batch_indices: ArrayLike | None,
        count: Count | None,
    ) -> None:
        xyz = host(points, "points")
        if xyz.ndim != 2 or xyz.shape[1] != 3:
            raise ValueError(f"points must have shape (P, 3), got {xyz.shape}")
        dtype = np.float32 if xyz.dtype.kind == "f" and xyz.itemsize <= 4 else np.float64
        self.given = points
        self.capacity = len(xyz)
        self.xyz = np.ascontiguousarray(xyz[: active(count, len(xyz))], dtype)
        self.size = float_triple(voxel_size, "voxel_size")
        self.origin = float_triple(origin, "origin")
        with np.errstate(over="ignore"):
            if not all(0 < dtype(size) < math.inf for size in self.size):
                raise ValueError(f"voxel_size must be positive, got {voxel_size!r}")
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
        index, rows = native.index_cells(self.xyz, self.batches, self.origin, self.size)
        return index, rows

    def map_to(self, voxels: Sites, interpolation: str) -> PointVoxelMap:
        linear = choice(interpolation, ("nearest", "linear"), "interpolation") == "linear"
        count, real = len(self.xyz), self.xyz.dtype.type
        with np.errstate(all="ignore"):
            u = (self.xyz - np.array(self.origin, real)) / np.array(self.size, real)
        if not (placed := (np.abs(u) < 2.0**62).all(axis=1)).all():
            raise ValueError(f"point {int(np.argmin(placed))} is not finite, or is out of range")
        base = np.floor(u if linear else u + real(0.5))
        cells = np.zeros((count, 4), np.int64)
        cells[:, 0], cells[:, 1:] = 0 if self.batches is None else self.batches, base
        rows = np.full((self.capacity, 8), -1, np.int32)
        for corner in range(8 if linear else 1):
            rows[:count, corner] = np.asarray(voxels.index.lookup(cells + _CORNERS[corner]))
        if not linear:
            return PointVoxelMap(mx.array(rows), mx.array((rows >= 0).astype(np.float32)))
        fraction = np.zeros((self.capacity, 3), np.float32)
        fraction[:count] = u - base
        if isinstance(self.given, mx.array) and native.is_traced(self.given):
            given = mx.where(mx.arange(self.capacity)[:, None] < count, self.given, 0)
            moved = (given - mx.stop_gradient(given)) / mx.array(self.size)
            weights = _corner_weights(mx.array(fraction) + moved, mx) * mx.array(rows >= 0)  # type: ignore[arg-type]
        else:
            weights = mx.array(_corner_weights(fraction, np) * (rows >= 0))
        return PointVoxelMap(mx.array(rows), weights)


def _corner_weights(fraction: Any, library: Any) -> Any:
    x, y, z = ((1 - fraction[:, axis], fraction[:, axis]) for axis in range(3))
    return library.stack([x[n & 1] * y[n >> 1 & 1] * z[n >> 2] for n in range(8)], axis=1)


def sparse_quantize(
    points: ArrayLike,
    voxel_size: Vector = 1.0,
    *,
    batch_indices: ArrayLike | None = None,
    origin: Vector = 0.0,
    active_rows: Count | None = None,
) -> SparseQuantization:
    """Assign each point to the cell ``floor((point - origin) / voxel_size)``, first seen first."""
    placed = Points(points, voxel_size, origin, batch_indices, active_rows)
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
) -> PointVoxelMap:
    """The lookup of ``devoxelize``, to be used many times."""
    voxels = CoordinateManager()._insert(voxel_coords, 1, voxel_active_rows)
    placed = Points(points, voxel_size, origin, batch_indices, point_active_rows)
    return placed.map_to(voxels, interpolation)


def interpolate_point_features(voxel_feats: ArrayLike, point_voxel_map: PointVoxelMap) -> mx.array:
    """Each point's weighted sum of its voxels' features, ``(P, C)``."""
    feats = as_floats(voxel_feats, "voxel_feats")
    rows, weights = host(point_voxel_map.rows, "rows"), as_array(point_voxel_map.weights, "weights")
    if rows.ndim != 2 or rows.shape != weights.shape:
        raise ValueError(f"rows and weights must both be (P, 8), got {rows.shape}, {weights.shape}")
    flat = host_integers(rows.reshape(-1), "the map's rows", -1, feats.shape[0] - 1)
    edges = np.flatnonzero(flat >= 0)
    offsets = np.concatenate([[0], np.cumsum(np.count_nonzero(rows >= 0, axis=1))])
    segments = Segments(int32(offsets), int32(flat[edges]), feats.shape[0])
    return segment_sum(feats, segments, weights.astype(mx.float32).reshape(-1)[int32(edges)])
