"""Coordinate sets: the immutable rows of a tensor, and all geometry that follows from them."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import numpy as np

from ..kernels import Array, RowMap, Segments, Table, int32, native
from .types import ArrayLike, Count, Triple, active, count_array, host_coords
from .window import Window, coarser, finer

if TYPE_CHECKING:
    from .manager import CoordinateManager

MAX_BATCHES = 2**24
MAX_GENERATED_ROWS = 2**29

_KEPT_GENERATIONS = 16

_ids = itertools.count()


@dataclass(frozen=True)
class CoordinateMapKey:
    """A hashable handle on a coordinate set, which it keeps alive."""

    id: int
    stride: Triple
    manager_id: int
    _sites: Sites | None = field(default=None, compare=False, repr=False)


class Sites:
    """A coordinate set. It owns its hash index, its strided children and its tables.

    ``rows`` is private to the set, so nothing that a caller does to an array can change it. The
    first ``count`` rows exist and the rest is padding.
    """

    def __init__(
        self, manager: CoordinateManager, rows: Array, stride: Triple, count: int | None = None
    ) -> None:
        self.id = next(_ids)
        self.manager = manager
        self.stride = stride
        self._generation = 0
        self.padded_rows = rows
        self.capacity = len(rows)
        self.count = self.capacity if count is None else count
        self.rows = rows[: self.count]
        self._handles: dict[str, tuple[mx.array, mx.array]] = {}
        self._own: dict[Hashable, Any] = {}
        self._shared: weakref.WeakKeyDictionary[Sites, dict[Hashable, Any]]
        self._shared = weakref.WeakKeyDictionary()
        manager._sets[self.id] = self

    @classmethod
    def copy_of(
        cls, manager: CoordinateManager, coords: ArrayLike, stride: Triple, count: Count | None
    ) -> Sites:
        rows = host_coords(coords).copy()
        sites = cls(manager, rows, stride, active(count, len(rows)))
        if isinstance(coords, mx.array) and coords.dtype in (mx.int32, mx.int64):
            sites._handles["coords"] = coords, native.alias(coords)
        if isinstance(count, mx.array) and (count.shape, count.dtype) == ((1,), mx.int32):
            sites._handles["count"] = count, native.alias(count)
        return sites

    @classmethod
    def from_index(cls, manager: CoordinateManager, index: Any, stride: Triple) -> Sites:
        sites = cls(manager, index.coords(), stride)
        sites.index = index
        return sites

    def __deepcopy__(self, memo: dict[int, Any]) -> Sites:
        return self

    @property
    def key(self) -> CoordinateMapKey:
        key: CoordinateMapKey | None = self._own["key"]() if "key" in self._own else None
        if key is None:
            key = CoordinateMapKey(self.id, self.stride, self.manager.id, self)
            self._own["key"] = weakref.ref(key)
        return key

    def _handle(self, name: str, make: Callable[[], mx.array]) -> mx.array:
        """The same array every time, unless the caller has since assigned to it."""
        shown, original = self._handles.get(name, (None, None))
        if shown is None or native.value_id(shown) != native.value_id(original):
            shown = make()
            self._handles[name] = shown, native.alias(shown)
        return shown

    @property
    def coords(self) -> mx.array:
        return self._handle("coords", lambda: mx.array(self.padded_rows))

    @property
    def active_rows(self) -> mx.array:
        return self._handle("count", lambda: count_array(self.count))

    def shows(self, coords: Any) -> bool:
        """Whether ``coords`` is this set's own array, and still holds its rows."""
        return self._handles.get("coords", (None,))[0] is coords and np.array_equal(
            host_coords(coords), self.padded_rows
        )

    @cached_property
    def index(self) -> Any:
        """The hash index. Building it is where repeated coordinates are found."""
        index, rows = native.index_rows(self.rows)
        if len(index) < self.count:
            repeat = int(np.argmax(np.asarray(rows) != np.arange(self.count)))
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

    def cached[T](self, key: Hashable, build: Callable[[], T], other: Sites | None = None) -> T:
        """Build once, and keep while this set and ``other`` live. The value must hold neither."""
        store = self._own if other is None else self._shared.setdefault(other, {})
        value: T = store[key] if key in store else store.setdefault(key, build())
        return value

    def _child(self, key: Hashable, build: Callable[[], Sites]) -> Sites:
        """Kept with this set, unless an iterated model would so keep its whole history."""
        kept = self._own.get(key)
        child: Sites | None = kept() if isinstance(kept, weakref.ref) else kept
        if child is None:
            child = build()
            child._generation = self._generation + 1
            self._own[key] = child if self._generation < _KEPT_GENERATIONS else weakref.ref(child)
        return child

    def subset(self, rows: Array) -> Sites:
        return Sites(self.manager, self.rows.take(rows, axis=0), self.stride)

    def parents(self, by: Triple) -> Sites:
        """The distinct ``floor(c / by)``, in first-seen order."""
        if by == (1, 1, 1):
            return self

        def build() -> Sites:
            index, _ = native.index_parents(self.rows, by)
            return Sites.from_index(self.manager, index, coarser(self.stride, by))

        return self._child(("parents", by), build)

    def reach(self, window: Window, *, to_fine: bool) -> Sites:
        """Every finer or coarser site that the window links to one of these."""
        if window.taps == 1 and window.symmetric:
            return self

        def build() -> Sites:
            stride = (finer if to_fine else coarser)(self.stride, window.stride)
            if self.count * window.taps > MAX_GENERATED_ROWS:
                raise ValueError(
                    f"{self.count} rows times {window.taps} taps is over the limit of 2^29 "
                    "generated rows; prune the input or pass target coordinates"
                )
            index = native.index_reach(self.rows, window, to_fine)
            window.check_table(len(index))
            return Sites.from_index(self.manager, index, stride)

        return self._child(("reach", window, to_fine), build)

    def table_from(self, fine: Sites, window: Window) -> Table:
        """For each of these rows and each tap, the row of ``fine`` that the window links it to."""
        symmetric = fine is self and window.symmetric
        if symmetric and window.taps == 1:
            return Table.identity(self.count)

        def build() -> Table:
            window.check_table(max(self.count, fine.count))
            neighbours = fine.index.neighbours(self.distinct_rows, window, symmetric)
            return Table(neighbours, fine.count, symmetric)

        return self.cached(("table", window), build, fine)

    def rows_in(self, source: Sites) -> RowMap | None:
        """For each of these rows, its row in ``source`` or -1; None if they are the same set."""
        if source is self:
            return None

        def build() -> RowMap:
            return RowMap(source.index.lookup(self.distinct_rows), source.count, distinct=True)

        return self.cached("rows", build, source)

    @cached_property
    def batch_range(self) -> tuple[int, int]:
        """The lowest batch index, and one more than the highest."""
        column = self.rows[:, 0]
        return (int(column.min()), int(column.max()) + 1) if self.count else (0, 0)

    def batch_size(self) -> int:
        low, high = self.batch_range
        if low < 0 or high > MAX_BATCHES:
            wrong = low if low < 0 else high - 1
            raise ValueError(f"batch indices must be from 0 to {MAX_BATCHES - 1}, got {wrong}")
        return high

    def batches(self, size: int) -> RowMap:
        """Each row's batch, or -1 if it is not among the first ``size``."""

        def build() -> RowMap:
            column = self.rows[:, 0]
            return RowMap(int32(np.where((column >= 0) & (column < size), column, -1)), size)

        return self.cached(("batches", size), build)

    def by_batch(self, size: int) -> Segments:
        return self.batches(size).readers
