"""Nearest neighbours in feature space, a block of the distance matrix at a time."""

from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from .. import kernels
from ..core.neighbors import MAX_NEIGHBOR_EDGES
from ..core.point_tensor import PointTensor
from ..core.tensor import SparseTensor
from ..core.types import ArrayLike, host, integer
from ..extend import Segments, Table
from ..kernels import Array, int32
from .search import Neighbors, batches_of

type Features = SparseTensor | PointTensor | ArrayLike

_QUERIES, _SOURCES = 1024, 2048
_SPARE = 3  # float32 products may misorder near ties, so a few more are ranked again exactly


class Matches(NamedTuple):
    """Row ``rows[i]`` of one side matches ``other_rows[i]`` of the other, at ``distances[i]``."""

    rows: mx.array
    other_rows: mx.array
    distances: mx.array


def _checked(x: Features, batch_indices: Any, name: str) -> tuple[Array, Array]:
    if isinstance(x, SparseTensor | PointTensor):
        if batch_indices is not None:
            raise ValueError(f"{name} is a tensor, which brings its own batches")
        batch_indices = x.batch_indices if isinstance(x, PointTensor) else x.coordinates.rows[:, 0]
        x = x.values
    values = host(x, name)
    if values.ndim != 2 or not values.shape[1]:
        raise ValueError(f"{name} must have shape (rows, channels), got {values.shape}")
    if not (finite := (np.abs(values, dtype=np.float64) < 1e15).all(axis=1)).all():
        raise ValueError(f"row {int(np.argmin(finite))} of {name} is not finite, or is beyond 1e15")
    return values, batches_of(batch_indices, len(values), f"the batch indices of {name}")


def _best(scores: Array, count: int) -> tuple[Array, Array]:
    """The columns of each row's highest scores, of equal ones the first, and those scores."""
    if count > 8:
        order = np.argsort(-scores, axis=1, kind="stable")[:, :count]
        return order, np.take_along_axis(scores, order, axis=1)
    rows, columns, values = np.arange(len(scores)), [], []
    for _ in range(min(count, scores.shape[1])):
        columns.append(scores.argmax(axis=1))
        values.append(scores[rows, columns[-1]])
        scores[rows, columns[-1]] = -np.inf
    return np.column_stack(columns), np.column_stack(values)


def _search(sources: Array, queries: Array, k: int) -> tuple[Array, Array]:
    """``q . s - |s|^2 / 2`` is highest for the nearest s. Centring keeps its terms small."""
    centre, blocks = sources.mean(axis=0, dtype=np.float64), []
    for first in range(0, len(sources), _SOURCES):
        block = (sources[first : first + _SOURCES] - centre).astype(np.float32)
        bias = (np.square(block, dtype=np.float64).sum(axis=1) / -2).astype(np.float32)
        blocks.append((first, mx.array(block[:, None]), kernels.Epilogue(mx.array(bias))))
    rows, distances = [], []
    for start in range(0, len(queries), _QUERIES):
        asked = queries[start : start + _QUERIES]
        centred, table = mx.array((asked - centre).astype(np.float32)), Table.identity(len(asked))
        found, scores = np.zeros((len(asked), 0), int), np.zeros((len(asked), 0), np.float32)
        for first, weight, bias_term in blocks:
            product = np.array(kernels.gather_gemm(centred, weight, table, 1, bias_term))
            columns, values = _best(product, k + _SPARE)
            kept, scores = _best(np.hstack([scores, values]), k + _SPARE)
            found = np.take_along_axis(np.hstack([found, first + columns]), kept, axis=1)
        exact = np.column_stack(
            [
                np.linalg.norm(np.subtract(sources[own], asked, dtype=np.float64), axis=1)
                for own in found.T
            ]
        )
        order = np.lexsort((found, exact))[:, :k]
        rows.append(np.take_along_axis(found, order, axis=1))
        distances.append(np.take_along_axis(exact, order, axis=1))
    return np.concatenate(rows), np.concatenate(distances)


def _nearest(
    sources: tuple[Array, Array], queries: tuple[Array, Array], k: int
) -> tuple[Array, Array]:
    if sources[0].shape[1] != queries[0].shape[1]:
        raise ValueError(
            f"both sides need equal channels, got {sources[0].shape[1]} and {queries[0].shape[1]}"
        )
    if len(queries[0]) * k > MAX_NEIGHBOR_EDGES:
        raise ValueError(f"{len(queries[0])} queries times k={k} is over the limit of 2^29")
    rows, distances = (
        np.full((len(queries[0]), k), -1, np.int32),
        np.full((len(queries[0]), k), np.inf, np.float32),
    )
    shared = np.intersect1d(sources[1], queries[1])
    groups = [
        Segments.trusted_grouping(side[1], int(shared.max(initial=-1)) + 1)
        for side in (sources, queries)
    ]
    for batch in shared:
        own, asked = (
            np.asarray(g.indices)[slice(*np.asarray(g.offsets)[batch : batch + 2])] for g in groups
        )
        found, apart = _search(sources[0][own], queries[0][asked], min(k, len(own)))
        rows[asked, : found.shape[1]], distances[asked, : found.shape[1]] = own[found], apart
    return rows, distances


def _has_batches(checked: tuple[Array, Array], given: ArrayLike | None) -> bool:
    return given is not None or bool(checked[1].any())


def _tells_batches(features: Features, given: ArrayLike | None) -> bool:
    return given is not None or isinstance(features, SparseTensor | PointTensor)


def nearest_features(
    features: Features,
    queries: Features,
    k: int = 1,
    *,
    batch_indices: ArrayLike | None = None,
    query_batch_indices: ArrayLike | None = None,
) -> Neighbors:
    """Like ``nearest_points`` for any number of channels: rows and distances, each ``(Q, k)``.

    Every pair is compared, by the matrix-product kernel, in about 30 MB of working memory. Nothing
    is differentiable; gather the rows for that.

    Args:
        features: An ``(N, C)`` matrix of finite numbers, or a tensor, which brings its batches.
        queries: A ``(Q, C)`` matrix, or a tensor.
        k: The number of neighbours. A batch of fewer rows leaves -1 and infinity.
        batch_indices: The batch of each row of ``features``.
        query_batch_indices: Each query's batch, unless the queries are the features.
    """
    sources = _checked(features, batch_indices, "features")
    same = queries is features and query_batch_indices is None
    if _has_batches(sources, batch_indices) and not (
        same or _tells_batches(queries, query_batch_indices)
    ):
        raise ValueError("the features have batches, so the queries need query_batch_indices")
    asked = sources if same else _checked(queries, query_batch_indices, "queries")
    return Neighbors(*map(mx.array, _nearest(sources, asked, integer(k, "k", 1))))


def match_features(
    a: Features,
    b: Features,
    *,
    mutual: bool = True,
    batch_indices: ArrayLike | None = None,
    other_batch_indices: ArrayLike | None = None,
) -> Matches:
    """Pairs each row of ``a`` with its nearest row of ``b`` in feature space, in order.

    Args:
        a: An ``(N, C)`` matrix of finite numbers, or a tensor, which brings its batches.
        b: An ``(M, C)`` matrix, or a tensor.
        mutual: Whether to keep only the pairs in which each is the other's nearest.
        batch_indices: The batch of each row of ``a``.
        other_batch_indices: The batch of each row of ``b``.
    """
    first, second = _checked(a, batch_indices, "a"), _checked(b, other_batch_indices, "b")
    if (_has_batches(first, batch_indices) and not _tells_batches(b, other_batch_indices)) or (
        _has_batches(second, other_batch_indices) and not _tells_batches(a, batch_indices)
    ):
        raise ValueError("give both batch_indices and other_batch_indices, or neither")
    partners, distances = (found[:, 0] for found in _nearest(second, first, 1))
    rows = np.flatnonzero(partners >= 0)
    if mutual:
        wanted, places = np.unique(partners[rows], return_inverse=True)
        back = _nearest(first, (second[0][wanted], second[1][wanted]), 1)[0][:, 0]
        rows = rows[back[places] == rows]
    return Matches(int32(rows), int32(partners[rows]), mx.array(distances[rows]))
