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
from ..kernels import Array, geometry, int32
from .search import Neighbors, batches_of

type Features = SparseTensor | PointTensor | ArrayLike

_QUERIES, _SOURCES = 1024, 2048
_LARGEST = float(np.finfo(np.float32).max)
_CLIP = 2.0**40  # times the usual spread, so that float32 holds a sum of squares
# What a product may be off by, as a share of both squared lengths. A GPU may round to 10 bits.
_ROUNDING, _ROUNDING_A_CHANNEL = 2.0**-8, 2.0**-22
_UNDERFLOW = 2.0**-100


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
    if not (finite := (np.abs(values, dtype=np.float64) <= _LARGEST).all(axis=1)).all():
        raise ValueError(f"row {int(np.argmin(finite))} of {name} is not finite in float32")
    return values, batches_of(batch_indices, len(values), f"the batch indices of {name}")


class _Frame:
    """Scales features to a spread of about 1, and centres them for the float32 product."""

    def __init__(self, sources: Array) -> None:
        sample = sources[:: max(len(sources) // _SOURCES, 1)].astype(np.float64)
        centre = np.median(sample, axis=0)
        spreads = np.abs(sample - centre).max(axis=1)
        spread = np.median(spreads[spreads > 0]) if spreads.any() else 1.0
        self.scale = 2.0 ** -np.clip(np.frexp(spread)[1], -350, 128)
        self._centre = centre * self.scale
        self._kept_share = 1 - _ROUNDING - _ROUNDING_A_CHANNEL * sources.shape[1]

    def exact(self, rows: Array) -> Array:
        scaled: Array = np.multiply(rows, self.scale, dtype=np.float64, order="C")
        return scaled

    def rounded(self, exact: Array) -> tuple[mx.array, Array]:
        """Rows that are no further apart than these, and a little less than their squares."""
        near = np.clip(exact - self._centre, -_CLIP, _CLIP)
        squares = np.square(near).sum(axis=1) * self._kept_share - _UNDERFLOW
        return mx.array(near.astype(np.float32)), squares


def _search(sources: Array, queries: Array, k: int) -> tuple[Array, Array]:
    """``|q|^2 - 2 (q . s - |s|^2 / 2)`` rules most pairs out. The rest are measured in float64."""
    frame, blocks = _Frame(sources), []
    for first in range(0, len(sources), _SOURCES):
        block, squares = frame.rounded(frame.exact(sources[first : first + _SOURCES]))
        bias = mx.array((squares / -2).astype(np.float32))
        blocks.append((first, block[:, None], kernels.Epilogue(bias)))
    rows, distances = np.empty((len(queries), k), np.int32), np.empty((len(queries), k))
    for start in range(0, len(queries), _QUERIES):
        part = slice(start, start + _QUERIES)
        asked = frame.exact(queries[part])
        rounded, squares = frame.rounded(asked)
        table, best = Table.identity(len(asked)), np.full((len(asked), k, 2), np.inf)
        for first, weight, bias_term in blocks:
            scores = host(kernels.gather_gemm(rounded, weight, table, 1, bias_term), "the scores")
            exact = frame.exact(sources[first : first + _SOURCES])
            geometry.sift_matches(asked, exact, scores, squares[:, None], first, best)
        order = np.lexsort((best[..., 1], best[..., 0]))
        rows[part] = np.take_along_axis(best[..., 1], order, axis=1)
        distances[part] = np.sqrt(np.take_along_axis(best[..., 0], order, axis=1)) / frame.scale
    return rows, np.where(distances > _LARGEST, np.inf, distances)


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

    The result is that of float64, at any scale of the channels. Every pair is compared, by the
    matrix-product kernel, in about 30 MB of working memory. Nothing is differentiable; gather the
    rows for that.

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
