"""Kernel relations and neighbour graphs. The ``build_`` forms take arrays and cache nothing."""

import math

import mlx.core as mx
import numpy as np

from ..core.compat.padding import without_padding
from ..core.compat.relations import KernelRelation, relation, transposed_relation
from ..core.neighbors import NeighborRelation, search
from ..core.records import Form
from ..core.tensor import SparseTensor, coordinates_of, sparse
from ..core.types import ArrayLike, Axes, AxesLike, Count, active, host, integer
from ..extend import Coordinates, KernelSpec
from .join import gather_aligned_features
from .targets import Target, target_coordinates


def _fresh(coords: ArrayLike, count: Count | None, stride: Axes = (1, 1, 1)) -> Coordinates:
    return without_padding(coords, stride, count)


def kernel_relation(
    x: SparseTensor | Coordinates,
    *,
    kernel_size: AxesLike = 3,
    stride: AxesLike = 1,
    padding: AxesLike = 0,
    dilation: AxesLike = 1,
    convention: str | None = None,
) -> KernelRelation:
    """Which rows a convolution links, and by which tap.

    Args:
        x: A sparse tensor, or its coordinate set.
        kernel_size: The taps along each axis. Each size is an int, or one for each axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        convention: ``'lattice'`` or ``'torch'``, as for ``ops.conv``.
    """
    spec = KernelSpec(kernel_size, stride, padding, dilation, dimension=coordinates_of(x).dimension)
    return relation(coordinates_of(x), spec, None, convention)


def submanifold_kernel_relation(
    x: SparseTensor | Coordinates, *, kernel_size: AxesLike = 3, dilation: AxesLike = 1
) -> KernelRelation:
    """Which rows a submanifold convolution links, and by which tap.

    Args:
        x: A sparse tensor, or its coordinate set.
        kernel_size: The taps along each axis. Each size is an int, or one for each axis.
        dilation: The distance between taps.
    """
    spec = KernelSpec(kernel_size, dilation=dilation, dimension=coordinates_of(x).dimension)
    return relation(coordinates_of(x), spec.require_submanifold())


def transposed_kernel_relation(
    x: SparseTensor | Coordinates,
    *,
    kernel_size: AxesLike = 2,
    stride: AxesLike = 2,
    padding: AxesLike = 0,
    dilation: AxesLike = 1,
) -> KernelRelation:
    """Which rows a transposed convolution links, and by which tap.

    Args:
        x: A sparse tensor, or its coordinate set.
        kernel_size: The taps along each axis. Each size is an int, or one for each axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
    """
    spec = KernelSpec(kernel_size, stride, padding, dilation, dimension=coordinates_of(x).dimension)
    return transposed_relation(coordinates_of(x), spec)


def generative_kernel_relation(
    x: SparseTensor | Coordinates, *, kernel_size: AxesLike = 2, stride: AxesLike = 2
) -> KernelRelation:
    """Which rows an unpadded transposed convolution links, and by which tap.

    Args:
        x: A sparse tensor, or its coordinate set.
        kernel_size: The taps along each axis. Each size is an int, or one for each axis.
        stride: How many cells of the finer side one cell of the coarser spans.
    """
    spec = KernelSpec(kernel_size, stride, dimension=coordinates_of(x).dimension)
    return transposed_relation(coordinates_of(x), spec)


def build_kernel_relation(
    coords: ArrayLike,
    active_rows: Count | None = None,
    kernel_size: AxesLike = 3,
    stride: AxesLike = 1,
    padding: AxesLike = 0,
    dilation: AxesLike = 1,
    convention: str | None = None,
) -> KernelRelation:
    """Which rows a convolution links, and by which tap.

    Args:
        coords: ``(N, 4)`` integers: batch, x, y and z.
        active_rows: How many of the first rows exist. The rest are padding.
        kernel_size: The taps along each axis. Each size is an int, or one for each axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        convention: ``'lattice'`` or ``'torch'``, as for ``ops.conv``.
    """
    spec = KernelSpec(kernel_size, stride, padding, dilation)
    return relation(_fresh(coords, active_rows), spec, None, convention)


def build_submanifold_kernel_relation(
    coords: ArrayLike,
    active_rows: Count | None = None,
    kernel_size: AxesLike = 3,
    dilation: AxesLike = 1,
) -> KernelRelation:
    """Which rows a submanifold convolution links, and by which tap.

    Args:
        coords: ``(N, 4)`` integers: batch, x, y and z.
        active_rows: How many of the first rows exist. The rest are padding.
        kernel_size: The taps along each axis. Each size is an int, or one for each axis.
        dilation: The distance between taps.
    """
    spec = KernelSpec(kernel_size, dilation=dilation)
    return relation(_fresh(coords, active_rows), spec.require_submanifold())


def build_transposed_kernel_relation(
    coords: ArrayLike,
    active_rows: Count | None = None,
    kernel_size: AxesLike = 2,
    stride: AxesLike = 2,
    padding: AxesLike = 0,
    dilation: AxesLike = 1,
) -> KernelRelation:
    """Which rows a transposed convolution links, and by which tap.

    Args:
        coords: ``(N, 4)`` integers: batch, x, y and z.
        active_rows: How many of the first rows exist. The rest are padding.
        kernel_size: The taps along each axis. Each size is an int, or one for each axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
    """
    spec = KernelSpec(kernel_size, stride, padding, dilation)
    return transposed_relation(_fresh(coords, active_rows), spec)


def build_generative_relation(
    coords: ArrayLike,
    active_rows: Count | None = None,
    kernel_size: AxesLike = 2,
    stride: AxesLike = 2,
) -> KernelRelation:
    """Which rows an unpadded transposed convolution links, and by which tap.

    Args:
        coords: ``(N, 4)`` integers: batch, x, y and z.
        active_rows: How many of the first rows exist. The rest are padding.
        kernel_size: The taps along each axis. Each size is an int, or one for each axis.
        stride: How many cells of the finer side one cell of the coarser spans.
    """
    spec = KernelSpec(kernel_size, stride)
    return transposed_relation(_fresh(coords, active_rows), spec)


def target_kernel_relation(
    x: SparseTensor,
    target: Target,
    *,
    kernel_size: AxesLike = 3,
    stride: AxesLike = 1,
    padding: AxesLike = 0,
    dilation: AxesLike = 1,
    convention: str | None = None,
) -> KernelRelation:
    """Which rows a convolution onto given rows links, and by which tap, as a ``KernelRelation``.

    Args:
        x: A sparse tensor.
        target: The output rows, as a tensor, a coordinate set or an array.
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        convention: ``'lattice'`` or ``'torch'``, as for ``ops.conv``.
    """
    source = sparse(x).coordinates
    spec = KernelSpec(kernel_size, stride, padding, dilation, dimension=x.dimension)
    out = target_coordinates(source, Form("forward", spec), target)
    return relation(source, spec, out, convention)


def build_target_kernel_relation(
    coords: ArrayLike,
    target_coords: ArrayLike,
    *,
    active_rows: Count | None = None,
    target_active_rows: Count | None = None,
    kernel_size: AxesLike = 3,
    stride: AxesLike = 1,
    padding: AxesLike = 0,
    dilation: AxesLike = 1,
    convention: str | None = None,
) -> KernelRelation:
    """Which rows a convolution onto given rows links, and by which tap, as a ``KernelRelation``.

    Args:
        coords: ``(N, 4)`` integers: batch, x, y and z.
        target_coords: ``(M, 4)``: the output rows.
        active_rows: How many of the first rows exist. The rest are padding.
        target_active_rows: How many of the first output rows exist.
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        convention: ``'lattice'`` or ``'torch'``, as for ``ops.conv``.
    """
    spec = KernelSpec(kernel_size, stride, padding, dilation)
    target = _fresh(target_coords, target_active_rows, spec.stride)
    return relation(_fresh(coords, active_rows), spec, target, convention)


def _tensor_sides(
    source: SparseTensor, query: SparseTensor | None
) -> tuple[Coordinates, Coordinates]:
    return sparse(source, "source").coordinates, sparse(
        source if query is None else query, "query"
    ).coordinates


def _array_sides(
    source: ArrayLike,
    source_count: Count | None,
    query: ArrayLike | None,
    query_count: Count | None,
) -> tuple[Coordinates, Coordinates]:
    if query is None:
        query, query_count = source, source_count if query_count is None else query_count
    return _fresh(source, source_count), _fresh(query, query_count)


def knn_relation(
    source: SparseTensor, query: SparseTensor | None = None, *, k: int
) -> NeighborRelation:
    """Each query's ``k`` nearest source rows within its batch. The query defaults to the source.

    Args:
        source: A sparse tensor.
        query: The tensor to search for.
        k: The neighbours of each query.
    """
    return search(*_tensor_sides(source, query), integer(k, "k", 1), math.inf)


def radius_relation(
    source: SparseTensor,
    query: SparseTensor | None = None,
    *,
    radius: float,
    max_neighbors: int | None = None,
) -> NeighborRelation:
    """Each query's source rows within ``radius``, cut to the nearest ``max_neighbors``.

    Args:
        source: A sparse tensor.
        query: The tensor to search for.
        radius: The greatest distance, which is included.
        max_neighbors: If given, only this many of the nearest are kept.
    """
    return search(*_tensor_sides(source, query), max_neighbors, radius)


def build_knn_relation(
    source_coords: ArrayLike,
    query_coords: ArrayLike | None = None,
    *,
    source_active_rows: Count | None = None,
    query_active_rows: Count | None = None,
    k: int,
) -> NeighborRelation:
    """Each query's nearest sources within its batch, for coordinate arrays.

    Args:
        source_coords: ``(N, 4)``: the rows to search among.
        query_coords: ``(M, 4)``: the rows to search for; by default the sources.
        source_active_rows: How many of the first sources exist.
        query_active_rows: How many of the first queries exist.
        k: The neighbours of each query.
    """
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
    """Each query's sources within a radius and its batch, for coordinate arrays.

    Args:
        source_coords: ``(N, 4)``: the rows to search among.
        query_coords: ``(M, 4)``: the rows to search for; by default the sources.
        source_active_rows: How many of the first sources exist.
        query_active_rows: How many of the first queries exist.
        radius: The greatest distance, which is included.
        max_neighbors: If given, only this many of the nearest are kept.
    """
    sides = _array_sides(source_coords, source_active_rows, query_coords, query_active_rows)
    return search(*sides, max_neighbors, radius)


def gather_neighbor_features(source: SparseTensor, relation: NeighborRelation) -> mx.array:
    """The source's features for each edge, ``(edge_capacity, C)``.

    Args:
        source: A sparse tensor.
        relation: From ``knn_relation`` or ``radius_relation``.
    """
    rows = host(relation.edges.source_rows, "source_rows")
    edges = active(host(relation.counts, "counts")[0], len(rows), "the edge count")
    padded = np.pad(rows[:edges].astype(np.int64), (0, len(rows) - edges), constant_values=-1)
    return gather_aligned_features(source, padded)
