"""Views from above: the last spatial axis is the height."""

import mlx.core as mx
import numpy as np

from ..core.point_tensor import REDUCTIONS, PointTensor
from ..core.points import Vector, float_axes
from ..core.tensor import SparseTensor, sparse
from ..core.types import INT32_MAX, ArrayLike, AxesLike, choice, integer, per_axis
from ..extend import Coordinates, RowMap, gather_rows, primitive, values_of
from ..kernels import geometry, int32
from .build import to_dense
from .search import PointsLike, cloud_of
from .select import crop


def _columns(cells: Coordinates) -> tuple[Coordinates, RowMap]:
    index, rows = geometry.index_rows(np.ascontiguousarray(cells.distinct_rows[:, :-1]))
    return Coordinates.trusted(index, cells.stride[:-1]), RowMap.trusted(rows, len(index))


@primitive
def collapse_height(
    x: SparseTensor, mode: str = "max", *, height: int | None = None
) -> SparseTensor:
    """Merges each vertical column into one row, of a tensor with one spatial axis fewer.

    Args:
        x: A tensor of two to four dimensions, whose last axis is the height.
        mode: ``'max'``, ``'sum'`` or ``'mean'``. Or ``'stack'``, which gives ``C * height``
            channels: channel ``c * height + z`` is channel c at height z, or 0.
        height: For ``'stack'``, the number of levels. Every z must be from 0 to ``height - 1``.
    """
    cells, mode = sparse(x).coordinates, choice(mode, (*REDUCTIONS, "stack"), "mode")
    if cells.dimension < 2:
        raise ValueError("x needs at least two spatial axes, to have one left")
    if (mode == "stack") != (height is not None):
        raise ValueError("height goes with mode='stack', which needs it to fix the channels")
    columns, rows = cells.cached("_columns", lambda: _columns(cells))
    if height is None:
        return x.moved_to(columns, REDUCTIONS[mode](values_of(x), rows.readers))
    levels, z = (
        integer(height, "height", 1, INT32_MAX // max(len(columns), x.channels, 1)),
        cells.rows[:, -1],
    )
    if len(z) and not 0 <= z.min() <= z.max() < levels:
        raise ValueError(
            f"x has heights from {z.min()} to {z.max()}, outside 0 to {levels - 1}; crop it first"
        )
    slots = np.full((len(columns), levels), -1, np.int32)
    slots[np.asarray(rows.rows), z] = np.arange(len(z))
    stacked = gather_rows(x.values, RowMap.trusted(int32(slots.ravel()), len(z), distinct=True))
    return x.moved_to(columns, stacked.reshape(*slots.shape, x.channels).swapaxes(1, 2).flatten(1))


@primitive
def scatter_pillars(
    points: PointsLike,
    values: ArrayLike | None = None,
    pillar_size: Vector | None = None,
    *,
    origin: Vector | None = None,
    extent: AxesLike | None = None,
    reduction: str = "max",
    batch_indices: ArrayLike | None = None,
) -> SparseTensor:
    """Combines the features of the points above each cell of a plane, as a two-dimensional tensor.

    A ``PointTensor`` supplies whatever is left out, from its own features and grid.

    Args:
        points: ``(P, D)`` positions, of which x and y count, or a ``PointTensor``.
        values: ``(P, C)`` float features.
        pillar_size: The edge of a cell, along x and y or both.
        origin: The lower corner of cell 0; 0 by default.
        extent: The cells along x and y. If given, points outside ``0 .. extent - 1`` are left out.
        reduction: ``'max'``, ``'mean'`` or ``'sum'``.
        batch_indices: Each point's batch.
    """
    cloud, batch_size = cloud_of(points, batch_indices), 0
    if cloud.dimension < 2:
        raise ValueError(f"points need x and y, got shape {cloud.positions.shape}")
    positions = cloud.positions
    if isinstance(points, PointTensor):
        positions, batch_size = points.positions, points.batch_size
        values = points.values if values is None else values
        pillar_size = points.voxel_size[:2] if pillar_size is None else pillar_size
        origin = points.origin[:2] if origin is None else origin
    if values is None or pillar_size is None:
        raise ValueError("values and pillar_size are needed, unless the points are a PointTensor")
    corner = float_axes(0 if origin is None else origin, "origin", 2)
    plane = PointTensor(
        positions[:, :2],
        values,
        pillar_size,
        origin=corner,
        batch_indices=cloud.batches,
        batch_size=batch_size,
    )
    pillars = plane.to_voxels(reduction=reduction)
    if extent is None:
        return pillars
    return crop(pillars, min_coord=0, max_coord=[n - 1 for n in per_axis(extent, "extent", 1, 2)])


@primitive
def dense_map(x: SparseTensor, extent: AxesLike, *, origin: AxesLike = 0) -> mx.array:
    """A ``(B, n1, ..., nD, C)`` grid of a given extent, with zeros where there is no row.

    Unlike ``to_dense`` it leaves out the rows that fall outside. The channels are last, as MLX's
    dense convolutions take them.

    Args:
        x: A tensor, usually of two dimensions.
        extent: The cells along each axis or all.
        origin: The coordinate of the grid's cell 0.
    """
    sizes = per_axis(extent, "extent", 1, sparse(x).dimension)
    first = per_axis(origin, "origin", -INT32_MAX, x.dimension)
    inside = crop(x, min_coord=first, max_coord=[low + n - 1 for low, n in zip(first, sizes)])
    return to_dense(inside, sizes, origin=first)
