"""Searching and sampling among float points. Distances are worked out in float64.

Points are ``(P, D)`` for D from 1 to 4, with ``batch_indices``, or a ``PointTensor``, which brings
its own. A query meets only the points of its batch, and ties go to the lower row.
"""

import math
import numbers
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..core.coordinates import MAX_BATCHES
from ..core.neighbors import MAX_NEIGHBOR_EDGES
from ..core.point_tensor import PointTensor
from ..core.types import INT32_MAX, ArrayLike, host, host_integers, integer
from ..extend import Segments
from ..kernels import Array, geometry, int32

type PointsLike = PointTensor | ArrayLike

_LARGEST = 1e18  # whose square a float32 distance still holds


class Neighbors(NamedTuple):
    """For each query, int32 ``rows`` and float32 Euclidean ``distances``, nearest first.

    Both are ``(queries, k)``. Where there are fewer than k, the rest is -1 and infinity.
    """

    rows: mx.array
    distances: mx.array


class Cloud(NamedTuple):
    """Checked points: each row is a batch and a position, with zeros up to three axes."""

    table: Array
    dimension: int

    @property
    def positions(self) -> Array:
        return self.table[:, 1 : 1 + self.dimension]

    @property
    def batches(self) -> Array:
        return self.table[:, 0].astype(np.int32)


def batches_of(batch_indices: Any, count: int, name: str) -> Array:
    if batch_indices is None:
        return np.zeros(count, np.int32)
    batches = host_integers(batch_indices, name, 0, MAX_BATCHES - 1)
    if len(batches) != count:
        raise ValueError(f"{name} must have shape ({count},), got {batches.shape}")
    return batches


def cloud_of(
    points: PointsLike, batch_indices: Any, name: str = "points", prefix: str = ""
) -> Cloud:
    if isinstance(points, PointTensor):
        if batch_indices is not None:
            raise ValueError(f"a PointTensor brings its own {prefix}batch_indices")
        batch_indices, points = points.batch_indices, points.positions
    xyz = host(points, name)
    if xyz.ndim != 2 or not 1 <= xyz.shape[1] <= 4:
        raise ValueError(
            f"{name} must have shape (P, D) for D of 1 to 4, got {xyz.shape}; for more axes use "
            "nearest_features"
        )
    table = np.zeros((len(xyz), 1 + max(xyz.shape[1], 3)))
    table[:, 0] = batches_of(batch_indices, len(xyz), f"{prefix}batch_indices")
    table[:, 1 : 1 + xyz.shape[1]] = xyz
    if not -_LARGEST < table.min(initial=0) <= table.max(initial=0) < _LARGEST:
        wrong = int(np.argmin((np.abs(table) < _LARGEST).all(axis=1)))
        raise ValueError(f"row {wrong} of {name} is not finite, or is beyond 1e18: {xyz[wrong]}")
    return Cloud(table, xyz.shape[1])


def clouds_of(
    points: PointsLike, queries: PointsLike, batch_indices: Any, query_batch_indices: Any
) -> tuple[Cloud, Cloud]:
    sources = cloud_of(points, batch_indices)
    if queries is points and query_batch_indices is None:
        return sources, sources
    asked = cloud_of(queries, query_batch_indices, "queries", "query_")
    if asked.dimension != sources.dimension:
        raise ValueError(f"points have {sources.dimension} axes, but queries {asked.dimension}")
    if (
        query_batch_indices is None
        and not isinstance(queries, PointTensor)
        and sources.table[:, 0].any()
    ):
        if not np.array_equal(sources.positions, asked.positions):
            raise ValueError("the points have batches, so the queries need query_batch_indices")
        return sources, sources
    return sources, asked


def _reach(radius: Any) -> float:
    """The largest squared distance whose root is within the radius."""
    if not isinstance(radius, numbers.Real) or not float(radius) >= 0:
        raise ValueError(f"radius must be a number that is not negative, got {radius!r}")
    reach = float(radius) * float(radius)
    while reach < math.inf and math.sqrt(math.nextafter(reach, math.inf)) <= float(radius):
        reach = math.nextafter(reach, math.inf)
    return reach


def nearest_in(sources: Cloud, queries: Cloud, k: int, radius: float = math.inf) -> Neighbors:
    if len(queries.table) * integer(k, "k", 1) > MAX_NEIGHBOR_EDGES:
        raise ValueError(f"{len(queries.table)} queries times k={k} is over the limit of 2^29")
    return Neighbors(*geometry.nearest_points(sources.table, queries.table, int(k), _reach(radius)))


def _within(
    sources: Cloud, queries: Cloud, most: int | None, radius: float
) -> tuple[Segments, mx.array]:
    limit = INT32_MAX if most is None else integer(most, "the neighbour count", 1)
    offsets, rows, squares = geometry.points_within(
        sources.table, queries.table, limit, _reach(radius), MAX_NEIGHBOR_EDGES
    )
    return Segments.trusted(offsets, rows, len(sources.table)), squares


def nearest_points(
    points: PointsLike,
    queries: PointsLike,
    k: int,
    *,
    batch_indices: ArrayLike | None = None,
    query_batch_indices: ArrayLike | None = None,
) -> Neighbors:
    """The rows of each query's ``k`` nearest points and their distances, each ``(queries, k)``.

    They come nearest first, ties to the lower row. A batch of fewer than ``k`` points leaves -1 and
    infinity. A position that is not finite is a ValueError.

    Args:
        points: ``(P, D)`` positions, or a ``PointTensor``. NumPy's float64 stays exact.
        queries: ``(Q, D)`` positions, or a ``PointTensor``. They may be the points themselves.
        k: The number of neighbours.
        batch_indices: Each point's batch. A query meets only the points of its own.
        query_batch_indices: Each query's batch, unless the queries are the points.
    """
    return nearest_in(*clouds_of(points, queries, batch_indices, query_batch_indices), k)


def ball_query(
    points: PointsLike,
    queries: PointsLike,
    radius: float,
    max_neighbors: int | None = None,
    *,
    batch_indices: ArrayLike | None = None,
    query_batch_indices: ArrayLike | None = None,
) -> Neighbors:
    """Like ``nearest_points``, the points within a radius of each query, filled with -1.

    Args:
        points: ``(P, D)`` positions, or a ``PointTensor``.
        queries: ``(Q, D)`` positions, or a ``PointTensor``.
        radius: The largest distance, which is included.
        max_neighbors: How many of the nearest to keep, and the width of the result. By default it
            is the most that any query has; ``ball_segments`` needs no filling.
        batch_indices: Each point's batch.
        query_batch_indices: Each query's batch, unless the queries are the points.
    """
    clouds = clouds_of(points, queries, batch_indices, query_batch_indices)
    if max_neighbors is not None:
        return nearest_in(*clouds, integer(max_neighbors, "max_neighbors", 1), radius)
    widest = int(np.asarray(_within(*clouds, None, radius)[0].lengths).max(initial=0))
    found = nearest_in(*clouds, max(widest, 1), radius)
    return found if widest else Neighbors(found.rows[:, :0], found.distances[:, :0])


def nearest_segments(
    points: PointsLike,
    queries: PointsLike,
    k: int,
    *,
    batch_indices: ArrayLike | None = None,
    query_batch_indices: ArrayLike | None = None,
) -> Segments:
    """The nearest points to each query, as one segment of rows each: the form that ``group_points``
    and ``segment_reduce`` take.

    Args:
        points: A ``PointTensor``, or ``(P, D)`` positions.
        queries: The same, for the places to search at.
        k: The neighbours of each query.
        batch_indices: ``(P,)``: each point's batch. All 0 by default.
        query_batch_indices: Each query's batch.
    """
    clouds = clouds_of(points, queries, batch_indices, query_batch_indices)
    return _within(*clouds, integer(k, "k", 1), math.inf)[0]


def ball_segments(
    points: PointsLike,
    queries: PointsLike,
    radius: float,
    max_neighbors: int | None = None,
    *,
    batch_indices: ArrayLike | None = None,
    query_batch_indices: ArrayLike | None = None,
) -> Segments:
    """The points within a radius of each query, as one segment of rows each: the form that
    ``group_points`` and ``segment_reduce`` take.

    Args:
        points: A ``PointTensor``, or ``(P, D)`` positions.
        queries: The same, for the places to search at.
        radius: The greatest distance, which is included.
        max_neighbors: If given, only this many of the nearest are kept.
        batch_indices: ``(P,)``: each point's batch. All 0 by default.
        query_batch_indices: Each query's batch.
    """
    clouds = clouds_of(points, queries, batch_indices, query_batch_indices)
    return _within(*clouds, max_neighbors, radius)[0]


def farthest_points(
    points: PointsLike, count: int | ArrayLike, *, batch_indices: ArrayLike | None = None
) -> mx.array:
    """The int32 rows that farthest-point sampling chooses, batch by batch, in the order chosen.

    It starts from each batch's first row, and then takes the row that is farthest from all chosen
    so far, the lower on a tie. No row is taken twice, so a small batch gives fewer than ``count``.

    Args:
        points: ``(P, D)`` positions, or a ``PointTensor``. NumPy's float64 stays exact.
        count: How many to choose from every batch, or one number for each batch.
        batch_indices: Each point's batch.
    """
    cloud, given = cloud_of(points, batch_indices), host(count, "count")
    sizes = np.bincount(cloud.batches)
    wanted = (
        host_integers(given, "count", 0, INT32_MAX)
        if given.ndim
        else np.full(len(sizes), integer(given, "count"))
    )
    if len(wanted) < len(sizes):
        raise ValueError(
            f"count needs one entry for each of {len(sizes)} batches, got {len(wanted)}"
        )
    offsets = np.concatenate([[0], np.cumsum(np.minimum(wanted[: len(sizes)], sizes))])
    rows: mx.array = geometry.farthest_points(cloud.table, np.asarray(int32(offsets)))
    return rows


def estimate_normals(
    points: PointsLike,
    k: int = 16,
    *,
    radius: float = math.inf,
    viewpoint: ArrayLike | None = None,
    batch_indices: ArrayLike | None = None,
) -> mx.array:
    """Each point's float32 unit normal, ``(P, 3)``: where its neighbourhood varies least.

    A point with fewer than three in its neighbourhood, itself included, gets the vertical.

    Args:
        points: ``(P, 3)`` positions, or a ``PointTensor``.
        k: The points in a neighbourhood.
        radius: The largest distance of a neighbour.
        viewpoint: What the normals are turned towards, such as the scanner or a room's middle:
            ``(3,)``, or ``(P, 3)`` for each point's own. By default they point up.
        batch_indices: Each point's batch.
    """
    cloud = cloud_of(points, batch_indices)
    if cloud.dimension != 3:
        raise ValueError(f"normals need points of shape (P, 3), got {cloud.positions.shape}")
    towards: Any = (0, 0, 1)
    if viewpoint is not None:
        eye = host(viewpoint, "viewpoint")
        if eye.shape not in ((3,), cloud.positions.shape) or not np.isfinite(eye).all():
            raise ValueError(f"viewpoint must be finite, of shape (3,) or (P, 3), got {eye.shape}")
        towards = eye - cloud.positions
    rows = nearest_in(cloud, cloud, integer(k, "k", 3), radius).rows
    normals = np.asarray(geometry.surface_normals(cloud.table, np.asarray(rows)))
    return mx.array(np.where((normals * towards).sum(axis=1, keepdims=True) < 0, -normals, normals))
