"""Attention in plain MLX ops, a bounded batch of tiles at a time.

A tile is some queries of one segment, against all of its keys.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..groups import AttentionGroups
from ..operands import AttentionOptions
from ..tables import Array, int32
from . import plans
from .draws import dropped

_MOST_SCORES = 2**18  # for each head of one batch


class _Batch(NamedTuple):
    """Tiles that are padded to one size, as the ranges of their edges."""

    tiles: mx.array  # (tiles, 4): where the queries begin and end, then the keys
    height: int
    width: int

    def edges(self, side: int) -> tuple[mx.array, mx.array]:
        """The queries' (0) or keys' (1) edges, padded with the last, and which are not padding."""
        begin, end = self.tiles[:, 2 * side, None], self.tiles[:, 2 * side + 1, None]
        edges = begin + mx.arange(self.width if side else self.height)
        return mx.minimum(edges, end - 1), edges < end


def _padded(lengths: Array) -> Array:
    """Rounded up to one of four steps per doubling."""
    step = 2 ** np.maximum(np.frexp(lengths)[1] - 3, 0)
    result: Array = -(-lengths // step) * step
    return result


@plans.kept
def _batches(groups: AttentionGroups) -> tuple[list[_Batch], mx.array]:
    """The batches, and each query row's place among their results; -1 for none."""
    widths = np.asarray(groups.keys.lengths, np.int64)
    tiles = plans.attention_tiles(groups, np.maximum(_MOST_SCORES // np.maximum(widths, 1), 1))
    tiles = tiles[tiles[:, 3] > tiles[:, 2]]
    sizes = _padded(tiles[:, 1::2].astype(np.int64) - tiles[:, ::2])
    places, batches, used = np.full(groups.queries.sources, -1), [], 0
    for height, width in np.unique(sizes, axis=0).tolist():
        alike = tiles[(sizes == (height, width)).all(axis=1)]
        edges = alike[:, :1] + np.arange(height)
        real = np.flatnonzero(edges < alike[:, 1:2])
        places[np.asarray(groups.queries.indices)[edges.flat[real]]] = used + real
        used, step = used + edges.size, max(_MOST_SCORES // (height * width), 1)
        for first in range(0, len(alike), step):
            batches.append(_Batch(int32(alike[first : first + step]), height, width))
    return batches, int32(places)


def _attend(
    groups: AttentionGroups,
    batch: _Batch,
    options: AttentionOptions,
    q: mx.array,
    k: mx.array,
    v: mx.array,
    table: mx.array,
) -> tuple[mx.array, mx.array]:
    """The result and the saved softmax, for operands of ``(tiles, rows, heads, size)``."""
    (queries, _), (keys, real), heads = batch.edges(0), batch.edges(1), q.shape[2]
    scores = (q * options.scale).transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1)
    if bias := options.bias:
        own = bias.query_cells[groups.queries.indices[queries]]
        other, bins = bias.key_cells[groups.keys.indices[keys]], bias.bins
        for axis in range(own.shape[2]):
            offsets = mx.clip(
                own[:, :, None, axis] - other[:, None, :, axis], -(bins // 2), bins // 2
            )
            entries = mx.stop_gradient(offsets + axis * bins + bins // 2)
            scores = scores + mx.take(table, entries, axis=1).swapaxes(0, 1)
    scores = mx.where(real[:, None, None], scores, -mx.inf)
    most = mx.stop_gradient(scores.max(axis=3, keepdims=True))
    weights = mx.exp(scores - most)
    inverse = 1 / weights.sum(axis=3, keepdims=True)
    if options.dropping:
        streams = queries[:, None, :, None] * heads + mx.arange(heads)[:, None, None]
        weights = dropped(weights, options.dropping, streams, keys[:, None, None])
    saved = mx.concatenate([most / math.log(2), inverse], axis=3)
    return (weights @ v.swapaxes(1, 2) * inverse).swapaxes(1, 2), saved.swapaxes(1, 2)


def _operands(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    groups: AttentionGroups,
    options: AttentionOptions,
    before: list[mx.array] | None,
) -> Iterator[tuple[_Batch, list[mx.array]]]:
    """Each batch waits for what ``before`` holds by then, or MLX would work on many at once."""
    table = options.bias.table if options.bias else mx.zeros((q.shape[1], 0))
    for batch in _batches(groups)[0] if q.size else ():
        if before:
            batch = batch._replace(tiles=mx.depends(batch.tiles, before))
        queries = groups.queries.indices[batch.edges(0)[0]]
        keys = groups.keys.indices[batch.edges(1)[0]]
        yield batch, [*(x.astype(mx.float32) for x in (q[queries], k[keys], v[keys])), table]


def _by_row(parts: list[mx.array], groups: AttentionGroups, shape: tuple[int, ...]) -> mx.array:
    rows = [part.flatten(0, 1) for part in parts]
    if not rows:
        return mx.zeros((groups.queries.sources, *shape))
    return mx.concatenate([*rows, mx.zeros((1, *shape))])[_batches(groups)[1]]


def attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    groups: AttentionGroups,
    options: AttentionOptions,
    in_turn: bool = True,
) -> tuple[mx.array, mx.array]:
    """Batches run ``in_turn`` to bound the memory. Without it, MLX can differentiate this."""
    results, latest = [], list[mx.array]()
    for batch, operands in _operands(q, k, v, groups, options, latest if in_turn else None):
        latest[:] = _attend(groups, batch, options, *operands)
        results.append(tuple(latest))
    out = _by_row([result[0] for result in results], groups, q.shape[1:])
    saved = _by_row([result[1] for result in results], groups, (q.shape[1], 2))
    return out.astype(q.dtype), mx.stop_gradient(saved.flatten(1))


def attention_gradient(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    _out: mx.array,
    _softmax: mx.array,
    grad: mx.array,
    groups: AttentionGroups,
    options: AttentionOptions,
    in_turn: bool = True,
) -> tuple[mx.array, ...]:
    def result(batch: _Batch, *operands: mx.array) -> mx.array:
        return _attend(groups, batch, options, *operands)[0]

    by_queries, by_edges = [], [mx.zeros((groups.keys.edges, *k.shape[1:]))] * 2
    by_table = mx.zeros((q.shape[1], options.bias.table.shape[1] if options.bias else 0))
    latest: list[mx.array] = []
    for batch, operands in _operands(q, k, v, groups, options, latest if in_turn else None):
        (queries, real), keys = batch.edges(0), batch.edges(1)[0]
        own = mx.where(real[..., None, None], grad[groups.queries.indices[queries]], 0)
        parts = mx.vjp(partial(result, batch), operands, [own.astype(mx.float32)])[1]
        by_queries.append(parts[0])
        by_edges = [total.at[keys].add(part) for total, part in zip(by_edges, parts[1:3])]
        by_table = by_table + parts[3]
        latest[:] = parts[0], *by_edges, by_table
    by_q = _by_row(by_queries, groups, q.shape[1:])
    return *(x.astype(q.dtype) for x in (by_q, *by_edges)), by_table
