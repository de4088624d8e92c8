"""Nearest-neighbour and radius graphs."""

import math
import numbers
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from ..kernels import Segments, geometry, int32
from .compat.padding import capacity
from .coordinates import Coordinates
from .joins import same_stride
from .types import ArrayLike, as_array, count_array, integer

MAX_NEIGHBOR_EDGES = 2**29


@dataclass(frozen=True, eq=False)
class NeighborEdges:
    """Per edge, its query row, its source row and its rank among that query's neighbours."""

    query_rows: mx.array
    source_rows: mx.array
    neighbor_ids: mx.array

    @property
    def capacity(self) -> int:
        return self.query_rows.size


@dataclass(frozen=True, eq=False, init=False)
class NeighborRelation:
    """Edges grouped by query, nearest first, ties to the lower row. ``distances`` are squared.

    Args:
        query_rows: Each edge's query.
        source_rows: Each edge's neighbour.
        neighbor_ids: Each edge's place among its query's.
        distances: Each edge's squared length.
        row_offsets: Where each query's edges start.
        counts: The number of edges, and of queries.
        n_query_capacity: The rows of the queries, padding included.
        n_source_capacity: The same for the sources.
        max_neighbors: The most that a query was allowed.
    """

    edges: NeighborEdges
    distances: mx.array
    row_offsets: mx.array | None
    counts: mx.array
    n_query_capacity: int | None
    n_source_capacity: int | None
    max_neighbors: int | None

    def __init__(
        self,
        query_rows: ArrayLike,
        source_rows: ArrayLike,
        neighbor_ids: ArrayLike,
        distances: ArrayLike,
        *,
        row_offsets: mx.array | None = None,
        counts: mx.array | None = None,
        n_query_capacity: int | None = None,
        n_source_capacity: int | None = None,
        max_neighbors: int | None = None,
    ) -> None:
        given = query_rows, source_rows, neighbor_ids, distances
        *columns, lengths = (as_array(column, "an edge column") for column in given)
        if lengths.ndim != 1 or any(column.shape != lengths.shape for column in columns):
            raise ValueError("the rows, ranks and distances must be vectors of one length")
        vars(self).update(
            edges=NeighborEdges(*columns),
            distances=lengths,
            row_offsets=row_offsets,
            counts=count_array(lengths.size, n_query_capacity or 0) if counts is None else counts,
            n_query_capacity=n_query_capacity,
            n_source_capacity=n_source_capacity,
            max_neighbors=max_neighbors,
        )

    @property
    def edge_count(self) -> mx.array:
        """The number of edges, as an array of one value."""
        return self.counts[:1]

    @property
    def query_count(self) -> mx.array:
        """The number of queries, as an array of one value."""
        return self.counts[1:]

    @property
    def edge_capacity(self) -> int:
        """The length of the edges' arrays."""
        return self.edges.capacity


def search(
    source: Coordinates, query: Coordinates, most: int | None, radius: float
) -> NeighborRelation:
    """Each query's ``most`` nearest sources of its batch within ``radius``."""
    if not isinstance(radius, numbers.Real) or not float(radius) >= 0:
        raise ValueError(f"radius must be a number that is not negative, got {radius!r}")
    same_stride(source, query)
    limit = max(len(source), 1) if most is None else integer(most, "the neighbour count", 1)
    spare = (0, 0), (0, max(3 - source.dimension, 0))
    wide = [np.pad(side.rows.astype(np.int64), spare) for side in (source, query)]
    reach = float(radius) * float(radius)
    if reach < 2**52 and math.sqrt(math.ceil(reach)) <= radius:  # sqrt(3) ** 2 falls short of 3
        reach = math.ceil(reach)
    offsets, rows, distances = geometry.nearest(*wide, limit, reach, MAX_NEIGHBOR_EDGES)
    owners, starts = Segments.trusted(offsets, rows, len(source)).owners(), np.asarray(offsets)
    return NeighborRelation(
        int32(owners),
        rows,
        int32(np.arange(len(owners), dtype=np.int32) - starts.take(owners)),
        distances,
        row_offsets=int32(np.pad(starts, (0, capacity(query) - len(query)), mode="edge")),
        counts=count_array(len(owners), len(query)),
        n_query_capacity=capacity(query),
        n_source_capacity=capacity(source),
        max_neighbors=most,
    )
