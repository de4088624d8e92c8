"""The index tables that kernels read. Each is built once, eagerly, and never changes."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .extension import native

type Array = NDArray[Any]


def int32(values: Array) -> mx.array:
    """An evaluated MLX copy of row numbers that are known to fit."""
    return mx.array(np.ascontiguousarray(values, dtype=np.int32))


@dataclass(frozen=True, eq=False)
class Segments:
    """Segment ``s`` holds rows ``indices[offsets[s]:offsets[s + 1]]`` of ``sources`` rows."""

    offsets: mx.array
    indices: mx.array
    sources: int
    plans: dict[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def grouping(cls, keys: mx.array | Array, count: int) -> Segments:
        """Segment ``s`` holds the positions where ``keys`` is ``s``, in order; -1 is in none."""
        offsets, order = native.group_by(np.asarray(keys), count)
        return cls(offsets, order, len(keys))

    @property
    def count(self) -> int:
        return self.offsets.size - 1

    @property
    def edges(self) -> int:
        return self.indices.size

    @cached_property
    def lengths(self) -> mx.array:
        return int32(np.diff(np.asarray(self.offsets)))

    def owners(self) -> Array:
        """The segment of each edge."""
        return np.repeat(np.arange(self.count, dtype=np.int32), np.asarray(self.lengths))

    @cached_property
    def reversal(self) -> tuple[Segments, RowMap]:
        """The same edges grouped by source row, and where each of them stands here."""
        offsets, order = native.group_by(np.asarray(self.indices), self.sources)
        indices = int32(self.owners().take(np.asarray(order)))
        return Segments(offsets, indices, self.count), RowMap(order, self.edges, distinct=True)


@dataclass(frozen=True, eq=False)
class RowMap:
    """For each output row, one of ``sources`` rows or -1. If ``distinct``, none is named twice."""

    rows: mx.array
    sources: int
    distinct: bool = False

    @cached_property
    def inverse(self) -> RowMap:
        """For a distinct map, each source's output row."""
        table = native.invert_table(np.asarray(self.rows)[None], self.sources)
        return RowMap(int32(np.asarray(table)[0]), self.rows.size, distinct=True)

    @cached_property
    def readers(self) -> Segments:
        """Each source's output rows."""
        return Segments.grouping(self.rows, self.sources)


@dataclass(frozen=True, eq=False)
class Table:
    """``neighbours[tap, output row]`` is one of ``sources`` rows or -1, distinct within a tap.

    Without ``neighbours`` it is the one-tap identity. A ``symmetric`` table is its own inverse with
    the taps reversed.
    """

    neighbours: mx.array | None
    sources: int
    symmetric: bool = False
    plans: dict[str, Any] = field(default_factory=dict, repr=False)

    @staticmethod
    @lru_cache(maxsize=8)  # for the plans that a back end keeps with it
    def identity(rows: int) -> Table:
        return Table(None, rows, symmetric=True)

    @property
    def taps(self) -> int:
        return 1 if self.neighbours is None else self.neighbours.shape[0]

    @property
    def outputs(self) -> int:
        return self.sources if self.neighbours is None else self.neighbours.shape[1]

    def host(self) -> Array:
        """The table as a NumPy array, not to be written."""
        if self.neighbours is None:
            return np.arange(self.sources, dtype=np.int32)[None]
        return np.asarray(self.neighbours)

    @cached_property
    def inverse(self) -> Table:
        """The table that leads from the outputs back to the sources, tap for tap."""
        inverse = Table(native.invert_table(self.host(), self.sources), self.outputs)
        # A twin on the same array, because a cycle would keep both alive until a collection.
        vars(inverse)["inverse"] = Table(self.neighbours, self.sources, self.symmetric, self.plans)
        return inverse

    @cached_property
    def edges(self) -> tuple[Segments, mx.array]:
        """The sources of each output row in tap order, and the tap of each such edge."""
        offsets, sources, taps = native.table_edges(self.host())
        return Segments(offsets, sources, self.sources), taps

    @cached_property
    def pairs(self) -> tuple[Array, Array, Array]:
        """The edges by tap: where each tap starts, their source rows and their output rows."""
        table = self.host()
        present = table >= 0
        starts = np.concatenate([[0], np.cumsum(np.count_nonzero(present, axis=1))])
        return starts, table[present], np.nonzero(present)[1].astype(np.int32)

    def pair_count(self) -> int:
        return int(np.count_nonzero(self.host() >= 0))


@dataclass(frozen=True)
class RandomStreams:
    """``count`` streams of ``length`` positions, each position connected with chance ``prob``."""

    count: int
    length: int
    prob: float
    seed: int

    @cached_property
    def survival(self) -> tuple[int, ...]:
        """``(1 - prob) ** 2 ** level`` in 32-bit fixed point, for the levels that matter."""
        numerator, denominator = self.prob.as_integer_ratio()
        chance = ((denominator - numerator) << 128) // denominator
        levels: list[int] = []
        while len(levels) < self.length.bit_length() and chance >> 96:
            levels.append(min(chance >> 96, 2**32 - 1))
            chance = chance * chance >> 128
        return tuple(levels)

    @property
    def seed_words(self) -> tuple[int, int]:
        # Spread first, so that neighbouring seeds do not give the same streams in another order.
        spread = (self.seed + 1) * 0x9E3779B97F4A7C15 % 2**64
        spread = (spread ^ spread >> 31) * 0xD6E8FEB86659FD93 % 2**64
        return spread >> 32, (spread ^ spread >> 32) % 2**32

    @property
    def fields(self) -> tuple[int, int, tuple[int, int], tuple[int, ...]]:
        return self.count, self.length, self.seed_words, self.survival

    def stored(self) -> Segments:
        """Every stream's connections, in rising order."""
        if self.prob == 0:
            return Segments(int32(np.zeros(self.count + 1)), int32(np.zeros(0)), self.length)
        offsets, indices = native.random_rows(self.fields)
        return Segments(offsets, indices, self.length)
