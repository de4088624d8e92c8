"""Kernel relations and neighbour graphs. The ``build_`` forms take arrays and cache nothing."""

import math

import mlx.core as mx
import numpy as np

from ..core.manager import CoordinateManager, free_relation
from ..core.neighbors import NeighborRelation, search
from ..core.relation import KernelRelation, relation
from ..core.sites import Sites
from ..core.tensor import SparseTensor, sparse
from ..core.types import ArrayLike, Count, TripleLike, active, host, integer
from ..core.window import KernelSpec
from .join import gather_aligned_features
from .targets import Target, target_sites


def _fresh(coords: ArrayLike, count: Count | None, stride: TripleLike = 1) -> Sites:
    return CoordinateManager()._insert(coords, stride, count)


def kernel_relation(
    x: SparseTensor,
    *,
    kernel_size: TripleLike = 3,
    stride: TripleLike = 1,
    padding: TripleLike = 0,
    dilation: TripleLike = 1,
) -> KernelRelation:
    """The relation of ``conv3d``."""
    return relation(sparse(x)._sites, KernelSpec(kernel_size, stride, padding, dilation))


def submanifold_kernel_relation(
    x: SparseTensor, *, kernel_size: TripleLike = 3, dilation: TripleLike = 1
) -> KernelRelation:
    """The relation of ``subm_conv3d``."""
    return relation(
        sparse(x)._sites, KernelSpec(kernel_size, dilation=dilation).require_submanifold()
    )


def target_kernel_relation(
    x: SparseTensor,
    target: Target,
    *,
    kernel_size: TripleLike = 3,
    stride: TripleLike = 1,
    padding: TripleLike = 0,
    dilation: TripleLike = 1,
) -> KernelRelation:
    """The relation of ``conv3d`` onto target coordinates."""
    spec = KernelSpec(kernel_size, stride, padding, dilation)
    return relation(sparse(x)._sites, spec, target_sites(x, target, spec, up=False))


def transposed_kernel_relation(
    x: SparseTensor,
    *,
    kernel_size: TripleLike = 2,
    stride: TripleLike = 2,
    padding: TripleLike = 0,
    dilation: TripleLike = 1,
) -> KernelRelation:
    """The relation of ``conv_transpose3d``."""
    return free_relation(sparse(x)._sites, KernelSpec(kernel_size, stride, padding, dilation))


def generative_kernel_relation(
    x: SparseTensor, *, kernel_size: TripleLike = 2, stride: TripleLike = 2
) -> KernelRelation:
    """The relation of ``generative_conv_transpose3d``."""
    return free_relation(sparse(x)._sites, KernelSpec(kernel_size, stride))


def build_kernel_relation(
    coords: ArrayLike,
    active_rows: Count | None = None,
    kernel_size: TripleLike = 3,
    stride: TripleLike = 1,
    padding: TripleLike = 0,
    dilation: TripleLike = 1,
) -> KernelRelation:
    """``kernel_relation`` for a coordinate array."""
    return relation(_fresh(coords, active_rows), KernelSpec(kernel_size, stride, padding, dilation))


def build_submanifold_kernel_relation(
    coords: ArrayLike,
    active_rows: Count | None = None,
    kernel_size: TripleLike = 3,
    dilation: TripleLike = 1,
) -> KernelRelation:
    """``submanifold_kernel_relation`` for a coordinate array."""
    spec = KernelSpec(kernel_size, dilation=dilation).require_submanifold()
    return relation(_fresh(coords, active_rows), spec)


def build_target_kernel_relation(
    coords: ArrayLike,
    target_coords: ArrayLike,
    *,
    active_rows: Count | None = None,
    target_active_rows: Count | None = None,
    kernel_size: TripleLike = 3,
    stride: TripleLike = 1,
    padding: TripleLike = 0,
    dilation: TripleLike = 1,
) -> KernelRelation:
    """``target_kernel_relation`` for coordinate arrays."""
    spec = KernelSpec(kernel_size, stride, padding, dilation)
    target = _fresh(target_coords, target_active_rows, spec.stride)
    return relation(_fresh(coords, active_rows), spec, target)


def build_transposed_kernel_relation(
    coords: ArrayLike,
    active_rows: Count | None = None,
    kernel_size: TripleLike = 2,
    stride: TripleLike = 2,
    padding: TripleLike = 0,
    dilation: TripleLike = 1,
) -> KernelRelation:
    """``transposed_kernel_relation`` for a coordinate array."""
    spec = KernelSpec(kernel_size, stride, padding, dilation)
    return free_relation(_fresh(coords, active_rows, spec.stride), spec)


def build_generative_relation(
    coords: ArrayLike,
    active_rows: Count | None = None,
    kernel_size: TripleLike = 2,
    stride: TripleLike = 2,
) -> KernelRelation:
    """``generative_kernel_relation`` for a coordinate array."""
    return build_transposed_kernel_relation(coords, active_rows, kernel_size, stride)


def _tensor_sides(source: SparseTensor, query: SparseTensor | None) -> tuple[Sites, Sites]:
    return sparse(source, "source")._sites, sparse(
        source if query is None else query, "query"
    )._sites


def _array_sides(
    source: ArrayLike,
    source_count: Count | None,
    query: ArrayLike | None,
    query_count: Count | None,
) -> tuple[Sites, Sites]:
    if query is None:
        query, query_count = source, source_count if query_count is None else query_count
    return _fresh(source, source_count), _fresh(query, query_count)


def knn_relation(
    source: SparseTensor, query: SparseTensor | None = None, *, k: int
) -> NeighborRelation:
    """Each query's ``k`` nearest source rows within its batch. The query defaults to the source."""
    return search(*_tensor_sides(source, query), integer(k, "k", 1), math.inf)


def radius_relation(
    source: SparseTensor,
    query: SparseTensor | None = None,
    *,
    radius: float,
    max_neighbors: int | None = None,
) -> NeighborRelation:
    """Each query's source rows within ``radius``, cut to the nearest ``max_neighbors``."""
    return search(*_tensor_sides(source, query), max_neighbors, radius)


def build_knn_relation(
    source_coords: ArrayLike,
    query_coords: ArrayLike | None = None,
    *,
    source_active_rows: Count | None = None,
    query_active_rows: Count | None = None,
    k: int,
) -> NeighborRelation:
    """``knn_relation`` for coordinate arrays."""
    sides = _array_sides(source_coords, source_active_rows, query_coords, query_active_rows)
    return search(*sides, integer(k, "k", 1), math.inf)


def build_radius_relation(
    source_coords: ArrayLike,
    query_coords: ArrayLike | None = None,
    *,
    source_active_rows: Count | None = None,
    query_active_rows: Count | None = None,
    radius: float,
    max_neighbors: int | None = None,
) -> NeighborRelation:
    """``radius_relation`` for coordinate arrays."""
    sides = _array_sides(source_coords, source_active_rows, query_coords, query_active_rows)
    return search(*sides, max_neighbors, radius)


def gather_neighbor_features(source: SparseTensor, relation: NeighborRelation) -> mx.array:
    """The source's features for each edge, ``(edge_capacity, C)``."""
    rows = host(relation.edges.source_rows, "source_rows")
    edges = active(host(relation.counts, "counts")[0], len(rows), "the edge count")
    padded = np.pad(rows[:edges].astype(np.int64), (0, len(rows) - edges), constant_values=-1)
    return gather_aligned_features(source, padded)
