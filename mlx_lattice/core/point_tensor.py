"""Points with features, and their way to voxels and back."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import mlx.core as mx
import numpy as np

from .. import kernels
from ..kernels import Array, RowMap, Segments, int32
from .coordinates import MAX_BATCHES, Coordinates
from .points import Points, Vector
from .records import Opaque, Value, emit
from .tensor import SparseTensor, coordinates_of, sparse, value_of
from .types import ArrayLike, AxesLike, as_floats, choice, host, host_integers, integer

REDUCTIONS = {"mean": kernels.segment_mean, "sum": kernels.segment_sum, "max": kernels.segment_max}


class PointGeometry:
    """Checked positions on a grid, and the maps to voxels that have been built from them."""

    def __init__(self, placed: Points, batch_size: int) -> None:
        placed.xyz, placed.given = placed.xyz.copy(), ()
        placed.xyz.flags.writeable = False
        if not (finite := np.isfinite(placed.xyz).all(axis=1)).all():
            raise ValueError(f"point {int(np.argmin(finite))} is not finite")
        self.placed = placed
        self.batches = (
            np.zeros(len(placed.xyz), np.int32) if placed.batches is None else placed.batches
        )
        self.batches.flags.writeable = False
        needed = max(batch_size, int(self.batches.max(initial=-1)) + 1)
        self.batch_size = integer(needed, "the number of batches", 0, MAX_BATCHES)
        self._maps: weakref.WeakKeyDictionary[Coordinates, dict[str, Any]] = (
            weakref.WeakKeyDictionary()
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return PointGeometry, (self.placed, self.batch_size)

    @cached_property
    def finest(self) -> tuple[Coordinates, Array]:
        """The occupied cells of stride 1, and each point's row among them."""
        index, rows = self.placed.cells()
        return Coordinates.trusted(index, (1,) * self.placed.xyz.shape[1]), np.asarray(rows)

    def holders(self, voxels: Coordinates) -> RowMap:
        """For each point, the row of ``voxels`` that holds it, or -1."""
        maps = self._maps.setdefault(voxels, {})
        if "nearest" not in maps:
            cells, rows = self.finest
            if coarser := cells.cells_in(voxels):
                rows = np.asarray(coarser.rows)[rows]
            maps["nearest"] = RowMap.trusted(int32(rows), len(voxels))
        holders: RowMap = maps["nearest"]
        return holders

    def corners(self, voxels: Coordinates) -> tuple[Segments, mx.array]:
        """For each point, the voxels whose centres surround it, with weights that sum to 1."""
        maps = self._maps.setdefault(voxels, {})
        if "linear" not in maps:
            maps["linear"] = self._corners(voxels)
        corners: tuple[Segments, mx.array] = maps["linear"]
        return corners

    def _corners(self, voxels: Coordinates) -> tuple[Segments, mx.array]:
        (cells, own), placed = self.finest, self.placed
        cells.check_dimension(voxels.dimension, "the voxels")
        fine, stride = cells.rows[own].astype(np.int64), np.array(voxels.stride)
        inside = np.clip((placed.xyz - np.array(placed.origin)) / placed.size - fine[:, 1:], 0, 1)
        fine[:, 1:], rest = np.divmod(fine[:, 1:], stride)
        from_centre = ((rest + inside) / stride - 0.5).astype(np.float32)
        fine[:, 1:] -= from_centre < 0
        upper = from_centre + (from_centre < 0)
        # Many points share their lowest corner, so each distinct one is looked up once.
        lowest, shared = kernels.geometry.index_rows(fine)
        steps = list(product((0, 1), repeat=voxels.dimension))
        found = [voxels.index.lookup(lowest.coords() + np.array([0, *step])) for step in steps]
        rows = np.column_stack(found)[np.asarray(shared)]
        weights = (rows >= 0).astype(np.float32)
        for axis, sides in enumerate(np.array(steps, bool).T):
            weights *= np.where(sides, upper[:, axis, None], 1 - upper[:, axis, None])
        used = weights > 0
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), np.finfo(np.float32).tiny)
        offsets = np.concatenate([[0], np.cumsum(np.count_nonzero(used, axis=1))])
        segments = Segments.trusted(int32(offsets), int32(rows[used]), len(voxels))
        return segments, mx.array(weights[used])


@dataclass(frozen=True, eq=False, init=False, repr=False)
class PointTensor:
    """Features at float positions, with a voxel grid that they can go to and come back from.

    Voxel ``c`` of stride ``s`` starts at ``origin + c * s * voxel_size``, and its features sit at
    its centre. Tensors made from this one share its geometry, and with it the maps to voxels. The
    ops on points, such as ``ops.nearest_points``, take one in place of positions and batches.

    Args:
        positions: ``(P, D)`` finite numbers, for D from 1 to 4. NumPy's float64 stays exact. They
            are copied, and carry no gradient.
        values: ``(P, C)`` float features.
        voxel_size: The edge of a voxel of stride 1, on each axis or all.
        origin: The lower corner of voxel 0.
        batch_indices: Each point's batch, in any order; all 0 by default.
        batch_size: At least how many batches there are, to declare empty ones at the end.

    Attributes:
        values: The features.
    """

    values: mx.array
    geometry: PointGeometry

    def __init__(
        self,
        positions: ArrayLike,
        values: ArrayLike,
        voxel_size: Vector = 1.0,
        *,
        origin: Vector = 0.0,
        batch_indices: ArrayLike | None = None,
        batch_size: int = 0,
    ) -> None:
        xyz = host(positions, "positions")
        if xyz.ndim != 2 or not 1 <= xyz.shape[1] <= 4:
            raise ValueError(f"positions must have shape (P, D) for D of 1 to 4, got {xyz.shape}")
        placed = Points(positions, voxel_size, origin, batch_indices, None, xyz.shape[1])
        self._hold(PointGeometry(placed, integer(batch_size, "batch_size")), values)

    def _hold(self, geometry: PointGeometry, values: ArrayLike) -> None:
        matrix = as_floats(values, "values")
        if matrix.shape[0] != len(geometry.batches):
            raise ValueError(
                f"values must have {len(geometry.batches)} rows, one per point, got {matrix.shape}"
            )
        vars(self).update(values=kernels.alias(matrix), geometry=geometry)
        kernels.note_pending(self.values)

    @classmethod
    def collate(
        cls,
        positions: Sequence[ArrayLike],
        values: Sequence[ArrayLike],
        voxel_size: Vector = 1.0,
        *,
        origin: Vector = 0.0,
    ) -> PointTensor:
        """One tensor from lists of ``(n, D)`` positions and ``(n, C)`` features, a batch each.

        Args:
            positions: One array for each cloud.
            values: One array for each cloud.
            voxel_size: A voxel's edge: a number, or one for each axis.
            origin: The lower corner of voxel 0.
        """
        clouds = [host(cloud, "positions") for cloud in positions]
        parts, counts = [as_floats(part, "values") for part in values], [len(c) for c in clouds]
        if not clouds or counts != [part.shape[0] for part in parts]:
            raise ValueError("expected at least one cloud, and features for each of its points")
        return cls(
            np.concatenate(clouds),
            mx.concatenate(parts),
            voxel_size,
            origin=origin,
            batch_indices=np.repeat(np.arange(len(clouds)), counts),
            batch_size=len(clouds),
        )

    @classmethod
    def at_centres(
        cls, x: SparseTensor, voxel_size: Vector = 1.0, *, origin: Vector = 0.0
    ) -> PointTensor:
        """A point at the centre of each voxel of ``x``, with its features, on the given grid.

        Args:
            x: A sparse tensor.
            voxel_size: A voxel's edge: a number, or one for each axis.
            origin: The lower corner of voxel 0.
        """
        rows = sparse(x).coordinates.rows
        grid = Points(rows[:0, 1:], voxel_size, origin, None, None, x.dimension)
        centres = (rows[:, 1:] + 0.5) * np.multiply(x.stride, grid.size) + grid.origin
        return cls(
            centres,
            x.values,
            voxel_size,
            origin=origin,
            batch_indices=rows[:, 0],
            batch_size=x.batch_size,
        )

    @property
    def positions(self) -> Array:
        """The ``(P, D)`` positions, as a read-only NumPy array of float32 or float64."""
        return self.geometry.placed.xyz

    @property
    def batch_indices(self) -> Array:
        """Each point's batch, as a read-only NumPy array."""
        return self.geometry.batches

    @property
    def batch_size(self) -> int:
        """The number of batches, empty ones included."""
        return self.geometry.batch_size

    @property
    def voxel_size(self) -> tuple[float, ...]:
        """The edge of a voxel of stride 1, on each axis."""
        return self.geometry.placed.size

    @property
    def origin(self) -> tuple[float, ...]:
        """The lower corner of voxel 0."""
        return self.geometry.placed.origin

    @property
    def channels(self) -> int:
        """The number of features of a point."""
        return self.values.shape[1]

    def __len__(self) -> int:
        return len(self.positions)

    def __repr__(self) -> str:
        return (
            f"PointTensor(points={len(self)}, channels={self.channels}, batches={self.batch_size}, "
            f"voxel_size={self.voxel_size})"
        )

    def with_values(self, values: ArrayLike) -> PointTensor:
        """The same points with other ``(P, C')`` features."""
        made = object.__new__(PointTensor)
        made._hold(self.geometry, values)
        return made

    def select(self, rows: ArrayLike) -> PointTensor:
        """The listed points in the order given, or with ``(P,)`` booleans, those that are true."""
        given = host(rows, "rows")
        given = (
            np.flatnonzero(given) if given.dtype == bool and given.shape == (len(self),) else given
        )
        kept = host_integers(given, "rows", 0, len(self) - 1)
        return PointTensor(
            self.positions[kept],
            kernels.gather_rows(self.values, RowMap.trusted(int32(kept), len(self))),
            self.voxel_size,
            origin=self.origin,
            batch_indices=self.batch_indices[kept],
            batch_size=self.batch_size,
        )

    def by_batch(self) -> Segments:
        """The points of each batch, for ``ops.segment_reduce``."""
        return Segments.trusted_grouping(self.batch_indices, self.batch_size)

    def to_voxels(
        self, stride: AxesLike | SparseTensor | Coordinates = 1, *, reduction: str = "mean"
    ) -> SparseTensor:
        """The ``'mean'``, ``'sum'`` or ``'max'`` of the features in each voxel.

        Args:
            stride: The stride of the voxels, which are the occupied ones in first-seen order. Or a
                tensor or a coordinate set whose rows to fill; one without a point gets zeros.
            reduction: How a voxel's points are combined.
        """
        reduce = REDUCTIONS[choice(reduction, REDUCTIONS, "reduction")]
        if isinstance(stride, SparseTensor | Coordinates):
            voxels = coordinates_of(stride)
        else:
            voxels = self.geometry.finest[0].parents(stride)
        values = reduce(self.values, self.geometry.holders(voxels).readers)
        y = SparseTensor.on(voxels, values, self.batch_size)
        emit(Opaque("to_voxels", value_of(y), lacking="PointTensor"))
        return y

    def from_voxels(self, voxels: SparseTensor, *, interpolation: str = "linear") -> PointTensor:
        """These points with the features of a tensor on the same grid, at any stride.

        Args:
            voxels: The tensor. A point that none of its rows reaches gets zeros.
            interpolation: ``'nearest'`` takes the voxel that holds the point. ``'linear'`` blends
                the surrounding centres that exist, with weights that sum to 1.
        """
        features = as_floats(sparse(voxels, "voxels").values)
        if choice(interpolation, ("linear", "nearest"), "interpolation") == "nearest":
            values = kernels.gather_rows(features, self.geometry.holders(voxels.coordinates))
        else:
            values = kernels.segment_sum(features, *self.geometry.corners(voxels.coordinates))
        emit(Opaque("from_voxels", Value(values), lacking="PointTensor"))
        return self.with_values(values)
