"""How a table is divided, mostly among Metal's threads. A plan is kept with its table."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..extension import geometry
from ..groups import AttentionGroups
from ..tables import Array, Segments, Table, int32

FRAGMENT = 8  # rows that visit a tap together, as in native/geometry/plans.h
LONG_SEGMENT = 64  # as in metal/segments.h
LONGEST_SEGMENT = 8192
_THREADGROUPS, _MOST_PARTS = 1024, 256  # of a weight gradient


def kept[T: (Table, Segments, AttentionGroups), R](build: Callable[[T], R]) -> Callable[[T], R]:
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
    ends = np.concatenate([starts, offsets[-1:]])
    return int32(ends), Segments.trusted(int32(firsts), int32(pieces), len(pieces))


@kept
def long_segments(segments: Segments) -> mx.array:
    return int32(np.flatnonzero(np.asarray(segments.lengths) > LONG_SEGMENT))


@kept
def two_levels(segments: Segments) -> tuple[Segments, Segments] | None:
    """Pieces and their grouping, if a segment is too long for one SIMD-group or one sum."""
    if np.asarray(segments.lengths).max(initial=0) <= LONGEST_SEGMENT:
        return None
    offsets, grouping = _split(np.asarray(segments.offsets), LONGEST_SEGMENT)
    return Segments.trusted(offsets, segments.indices, segments.sources), grouping


@kept
def neighbours(table: Table) -> mx.array:
    return int32(table.host()) if table.neighbours is None else table.neighbours


@kept
def _tap_masks(table: Table) -> Any:
    return geometry.TapMasks(table.host())


@kept
def tap_starts(table: Table) -> list[int]:
    """Where each tap's pairs start among all pairs, and then their number."""
    return list(_tap_masks(table).tap_starts())


class Fragments(NamedTuple):
    """Output rows sorted by their taps, and for each eight of them a mask of those taps."""

    order: mx.array
    masks: mx.array


@kept
def fragments(table: Table) -> Fragments:
    return Fragments(*_tap_masks(table).sort_rows())


@kept
def pair_rows(table: Table) -> mx.array:
    """The output row of each pair, by tap."""
    rows: mx.array = _tap_masks(table).list_pairs()
    return rows


class Parts(NamedTuple):
    """Each tap's pairs, cut into a bounded number of parts; each part's tap, and the reverse."""

    offsets: mx.array
    taps: mx.array
    by_tap: Segments


def _parts(table: Table, least: int, about: int) -> Parts:
    starts = tap_starts(table)
    offsets, by_tap = _split(np.array(starts), max(least, -(-starts[-1] // (about * 128)) * 128))
    return Parts(offsets, int32(by_tap.owners()), by_tap)


def gemm_parts(table: Table, blocks: int = 1) -> Parts:
    """Enough parts to fill a GPU, for a weight gradient of ``blocks`` threadgroups a part."""
    about = min(max(_THREADGROUPS >> (blocks - 1).bit_length(), 1), _MOST_PARTS)
    key = f"about {about} parts"
    if key not in table.plans:
        table.plans[key] = _parts(table, 512, about)
    parts: Parts = table.plans[key]
    return parts


@kept
def depthwise_parts(table: Table) -> Parts:
    return _parts(table, 256, 65536)


@kept
def pairs(table: Table) -> tuple[mx.array, mx.array, Segments]:
    """By tap, each pair's source and tap; and the pairs of each output row."""
    rows = np.asarray(pair_rows(table))
    taps = np.repeat(np.arange(table.taps, dtype=np.uint32), np.diff(tap_starts(table)))
    return (
        int32(table.host()[taps, rows]),
        mx.array(taps),
        Segments.trusted_grouping(rows, table.outputs),
    )


def for_convolution(table: Table) -> None:
    """Build what a convolution on the table, and its weight gradient, would on first use."""
    fragments(table)
    pair_rows(table)
    gemm_parts(table)


@kept
def owners(segments: Segments) -> mx.array:
    return int32(segments.owners())


def attention_tiles(groups: AttentionGroups, most: int | Array) -> Array:
    """Each segment's queries in pieces of up to ``most``: their range of edges, then the keys'."""
    queries, keys = (np.asarray(side.offsets, np.int64) for side in (groups.queries, groups.keys))
    heights = np.broadcast_to(most, len(queries) - 1)
    counts = -(-np.diff(queries) // heights)
    owners = np.repeat(np.arange(len(counts)), counts)
    begins = (
        queries[owners]
        + (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * heights[owners]
    )
    ends = np.minimum(begins + heights[owners], queries[owners + 1])
    return np.column_stack([begins, ends, keys[owners], keys[owners + 1]])
