"""Coordinate sets: the immutable rows of a tensor, and all geometry that follows from them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, product
from typing import Any

import mlx.core as mx
import numpy as np

from ..kernels import Array, RowMap, Segments, Table, geometry, int32
from ..kernels.backlog import start_newest
from .types import ArrayLike, Axes, AxesLike, host_coords, host_integers, integer, per_axis
from .window import Window, coarser, finer

MAX_BATCHES = 2**24
MAX_GENERATED_ROWS = 2**29

_KEPT_GENERATIONS = 16
_FEWEST_REFINED = 2048
_WIDEST_HALVED_STRIDE = 2**30 - 1
_MOST_PARENTS, _MOST_PARENTS_ONCE_KNOWN = 0.45, 0.6  # for each row


@dataclass
class Lineage:
    """Shared by a set and every set that is derived from it, for whoever needs to tell them."""

    owner: Any = None


class Coordinates:
    """A coordinate set: the distinct integer positions of a sparse tensor's rows.

    It never changes. It keeps what is derived from it, such as its hash index, its coarser sets
    and its neighbour tables, so tensors that share one set share that work. Sets compare by
    identity, and ``len`` gives the number of rows.

    Args:
        rows: ``(N, 1 + dimension)`` integers, each a batch index and then a position. They are
            copied. A repeated row is a ValueError at the first lookup.
        stride: How many cells of the finest grid one cell spans, on each axis or on all.
        dimension: The number of spatial axes, from 1 to 4.

    Attributes:
        rows: The rows, as a read-only NumPy array of int32 or int64.
        stride: One int for each spatial axis.
    """

    rows: Array
    stride: Axes
    lineage: Lineage

    def __init__(self, rows: ArrayLike, stride: AxesLike = 1, *, dimension: int = 3) -> None:
        own = host_coords(rows, dimension=dimension).copy()
        self._adopt(own, per_axis(stride, "stride", 1, dimension), Lineage())

    def _adopt(self, rows: Array, stride: Axes, lineage: Lineage) -> None:
        rows.flags.writeable = False
        self.rows, self.stride, self.lineage, self._generation = rows, stride, lineage, 0
        self._own: dict[Hashable, Any] = {}
        self._shared: weakref.WeakKeyDictionary[Coordinates, dict[Hashable, Any]]
        self._shared = weakref.WeakKeyDictionary()

    @classmethod
    def trusted(cls, rows: Any, stride: Axes, lineage: Lineage | None = None) -> Coordinates:
        """A set that takes over a C-ordered int32 or int64 matrix, or a hash index, unchecked.

        Args:
            rows: ``(N, 1 + D)``, or the index.
            stride: Of the tensor: how many finest cells one of its cells spans.
            lineage: That of the set that it derives from.
        """
        made = cls.__new__(cls)
        if not isinstance(rows, np.ndarray):
            made.index, rows = rows, rows.coords()
        made._adopt(rows, stride, lineage or Lineage())
        return made

    @classmethod
    def merged(cls, rows: ArrayLike, *, dimension: int = 3) -> tuple[Coordinates, RowMap]:
        """The distinct ones of some rows, in first-seen order, and where each row is among them.

        Args:
            rows: ``(N, 1 + dimension)`` integers, which may repeat.
            dimension: The number of spatial axes, from 1 to 4.
        """
        index, places = geometry.index_rows(host_coords(rows, dimension=dimension))
        distinct = cls.trusted(index, (1,) * dimension)
        return distinct, RowMap.trusted(places, len(distinct), len(distinct) == places.size)

    def __len__(self) -> int:
        return len(self.rows)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Coordinates(rows={len(self)}, dimension={self.dimension}, stride={self.stride})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Coordinates:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Coordinates.trusted, (np.array(self.rows), self.stride)

    @property
    def dimension(self) -> int:
        """The number of spatial axes."""
        return len(self.stride)

    @cached_property
    def index(self) -> Any:
        """The hash index. Building it is where repeated coordinates are found."""
        index, rows = geometry.index_rows(self.rows)
        if len(index) < len(self):
            repeat = int(np.argmax(np.asarray(rows) != np.arange(len(self))))
            raise ValueError(
                f"coordinate {tuple(self.rows[repeat].tolist())} is repeated (rows "
                f"{int(np.asarray(rows)[repeat])} and {repeat}); merge duplicates with "
                "sparse_from_coordinates(..., duplicate_reduction='mean')"
            )
        return index

    @property
    def distinct_rows(self) -> Array:
        """``rows``, once it is known that none is repeated."""
        rows: Array = self.index.coords()
        return rows

    def lookup(self, queries: ArrayLike) -> mx.array:
        """For each of ``(M, 1 + dimension)`` coordinates, its int32 row here or -1."""
        rows: mx.array = self.index.lookup(host_coords(queries, "queries", self.dimension))
        return rows

    def cached[T](
        self, key: Hashable, build: Callable[[], T], other: Coordinates | None = None
    ) -> T:
        """``build()``, worked out once for ``key`` and kept while this set and ``other`` live.

        The value must not refer to either set, or it would keep them alive. Names that start with
        an underscore are the keys of this package.
        """
        store = self._own if other is None else self._shared.get(other)
        if store is None and other is not None:
            store = self._shared.setdefault(other, {})
        assert store is not None
        value: T = store[key] if key in store else store.setdefault(key, build())
        return value

    def _child(self, key: Hashable, build: Callable[[], tuple[Any, Axes]]) -> Coordinates:
        """Kept with this set, unless an iterated model would so keep its whole history."""
        kept = self._own.get(key)
        child: Coordinates | None = kept() if isinstance(kept, weakref.ref) else kept
        if child is None:
            child = Coordinates.trusted(*build(), self.lineage)
            child._generation = self._generation + 1
            self._own[key] = child if self._generation < _KEPT_GENERATIONS else weakref.ref(child)
        return child

    def subset(self, rows: ArrayLike) -> Coordinates:
        """A new set of the listed rows, in the order given."""
        listed = host_integers(rows, "rows", 0, len(self) - 1)
        return Coordinates.trusted(self.rows.take(listed, axis=0), self.stride, self.lineage)

    def parents(self, by: AxesLike) -> Coordinates:
        """The distinct ``floor(c / by)`` in first-seen order, with a stride ``by`` times this."""
        steps = per_axis(by, "by", 1, self.dimension)
        if max(steps) == 1:
            return self
        if set(steps) == {2}:
            return self._child(
                ("_parents", steps), lambda: (self._halving[0], coarser(self.stride, steps))
            )
        return self._child(
            ("_parents", steps),
            lambda: (geometry.index_parents(self.rows, steps)[0], coarser(self.stride, steps)),
        )

    @cached_property
    def _halving(self) -> tuple[Any, Any]:
        """The index of ``parents(2)``, and how these rows lie in them."""
        parents, halving = geometry.halve(self.rows)
        return parents, halving

    def _coarser_order(self, order: mx.array) -> tuple[Coordinates, mx.array] | None:
        """``parents(2)``, if it has been made, with its rows in the order of their children."""
        if "_halving" not in vars(self):
            return None
        return self.parents(2), self._halving[1].parents_in_order(np.asarray(order))

    def _halves_into(self, coarse: Coordinates) -> bool:
        return "_halving" in vars(self) and vars(coarse).get("index") is self._halving[0]

    def _distinct_halving(self) -> Any:
        if self._halving[1].has_repeats:
            self.index  # noqa: B018  # which names the repeat
        return self._halving[1]

    @cached_property
    def _has_few_parents(self) -> bool:
        """Whether the level above is so much smaller that its table saves looking up ours."""
        if len(self) < _FEWEST_REFINED or max(self.stride) > _WIDEST_HALVED_STRIDE:
            return False
        if "_halving" in vars(self):
            return len(self._halving[0]) < _MOST_PARENTS_ONCE_KNOWN * len(self)
        return bool(geometry.parent_share(self.rows) < _MOST_PARENTS)

    def _refined(self, window: Window) -> mx.array:
        """The neighbours of these rows among themselves, from those of a coarser level."""
        ones = (1,) * self.dimension
        cube = Window((3,) * self.dimension, ones, (-1,) * self.dimension, ones)
        halvings, top = [self._distinct_halving()], self.parents(2)
        while top._has_few_parents:
            halvings.append(top._halving[1])
            top = top.parents(2)
        steps = [
            range(s, s + k * d, d) for k, s, d in zip(window.size, window.start, window.dilation)
        ]
        offsets = list(chain.from_iterable(product(*steps)))
        above = np.asarray(top.index.neighbours(top.rows, cube, True))
        table: mx.array = geometry.refined_table(halvings, above, offsets)
        return table

    def reach(self, window: Window, *, to_fine: bool) -> Coordinates:
        """Every finer or coarser site that a ``KernelSpec.window`` links to one of these.

        Args:
            window: From ``KernelSpec.window``.
            to_fine: Whether these rows are the coarse side.
        """
        if window.taps == 1 and window.symmetric:
            return self

        def build() -> tuple[Any, Axes]:
            self.check_dimension(len(window.size), "the kernel")
            stride = (finer if to_fine else coarser)(self.stride, window.stride)
            if len(self) * window.taps > MAX_GENERATED_ROWS:
                raise ValueError(
                    f"{len(self)} rows times {window.taps} taps is over the limit of 2^29 "
                    "generated rows; prune the input or pass target coordinates"
                )
            index = geometry.index_reach(self.rows, window, to_fine)
            window.check_table(len(index))
            return index, stride

        return self._child(("_reach", window, to_fine), build)

    def within(self, extent: AxesLike) -> Coordinates:
        """The rows from 0 to ``extent - 1`` on every axis, in their order; this set if all are."""
        sizes = per_axis(extent, "extent", 1, self.dimension)

        def inside() -> Array:
            kept: Array = ((self.rows[:, 1:] >= 0) & (self.rows[:, 1:] < sizes)).all(axis=1)
            return kept

        if self.cached(("_all within", sizes), lambda: inside().all()):
            return self
        return self._child(("_within", sizes), lambda: (self.rows[inside()], self.stride))

    def table_from(self, fine: Coordinates, window: Window) -> Table:
        """For each tap of a window and each of these rows, the row of ``fine`` that it links.

        Args:
            fine: The set on the fine side.
            window: From ``KernelSpec.window``.
        """

        def build() -> Table:
            self.check_dimension(len(window.size), "the kernel")
            self.check_dimension(fine.dimension, "the other set")
            symmetric = fine is self and window.symmetric
            if symmetric and window.taps == 1:
                return Table.identity(len(self))
            window.check_table(max(len(self), len(fine)))
            start_newest()
            if fine is self and window.is_near and self._has_few_parents:
                neighbours = self._refined(window)
            elif window.tiles and set(window.size) == {2} and fine._halves_into(self):
                halving = fine._distinct_halving()
                return Table.trusted(
                    halving.children_table(), len(fine), invert=halving.parents_table
                )
            else:
                neighbours = fine.index.neighbours(self.distinct_rows, window, symmetric)
            return Table.trusted(neighbours, len(fine), symmetric)

        return self.cached(("_table", window), build, fine)

    def rows_in(self, source: Coordinates) -> RowMap | None:
        """For each of these rows, its row in ``source`` or -1; None if they are the same set."""
        if source is self:
            return None

        def build() -> RowMap:
            self.check_dimension(source.dimension, "the other set")
            return RowMap.trusted(source.index.lookup(self.distinct_rows), len(source), True)

        return self.cached("_rows", build, source)

    def cells_in(self, coarse: Coordinates) -> RowMap | None:
        """For each of these rows, the row of ``coarse`` that contains it, or -1.

        It is None if they are the same set. The coarse stride must be a multiple of this one.
        """
        if coarse is self:
            return None

        def build() -> RowMap:
            self.check_dimension(coarse.dimension, "the coarse set")
            steps, rest = np.divmod(coarse.stride, self.stride)
            if rest.any():
                raise ValueError(f"the stride {coarse.stride} is not a multiple of {self.stride}")
            if self._halves_into(coarse):
                return RowMap.trusted(self._halving[1].parent_rows(), len(coarse))
            return RowMap.trusted(coarse.index.lookup(self.rows // (1, *steps)), len(coarse))

        return self.cached("_cells", build, coarse)

    def check_dimension(self, dimension: int, what: str) -> None:
        """A ValueError that names ``what``, unless this set has that many spatial axes.

        Args:
            dimension: The number of spatial axes, D, from 1 to 4.
            what: The thing that needs that many.
        """
        if dimension != self.dimension:
            raise ValueError(
                f"{what} has dimension {dimension}, but the coordinates have {self.dimension}"
            )

    @cached_property
    def batch_range(self) -> tuple[int, int]:
        """The lowest batch index, and one more than the highest."""
        column = self.rows[:, 0]
        return (int(column.min()), int(column.max()) + 1) if len(self) else (0, 0)

    def batch_size(self) -> int:
        """One more than the highest batch index. A negative index is a ValueError."""
        low, high = self.batch_range
        if low < 0 or high > MAX_BATCHES:
            wrong = low if low < 0 else high - 1
            raise ValueError(f"batch indices must be from 0 to {MAX_BATCHES - 1}, got {wrong}")
        return high

    def batches(self, size: int) -> RowMap:
        """Each row's batch, or -1 if it is not among the first ``size``."""

        def build() -> RowMap:
            column, count = self.rows[:, 0], integer(size, "size", 0, MAX_BATCHES)
            inside = (column >= 0) & (column < count)
            return RowMap.trusted(int32(np.where(inside, column, -1)), count)

        return self.cached(("_batches", size), build)

    def by_batch(self, size: int) -> Segments:
        """The rows of each of the first ``size`` batches."""
        return self.batches(size).readers
