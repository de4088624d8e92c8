"""Features over neighbourhoods of points: reductions, grouping, interpolation and distances."""

from typing import Any

import mlx.core as mx
import numpy as np

from .. import kernels
from ..core.point_tensor import PointTensor
from ..core.types import INT32_MAX, ArrayLike, as_array, as_floats, choice, host_integers, positive
from ..extend import (
    RowMap,
    Segments,
    gather_rows,
    join_rows,
    primitive,
    segment_max,
    segment_mean,
    segment_sum,
)
from ..kernels import check_offsets, int32
from .search import Cloud, PointsLike, cloud_of, clouds_of, nearest_in


def _runs(offsets: mx.array, rows: int) -> Segments:
    return Segments.trusted(offsets, int32(np.arange(rows)), rows)


def _segment_softmax(x: mx.array, segments: Segments) -> mx.array:
    runs = _runs(segments.offsets, segments.edges)
    owners = None, RowMap.trusted(int32(segments.owners()), segments.count)
    scores = gather_rows(x.astype(mx.float32), RowMap.trusted(segments.indices, segments.sources))
    weights = mx.exp(join_rows(scores, segment_max(mx.stop_gradient(scores), runs), "sub", owners))
    return join_rows(weights, segment_sum(weights, runs), "div", owners).astype(x.dtype)


_REDUCTIONS = {
    "sum": segment_sum,
    "mean": segment_mean,
    "max": segment_max,
    "min": lambda x, segments: 0 - segment_max(-x, segments),
    "softmax": _segment_softmax,
}


@primitive
def segment_reduce(
    x: ArrayLike, segments: Segments | ArrayLike, reduction: str = "sum"
) -> mx.array:
    """Combines the rows of each segment, channel by channel: ``(segments, ...)``.

    An empty segment gives 0. Sums are float32. The gradient of a maximum or a minimum goes to the
    first of equal values.

    Args:
        x: Floats of shape ``(N, ...)``.
        segments: ``Segments`` over the N rows, such as those of ``nearest_segments`` or
            ``Segments.grouping``. Or offsets that rise from 0 to N, so that segment ``i`` is
            ``x[offsets[i]:offsets[i + 1]]``.
        reduction: ``'sum'``, ``'mean'``, ``'max'`` or ``'min'``. Or ``'softmax'``, which reduces
            nothing: it gives a row for each entry of each segment, and they sum to 1 in a segment.
    """
    reduce, values = _REDUCTIONS[choice(reduction, _REDUCTIONS, "reduction")], as_array(x, "x")
    if not values.ndim:
        raise ValueError("x must have shape (N, ...), got a scalar")
    if not isinstance(segments, Segments):
        offsets = host_integers(segments, "offsets", 0, INT32_MAX)
        hint = "; for each row's segment number, pass Segments.grouping(numbers, count)"
        check_offsets(offsets, len(values), "offsets", "rows", hint)
        segments = _runs(int32(offsets), len(values))
    result: mx.array = reduce(as_floats(values[..., None].flatten(1), "x"), segments)
    return result.reshape(result.shape[0], *values.shape[1:])


def _features(points: PointsLike, values: ArrayLike | None, count: int) -> mx.array | None:
    if values is None:
        return points.values if isinstance(points, PointTensor) else None
    if (matrix := as_floats(values, "values")).shape[0] != count:
        raise ValueError(f"values must have a row for each of {count} points, got {matrix.shape}")
    return matrix


def _moved(points: PointsLike) -> mx.array | None:
    """Zeros that carry the gradient of positions that are being differentiated."""
    if not (isinstance(points, mx.array) and kernels.is_traced(points)):
        return None
    return (points - mx.stop_gradient(points)).astype(mx.float32)


def _offsets(
    sides: tuple[Any, ...], clouds: tuple[Cloud, Cloud], rows: tuple[Any, Any]
) -> mx.array:
    """The first side's positions less the second's: exact in float64, and differentiable."""
    first, second = (cloud.positions[own] for cloud, own in zip(clouds, rows))
    offsets = mx.array((first - second).astype(np.float32))
    for side, own, op in zip(sides, rows, ("add", "sub")):
        if (moved := _moved(side)) is not None:
            offsets = join_rows(offsets, moved, op, (None, RowMap.trusted(int32(own), len(moved))))
    return offsets


@primitive
def group_points(
    points: PointsLike, queries: PointsLike, segments: Segments, values: ArrayLike | None = None
) -> mx.array:
    """For each entry of each segment, the point's offset from its query and then its features.

    The result is ``(segments.edges, D + C)``, in the features' type. After an MLP,
    ``segment_reduce(result, segments.offsets, 'max')`` gives a row for each query.

    Args:
        points: ``(P, D)`` positions, or a ``PointTensor``.
        queries: ``(Q, D)`` positions, or a ``PointTensor``.
        segments: Each query's points, from ``nearest_segments`` or ``ball_segments``.
        values: ``(P, C)`` features; by default a ``PointTensor``'s own, or none.
    """
    clouds = cloud_of(points, None), cloud_of(queries, None, "queries")
    sizes = len(clouds[0].table), len(clouds[1].table)
    if not isinstance(segments, Segments) or (segments.sources, segments.count) != sizes:
        raise ValueError(
            f"segments must be Segments over {sizes[0]} points, for {sizes[1]} queries"
        )
    if clouds[0].dimension != clouds[1].dimension:
        raise ValueError(
            f"points have {clouds[0].dimension} axes, but queries {clouds[1].dimension}"
        )
    offsets = _offsets((points, queries), clouds, (np.asarray(segments.indices), segments.owners()))
    if (features := _features(points, values, sizes[0])) is None:
        return offsets
    rows = RowMap.trusted(segments.indices, segments.sources)
    return join_rows(offsets.astype(features.dtype), features, "cat", (None, rows))


@primitive
def interpolate_points(
    points: PointsLike,
    queries: PointsLike,
    values: ArrayLike | None = None,
    *,
    k: int = 3,
    power: float = 2.0,
    batch_indices: ArrayLike | None = None,
    query_batch_indices: ArrayLike | None = None,
) -> mx.array:
    """The mean of each query's nearest points' features, by inverse distance: ``(Q, C)``.

    A query that lies on points takes their features alone, and one whose batch has no points gets
    zeros. It is differentiable in the features.

    Args:
        points: ``(P, D)`` positions, or a ``PointTensor``.
        queries: ``(Q, D)`` positions, or a ``PointTensor``.
        values: ``(P, C)`` features; by default a ``PointTensor``'s own.
        k: How many neighbours take part.
        power: A neighbour's weight is ``distance ** -power``.
        batch_indices: Each point's batch.
        query_batch_indices: Each query's batch, unless the queries are the points.
    """
    clouds, power = (
        clouds_of(points, queries, batch_indices, query_batch_indices),
        positive(power, "power"),
    )
    if (features := _features(points, values, len(clouds[0].table))) is None:
        raise ValueError("values are needed, unless the points are a PointTensor")
    rows, distances = map(np.asarray, nearest_in(*clouds, k))
    with np.errstate(invalid="ignore"):
        weights = np.where(distances == 0, 1, (distances[:, :1] / distances) ** np.float32(power))
        used = (rows >= 0) & (weights > 0)
        weights /= weights.sum(axis=1, keepdims=True)
    offsets = np.concatenate([[0], np.cumsum(np.count_nonzero(used, axis=1))])
    segments = Segments.trusted(int32(offsets), int32(rows[used]), len(features))
    return segment_sum(features, segments, weights[used])


@primitive
def chamfer_distance(
    a: PointsLike,
    b: PointsLike,
    *,
    squared: bool = True,
    batch_indices: ArrayLike | None = None,
    other_batch_indices: ArrayLike | None = None,
    reduction: str = "mean",
) -> mx.array:
    """The mean distance from each cloud's points to the nearest of the other, both ways, summed.

    It is float32, and differentiable in both clouds where they are MLX arrays. A batch that has
    points on one side alone is a ValueError.

    Args:
        a: ``(P, D)`` positions, or a ``PointTensor``.
        b: ``(Q, D)`` positions, or a ``PointTensor``.
        squared: Whether the distances are squared before the means are taken.
        batch_indices: The batch of each point of ``a``.
        other_batch_indices: The batch of each point of ``b``.
        reduction: ``'mean'`` over the batches that have points, ``'sum'``, or ``'none'`` for one
            value for each batch.
    """
    choice(reduction, ("mean", "sum", "none"), "reduction")
    sides, clouds = (
        (a, b),
        (cloud_of(a, batch_indices, "a"), cloud_of(b, other_batch_indices, "b", "other_")),
    )
    if clouds[0].dimension != clouds[1].dimension:
        raise ValueError(f"a has {clouds[0].dimension} axes, but b has {clouds[1].dimension}")
    present = [np.unique(cloud.batches) for cloud in clouds]
    if (lonely := np.setxor1d(present[0], present[1])).size:
        raise ValueError(
            f"batch {lonely[0]} has points in only one cloud, so their distance is undefined; give "
            "both batch_indices and other_batch_indices"
        )
    declared = (side.batch_size for side in sides if isinstance(side, PointTensor))
    count = max([int(present[0].max(initial=-1)) + 1, *declared])
    total = mx.zeros(count)
    for way in (1, -1):
        own, other = clouds[::way]
        rows = np.arange(len(own.table)), np.asarray(nearest_in(other, own, 1).rows)[:, 0]
        distances = mx.square(_offsets(sides[::way], (own, other), rows)).sum(axis=1, keepdims=True)
        if not squared:  # the root has no slope at 0
            distances = mx.where(distances > 0, mx.sqrt(mx.where(distances > 0, distances, 1)), 0)
        total = total + segment_mean(
            distances, Segments.trusted_grouping(own.batches, count)
        ).squeeze(1)
    if reduction == "none":
        return total
    return total.sum() / (max(len(present[0]), 1) if reduction == "mean" else 1)
