"""The index tables that kernels read. Each is built once, eagerly, and never changes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .extension import geometry

type Array = NDArray[Any]


def int32(values: Array) -> mx.array:
    """An evaluated MLX copy of row numbers that are known to fit."""
    return mx.array(np.ascontiguousarray(values, dtype=np.int32))


def _checked(values: Any, name: str, ndim: int, least: int, most: int) -> Array:
    """Integers that a user gave, once they are known to lie within the bounds."""
    if isinstance(values, mx.array) and mx.issubdtype(values.dtype, mx.integer):
        try:
            mx.eval(values)
        except ValueError:
            raise ValueError(f"{name} must be concrete, not traced by compile or vmap") from None
    elif isinstance(values, mx.array):
        values = np.empty(values.shape, np.float32)  # which is refused, unless it is empty
    array = np.asarray(values)
    if array.ndim != ndim or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"{name} must be integers with {ndim} axes, got {array.dtype} {array.shape}"
        )
    if array.size and not least <= int(array.min()) <= int(array.max()) <= most:
        wrong = array.min() if array.min() < least else array.max()
        raise ValueError(f"{name} holds {wrong}, which is out of range ({least} to {most})")
    return np.array(array, np.int32, order="C")


def _count(value: Any, name: str) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | np.integer)
        or not 0 <= value < 2**31 - 1
    ):
        raise ValueError(f"{name} must be an integer from 0 to 2^31 - 2, got {value!r}")
    return int(value)


def check_offsets(offsets: Array, total: int, name: str, counted: str, hint: str = "") -> None:
    """Refuse offsets that do not cut ``total`` entries into consecutive runs."""
    if not len(offsets) or offsets[0] or offsets[-1] != total or (np.diff(offsets) < 0).any():
        raise ValueError(
            f"{name} must rise from 0 to the number of {counted}, {total}, got "
            f"{np.array2string(offsets, threshold=8, separator=', ')}{hint}"
        )


def _repeats(rows: Array) -> bool:
    """Whether any line names a row twice."""
    ordered = np.sort(rows, axis=-1)
    return bool(((ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)).any())


class Frozen:
    @classmethod
    def _holding(cls, **fields: Any) -> Self:
        made = object.__new__(cls)
        vars(made).update(fields)
        return made

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed")


class Segments(Frozen):
    """Groups of rows: segment ``s`` holds ``indices[offsets[s]:offsets[s + 1]]``.

    A row may be in any number of segments, and a segment may be empty. An entry of ``indices`` is
    called an edge. The arguments are checked and copied; do not assign to the attributes' arrays.

    Args:
        offsets: ``(count + 1,)`` integers that rise from 0 to the number of edges.
        indices: The row of each edge, from 0 to ``sources - 1``.
        sources: The number of rows of the matrix that is read.
    """

    offsets: mx.array
    indices: mx.array
    sources: int
    plans: dict[str, Any]

    def __init__(self, offsets: Any, indices: Any, sources: int) -> None:
        rows = _checked(indices, "indices", 1, 0, _count(sources, "sources") - 1)
        ends = _checked(offsets, "offsets", 1, 0, len(rows))
        check_offsets(ends, len(rows), "offsets", "indices")
        vars(self).update(vars(self.trusted(int32(ends), int32(rows), int(sources))))

    @classmethod
    def trusted(cls, offsets: mx.array, indices: mx.array, sources: int) -> Segments:
        """Segments on evaluated int32 arrays that are known to be right, with no check or copy.

        Args:
            offsets: Where each segment starts, and then where the last ends.
            indices: The row of each edge.
            sources: The number of rows of the matrix that is read.
        """
        return cls._holding(offsets=offsets, indices=indices, sources=sources, plans={})

    @classmethod
    def grouping(cls, keys: Any, count: int) -> Segments:
        """Segment ``s`` of ``count`` holds the positions where ``keys`` is ``s``; -1 is in none."""
        return cls.trusted_grouping(
            _checked(keys, "keys", 1, -1, _count(count, "count") - 1), count
        )

    @classmethod
    def trusted_grouping(cls, keys: mx.array | Array, count: int) -> Segments:
        """``grouping`` for int32 keys that are known to be in range.

        Args:
            keys: Each row's segment, or -1.
            count: The number of segments.
        """
        offsets, order = geometry.group_by(np.asarray(keys), count)
        return cls.trusted(offsets, order, len(keys))

    @property
    def count(self) -> int:
        """The number of segments."""
        return self.offsets.size - 1

    @property
    def edges(self) -> int:
        """The number of entries in all segments."""
        return self.indices.size

    @cached_property
    def lengths(self) -> mx.array:
        """The number of edges of each segment."""
        return int32(np.diff(np.asarray(self.offsets)))

    def owners(self) -> Array:
        """The segment of each edge."""
        return np.repeat(np.arange(self.count, dtype=np.int32), np.asarray(self.lengths))

    @cached_property
    def reversal(self) -> tuple[Segments, RowMap]:
        """The same edges grouped by source row, and where each of them stands here."""
        offsets, order = geometry.group_by(np.asarray(self.indices), self.sources)
        indices = int32(self.owners().take(np.asarray(order)))
        return Segments.trusted(offsets, indices, self.count), RowMap.trusted(
            order, self.edges, distinct=True
        )


class RowMap(Frozen):
    """For each output row, the row that it reads, or -1 for none.

    The arguments are checked and copied; do not assign to the attributes' arrays.

    Args:
        rows: ``(M,)`` integers from -1 to ``sources - 1``.
        sources: The number of rows of the matrix that is read.

    Attributes:
        distinct: Whether it is known that no row is read twice.
    """

    rows: mx.array
    sources: int
    distinct: bool

    def __init__(self, rows: Any, sources: int) -> None:
        checked = _checked(rows, "rows", 1, -1, _count(sources, "sources") - 1)
        vars(self).update(rows=int32(checked), sources=int(sources), distinct=not _repeats(checked))

    @classmethod
    def trusted(cls, rows: mx.array, sources: int, distinct: bool = False) -> RowMap:
        """A map on an evaluated int32 array that is known to be right, with no check or copy.

        Args:
            rows: ``(M,)``: the row that each output reads, or -1.
            sources: The number of rows of the matrix that is read.
            distinct: Whether no row is read twice.
        """
        return cls._holding(rows=rows, sources=sources, distinct=distinct)

    @cached_property
    def inverse(self) -> RowMap:
        """For a distinct map, each source's output row."""
        if not self.distinct:
            raise ValueError("a map that may read a row twice has no inverse; use its readers")
        table = geometry.invert_table(np.asarray(self.rows)[None], self.sources)
        return RowMap.trusted(int32(np.asarray(table)[0]), self.rows.size, distinct=True)

    @cached_property
    def readers(self) -> Segments:
        """Each source's output rows."""
        return Segments.trusted_grouping(self.rows, self.sources)


class Table(Frozen):
    """A convolution's neighbours: for each tap and output row, the row that it reads, or -1.

    A tap is one position of a kernel. The arguments are checked and copied; do not assign to the
    attributes' arrays.

    Args:
        neighbours: ``(taps, outputs)`` integers from -1 to ``sources - 1``. No tap may read a row
            twice, which is what lets the gradient run as a convolution too.
        sources: The number of rows of the matrix that is read.

    Attributes:
        neighbours: As given. It is None for the one-tap identity.
        symmetric: Whether it is known to be its own inverse with the taps reversed.
    """

    neighbours: mx.array | None
    sources: int
    symmetric: bool
    plans: dict[str, Any]
    _invert: Callable[[], mx.array] | None

    def __init__(self, neighbours: Any, sources: int) -> None:
        table = _checked(neighbours, "neighbours", 2, -1, _count(sources, "sources") - 1)
        if not 0 < len(table) <= 2**31 // max(int(sources), table.shape[1], 1):
            raise ValueError("a table needs at least one tap, and at most 2^31 entries each way")
        if _repeats(table):
            raise ValueError("a tap reads one row twice; use more taps, or Segments")
        vars(self).update(vars(self.trusted(int32(table), int(sources))))

    @classmethod
    def trusted(
        cls,
        neighbours: mx.array | None,
        sources: int,
        symmetric: bool = False,
        invert: Callable[[], mx.array] | None = None,
    ) -> Table:
        """A table on an evaluated int32 array that is known to be right, with no check or copy.

        Args:
            neighbours: ``(taps, outputs)``: the row that is read, or -1.
            sources: The number of rows of the matrix that is read.
            symmetric: Whether the table is its own inverse with the taps reversed.
            invert: Gives the array of ``inverse``, where there is a quicker way than the usual.
        """
        return cls._holding(
            neighbours=neighbours, sources=sources, symmetric=symmetric, plans={}, _invert=invert
        )

    @staticmethod
    @lru_cache(maxsize=8)  # for the plans that a back end keeps with it
    def identity(rows: int) -> Table:
        """The table of one tap, by which each of ``rows`` rows reads itself."""
        return Table.trusted(None, rows, symmetric=True)

    @property
    def taps(self) -> int:
        """The number of taps."""
        return 1 if self.neighbours is None else self.neighbours.shape[0]

    @property
    def outputs(self) -> int:
        """The number of output rows."""
        return self.sources if self.neighbours is None else self.neighbours.shape[1]

    def host(self) -> Array:
        """The table as a NumPy array, not to be written."""
        if self.neighbours is None:
            return np.arange(self.sources, dtype=np.int32)[None]
        return np.asarray(self.neighbours)

    @cached_property
    def inverse(self) -> Table:
        """The table that leads from the outputs back to the sources, tap for tap."""
        rows = self._invert() if self._invert else geometry.invert_table(self.host(), self.sources)
        inverse = Table.trusted(rows, self.outputs)
        # A twin on the same array, because a cycle would keep both alive until a collection.
        vars(inverse)["inverse"] = twin = Table.trusted(
            self.neighbours, self.sources, self.symmetric
        )
        vars(twin)["plans"] = self.plans
        return inverse

    @cached_property
    def edges(self) -> tuple[Segments, mx.array]:
        """The sources of each output row in tap order, and the tap of each such edge."""
        offsets, sources, taps = geometry.table_edges(self.host())
        return Segments.trusted(offsets, sources, self.sources), taps

    @cached_property
    def pairs(self) -> tuple[Array, Array, Array]:
        """The edges by tap: where each tap starts, their source rows and their output rows."""
        table = self.host()
        present = table >= 0
        starts = np.concatenate([[0], np.cumsum(np.count_nonzero(present, axis=1))])
        return starts, table[present], np.nonzero(present)[1].astype(np.int32)

    def pair_count(self) -> int:
        """The number of entries that are not -1."""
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
            return Segments.trusted(
                int32(np.zeros(self.count + 1)), int32(np.zeros(0)), self.length
            )
        offsets, indices = geometry.random_rows(self.fields)
        return Segments.trusted(offsets, indices, self.length)
