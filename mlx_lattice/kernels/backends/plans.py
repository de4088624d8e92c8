"""How a table is divided, mostly among Metal's threads. A plan is kept with its table."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..tables import Array, Segments, Table, int32

TILE = 32  # these two repeat metal/common.h
LONG_SEGMENT = 64
LONGEST_SEGMENT = 8192


def _kept[T: (Table, Segments), R](build: Callable[[T], R]) -> Callable[[T], R]:
    @functools.wraps(build)
    def plan(table: T) -> R:
        if build.__name__ not in table.plans:
            table.plans[build.__name__] = build(table)
        result: R = table.plans[build.__name__]
        return result

    return plan


def _split(offsets: Array, most: int) -> tuple[mx.array, Segments]:
    """Cut segments into pieces of up to ``most``: their offsets, and each segment's pieces."""
    counts = np.maximum(-(-np.diff(offsets.astype(np.int64)) // most), 1)
    firsts = np.concatenate([[0], np.cumsum(counts)])
    pieces = np.arange(firsts[-1])
    starts = np.repeat(offsets[:-1] - firsts[:-1] * most, counts) + pieces * most
    return int32(np.append(starts, offsets[-1])), Segments(
        int32(firsts), int32(pieces), len(pieces)
    )


@_kept
def long_segments(segments: Segments) -> mx.array:
    return int32(np.flatnonzero(np.asarray(segments.lengths) > LONG_SEGMENT))


@_kept
def two_levels(segments: Segments) -> tuple[Segments, Segments] | None:
    """Pieces and their grouping, if a segment is too long for one SIMD-group or one sum."""
    if np.asarray(segments.lengths).max(initial=0) <= LONGEST_SEGMENT:
        return None
    offsets, grouping = _split(np.asarray(segments.offsets), LONGEST_SEGMENT)
    return Segments(offsets, segments.indices, segments.sources), grouping


class Tiles(NamedTuple):
    """Output rows sorted by neighbour mask, and the taps that each tile of them needs."""

    order: mx.array
    offsets: mx.array
    taps: mx.array


@_kept
def tiles(table: Table) -> Tiles:
    present = table.host() >= 0
    # The commonest taps decide last: a rare one, kept to few tiles, is skipped by all the others.
    by_rarity = present[np.argsort(np.count_nonzero(present, axis=1), kind="stable")]
    order = np.lexsort(np.packbits(by_rarity, axis=0)[::-1])
    needed = np.logical_or.reduceat(present[:, order], np.arange(0, len(order), TILE), axis=1).T
    offsets = np.concatenate([[0], np.cumsum(np.count_nonzero(needed, axis=1))])
    return Tiles(int32(order), int32(offsets), int32(np.nonzero(needed)[1]))


class Parts(NamedTuple):
    """Each tap's pairs, cut into a bounded number of parts, and the parts of each tap."""

    sources: mx.array
    rows: mx.array
    offsets: mx.array
    by_tap: Segments


def _parts(table: Table, least: int, about: int) -> Parts:
    starts, sources, rows = table.pairs
    size = max(least, -(-len(rows) // (about * TILE)) * TILE)
    return Parts(int32(sources), int32(rows), *_split(starts, size))


@_kept
def gemm_parts(table: Table) -> Parts:
    return _parts(table, 1024, 256)


@_kept
def depthwise_parts(table: Table) -> Parts:
    return _parts(table, 256, 65536)


@_kept
def owners(segments: Segments) -> mx.array:
    return int32(segments.owners())
