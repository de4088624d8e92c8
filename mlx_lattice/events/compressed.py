"""Stored sparse matrices. Row-major and column-major ones differ by one flag."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, cast

import mlx.core as mx
import numpy as np

from ..core.compat.relations import KernelRelation
from ..core.neighbors import NeighborRelation
from ..core.types import ArrayLike, as_array, host, integer
from ..kernels import (
    FLOATS,
    Array,
    Product,
    ReversedWeights,
    RowMap,
    Segments,
    alias,
    event_product,
    gather_rows,
    int32,
    start_evaluating,
)
from .matrix import BinaryArray, Matrix
from .plasticity import Readers, updated
from .structure import Shape, checked_segments, checked_shape, coo2csr
from .units import Unit, attach, converted, in_unit, split, times

MAX_DENSE_ELEMENTS = 2**32

type Data = Any
"""A number or an array, or a pint quantity around one."""


def check_dense_size(shape: Shape) -> None:
    if math.prod(shape) > MAX_DENSE_ELEMENTS:
        raise ValueError(f"a dense {shape} matrix is over the limit of 2^32 elements")


def _elementwise(
    op: Callable[[Any, Any], Any], reflected: bool = False
) -> Callable[[Any, Any], Any]:
    def apply(self: Compressed, other: Any) -> Compressed:
        other, unit = (other, other.unit) if isinstance(other, Matrix) else split(other)
        values, units = self._at_entries(other), (self.unit, unit)[:: -1 if reflected else 1]
        if op is operator.mul or op is operator.truediv:
            unit = times(
                units[0], units[1] if units[1] is None or op is operator.mul else units[1] ** -1
            )
        else:
            values, unit = converted(values, unit, self.unit), self.unit
        matrix = self._holding(op(values, self._data) if reflected else op(self._data, values))
        matrix.unit = unit
        return matrix

    return apply


def _placed(values: mx.array, at: tuple[mx.array, mx.array], shape: tuple[int, ...]) -> mx.array:
    """Integers summed into a matrix by gathers alone, since a GPU scatters no 8-byte type."""
    cells = np.ravel_multi_index(tuple(map(np.asarray, at)), shape)
    distinct, counts = np.unique(cells, return_counts=True)
    running = mx.cumsum(values[int32(np.argsort(cells))])[int32(np.cumsum(counts) - 1)]
    running = mx.pad(running, (2, 0))
    slots = np.zeros(shape, np.int32)
    slots.flat[distinct] = np.arange(1, len(distinct) + 1)
    return (running[1:] - running[:-1])[int32(slots)]


class Compressed(Matrix):
    """``data`` has one value per entry, or a single value for all, which is never expanded.

    ``+ - * / %`` act on the stored values, with a scalar, a dense matrix of the same shape, or a
    matrix of the same structure.
    """

    _by_rows: ClassVar[bool]
    _segments: Segments
    _data: mx.array
    _reversed: ReversedWeights | None

    def __init__(self, arrays: tuple[Data, ArrayLike, ArrayLike], *, shape: Sequence[int]) -> None:
        if not isinstance(arrays, Sequence) or len(arrays) != 3:
            raise ValueError(f"{type(self).__name__} takes (data, indices, indptr)")
        self.shape = checked_shape(shape)
        self._segments = checked_segments(arrays[2], arrays[1], *self._oriented(self.shape))
        data, self.unit = split(arrays[0])
        self._hold(self._checked(data))

    def _hold(self, data: mx.array, patience: int = 0) -> None:
        self._data, self._reversed, self._readers = data, ReversedWeights(patience), Readers()

    @classmethod
    def _oriented[T](cls, pair: tuple[T, T]) -> tuple[T, T]:
        """(row, column) as (segment, index), or back."""
        return pair if cls._by_rows else (pair[1], pair[0])

    @classmethod
    def _of(cls, data: Data, segments: Segments, unit: Unit = None) -> Self:
        matrix = cls.__new__(cls)
        matrix.shape, matrix._segments = cls._oriented((segments.count, segments.sources)), segments
        data, matrix.unit = in_unit(data, unit)
        matrix._hold(Compressed._checked(matrix, data))
        return matrix

    def _checked(self, data: Data) -> mx.array:
        given = data if isinstance(data, mx.array) else np.atleast_1d(data)
        values = alias(as_array(given, "data"))
        if values.dtype == mx.complex64 or not (values.size == 1 or values.shape == (self.nse,)):
            raise ValueError(
                f"data must be one real value, or one for each of {self.nse} entries, got "
                f"{values.shape}"
            )
        return values if values.ndim == 1 else values.reshape(1)

    def _holding(self, data: mx.array) -> Self:
        matrix = object.__new__(type(self))
        vars(matrix).update(vars(self))
        matrix._hold(data, ReversedWeights.PATIENCE)
        return matrix

    @property
    def data(self) -> Any:
        """The stored values, with their unit if they have one."""
        return attach(alias(self._data), self.unit)

    def _arguments(self) -> dict[str, Any]:
        arrays = self._data, self._segments.indices, self._segments.offsets
        return {"arrays": arrays, "shape": self.shape}

    def parameters(self) -> dict[str, mx.array]:
        """``data`` as ``weight``, without its unit."""
        return {"weight": split(self.data)[0]}

    @property
    def indices(self) -> mx.array:
        """Each entry's column, or in a matrix that is stored by columns, its row."""
        return int32(np.asarray(self._segments.indices))

    @property
    def indptr(self) -> mx.array:
        """Where the entries of each stored row or column start, and then where the last ends."""
        return int32(np.asarray(self._segments.offsets))

    @property
    def nse(self) -> int:
        """The number of stored entries."""
        return self._segments.edges

    @property
    def dtype(self) -> mx.Dtype:
        """That of the stored values."""
        return self._data.dtype

    def __repr__(self) -> str:
        dtype = str(self.dtype).removeprefix("mlx.core.")
        unit = "" if self.unit is None else f", unit={self.unit}"
        return f"{type(self).__name__}(shape={self.shape}, nse={self.nse}, dtype={dtype}{unit})"

    def with_data(self, data: Data) -> Self:
        """Other values on the same structure, which is shared along with its transposition.

        Args:
            data: Shaped like ``self.data``, or one value for all. A quantity is converted to the
                matrix's unit, and plain numbers are taken to be in it.
        """
        data, unit = in_unit(data, self.unit)
        matrix = self._holding(self._checked(data))
        matrix.unit = unit
        return matrix

    def _updated(self, by_segment: bool, spikes: Any, trace: Any, *bounds: Any) -> Self:
        held = self._data, self.unit, self._segments, by_segment, self._readers
        return self._holding(updated(*held, spikes, trace, (bounds[0], bounds[1])))

    def update_on_pre(
        self, pre_spike: Any, post_trace: Any, w_min: Any = None, w_max: Any = None
    ) -> Self:
        """A new matrix, in which the entries of each row that fired gain their column's trace.

        The other entries are left alone, even if they lie outside the bounds. On the CPU the cost
        follows the entries that change, if nothing else holds this matrix or its ``data`` by the
        time of evaluation. Otherwise, and on a GPU, the weights are copied once.

        Args:
            pre_spike: ``(rows,)`` events. They carry no gradient.
            post_trace: ``(columns,)`` values, in a unit like the matrix's.
            w_min: The least that a changed entry may become.
            w_max: The most that a changed entry may become.
        """
        return self._updated(self._by_rows, pre_spike, post_trace, w_min, w_max)

    def update_on_post(
        self, pre_trace: Any, post_spike: Any, w_min: Any = None, w_max: Any = None
    ) -> Self:
        """A new matrix, in which the entries of each column that fired gain their row's trace.

        Args:
            pre_trace: ``(rows,)`` values, in a unit like the matrix's.
            post_spike: ``(columns,)`` events.
            w_min: As for ``update_on_pre``, and so are ``w_max`` and the cost.
        """
        return self._updated(not self._by_rows, post_spike, pre_trace, w_min, w_max)

    def transpose(self) -> Compressed:
        """The transposed matrix, which shares all storage."""
        matrix: Any = object.__new__(
            _TRANSPOSED[next(k for k in type(self).__mro__ if k in _TRANSPOSED)]
        )
        vars(matrix).update(vars(self), shape=self.shape[::-1])
        return cast(Compressed, matrix)

    def _picked(self, entries: RowMap) -> mx.array:
        if self._data.size == 1 and self.nse != 1:
            return self._data
        return gather_rows(self._data[:, None], entries).reshape(-1)

    def _as[M: Compressed](self, kind: type[M]) -> M:
        if kind._by_rows == self._by_rows:
            return kind._of(self._data, self._segments, self.unit)
        reverse, order = self._segments.reversal
        return kind._of(self._picked(order), reverse, self.unit)

    def tocsr(self) -> CSR:
        """The same matrix, stored by rows."""
        return self._as(CSR)

    def tocsc(self) -> CSC:
        """The same matrix, stored by columns."""
        return self._as(CSC)

    def _positions(self) -> tuple[mx.array, mx.array]:
        return self._oriented((int32(self._segments.owners()), self._segments.indices))

    def todense(self) -> Any:
        """The dense matrix, in which repeated entries add up."""
        return attach(self._dense(), self.unit)

    def _dense(self) -> mx.array:
        check_dense_size(self.shape)
        wide = mx.float32 if self.dtype in FLOATS else self.dtype
        dense = mx.zeros(self.shape, wide)
        values = mx.broadcast_to(self._data.astype(wide), (self.nse,))
        if self.nse and mx.issubdtype(wide, mx.integer) and wide.size == 8:
            return _placed(values, self._positions(), self.shape)
        return (dense.at[self._positions()].add(values) if self.nse else dense).astype(self.dtype)

    def to_scipy(self) -> Any:
        """A SciPy ``csr_array`` or ``csc_array``. Half types become float32, and a unit is lost."""
        from scipy import sparse

        data = self._data.astype(mx.float32) if self.dtype in FLOATS else self._data
        arrays = (
            np.broadcast_to(host(data, "data"), self.nse),
            self._segments.indices,
            self._segments.offsets,
        )
        kind = sparse.csr_array if self._by_rows else sparse.csc_array
        return kind(tuple(np.array(array) for array in arrays), shape=self.shape)

    def __getitem__(self, rows: Any) -> Any:
        """An int gives that row as a dense vector; a slice or a list gives a ``CSR``."""
        count = self.shape[0]
        if isinstance(rows, slice):
            wanted: Array = np.arange(*rows.indices(count))
        else:
            wanted = host(rows, "rows")
            if (
                isinstance(rows, tuple)
                or wanted.ndim > 1
                or (wanted.size and wanted.dtype.kind not in "iu")
            ):
                raise ValueError(
                    f"rows are selected by an int, a slice or a list of ints, got {rows!r}"
                )
            if ((wanted < -count) | (wanted >= count)).any():
                raise IndexError(f"row {rows} is out of range for {count} rows")
        source, listed = self.tocsr(), wanted.reshape(-1).astype(np.int64) % max(count, 1)
        starts, lengths = (
            np.asarray(a)[listed].astype(np.int64)
            for a in (source._segments.offsets, source._segments.lengths)
        )
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        entries = np.repeat(starts - offsets[:-1], lengths) + np.arange(
            integer(offsets[-1], "the entries")
        )
        segments = Segments.trusted(
            int32(offsets), int32(np.asarray(source._segments.indices)[entries]), self.shape[1]
        )
        selected = CSR._of(
            source._picked(RowMap.trusted(int32(entries), self.nse)), segments, self.unit
        )
        return selected if wanted.ndim else selected.todense()[0]

    def _multiply(self, x: mx.array, binary: bool, on_left: bool) -> mx.array:
        weights = self._data if self.dtype in FLOATS else self._data.astype(mx.float32)
        y = event_product(
            weights,
            x,
            Product(
                self._segments,
                on_left == self._by_rows,
                binary,
                on_left and x.ndim == 2,
                self._reversed,
            ),
        )
        if weights.size > 1:
            self._readers.add(y, weights)
        return y

    def _at_entries(self, other: Any) -> Any:
        if isinstance(other, Compressed):
            mine, theirs = self._segments, other._segments
            alike = (self._by_rows, self.shape) == (other._by_rows, other.shape) and (
                mine is theirs
                or all(
                    np.array_equal(a, b)
                    for a, b in ((mine.offsets, theirs.offsets), (mine.indices, theirs.indices))
                )
            )
            if not alike:
                raise ValueError("elementwise arithmetic needs two matrices of the same structure")
            return other._data
        if isinstance(other, numbers.Real):
            return other.item() if isinstance(other, np.generic) else other
        if isinstance(other, Matrix | BinaryArray):
            raise ValueError(
                f"cannot combine a {type(self).__name__} with a {type(other).__name__}"
            )
        dense = as_array(other, "the operand")
        if dense.size == 1:
            return dense.reshape(1)
        if dense.shape != self.shape:
            raise ValueError(
                f"expected a scalar or a matrix of shape {self.shape}, got {dense.shape}"
            )
        return dense[self._positions()] if self.nse else mx.zeros(0, dense.dtype)

    __add__, __radd__ = _elementwise(operator.add), _elementwise(operator.add, True)
    __sub__, __rsub__ = _elementwise(operator.sub), _elementwise(operator.sub, True)
    __mul__, __rmul__ = _elementwise(operator.mul), _elementwise(operator.mul, True)
    __truediv__, __rtruediv__ = _elementwise(operator.truediv), _elementwise(operator.truediv, True)
    __mod__, __rmod__ = _elementwise(operator.mod), _elementwise(operator.mod, True)

    def __neg__(self) -> Self:
        return self._holding(-self._data)

    def __abs__(self) -> Self:
        return self._holding(mx.abs(self._data))


class _General(Compressed):
    @classmethod
    def from_coo(
        cls, data: Data, rows: ArrayLike, cols: ArrayLike, *, shape: Sequence[int]
    ) -> Self:
        """From each entry's row and column. Repeated entries are kept, and add up.

        Args:
            data: One value for each entry, or one for all.
            rows: Each entry's row.
            cols: Each entry's column.
            shape: The matrix's rows and columns.
        """
        size = checked_shape(shape)
        offsets, indices, order = coo2csr(rows, cols, shape=size)
        unsorted = CSR._of(data, Segments.trusted(offsets, indices, size[1]))
        matrix = unsorted._holding(unsorted._picked(RowMap.trusted(order, order.size, True)))._as(
            cls
        )
        if start_evaluating(matrix._data):
            mx.eval(matrix._data)  # so that other threads may use it
        return matrix

    @classmethod
    def fromdense(cls, dense: ArrayLike) -> Self:
        """The non-zero entries of a matrix."""
        dense, unit = split(dense)
        matrix = as_array(dense, "dense")
        if matrix.ndim != 2:
            raise ValueError(f"dense must be a matrix, got shape {matrix.shape}")
        rows, cols = np.nonzero(host(matrix, "dense"))
        data = matrix[int32(rows), int32(cols)] if len(rows) else mx.zeros(0, matrix.dtype)
        return cls.from_coo(attach(data, unit), rows, cols, shape=matrix.shape)

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        """From a SciPy sparse array or matrix in any format."""
        if not hasattr(matrix, "tocsr"):
            raise ValueError(f"expected a SciPy sparse matrix, got {type(matrix).__name__}")
        stored = matrix.tocsr() if cls._by_rows else matrix.tocsc()
        return cls((stored.data, stored.indices, stored.indptr), shape=stored.shape)

    @classmethod
    def from_relation(cls, relation: KernelRelation | NeighborRelation, data: Data = 1.0) -> Self:
        """A row per output or query and a column per input, with one value or one per edge.

        Args:
            relation: A ``KernelRelation`` or a ``NeighborRelation``.
            data: One value for each entry, or one for all.
        """
        if isinstance(relation, KernelRelation):
            shape = relation.n_out_capacity, relation.n_in_capacity
            return cls.from_coo(data, relation.edges.out_rows, relation.edges.in_rows, shape=shape)
        if not isinstance(relation, NeighborRelation) or None in (
            relation.n_query_capacity,
            relation.n_source_capacity,
        ):
            raise ValueError(
                "expected a KernelRelation, or a NeighborRelation that knows its capacities"
            )
        edges, count = relation.edges, integer(relation.edge_count, "the edge count")
        shape = relation.n_query_capacity or 0, relation.n_source_capacity or 0
        return cls.from_coo(data, edges.query_rows[:count], edges.source_rows[:count], shape=shape)


class CSR(_General):
    """``CSR((data, indices, indptr), shape=...)``: compressed rows.

    Args:
        arrays: The tuple shown above. ``data`` has one value for each entry or one for all, and may
            have a unit.
        shape: The matrix's rows and columns.
    """

    _by_rows = True


class CSC(_General):
    """``CSC((data, indices, indptr), shape=...)``: compressed columns.

    Args:
        arrays: The tuple shown above. ``data`` has one value for each entry or one for all, and may
            have a unit.
        shape: The matrix's rows and columns.
    """

    _by_rows = False


class _Fixed(Compressed):
    def __init__(self, arrays: tuple[Data, ArrayLike], *, shape: Sequence[int]) -> None:
        if not isinstance(arrays, Sequence) or len(arrays) != 2:
            raise ValueError(f"{type(self).__name__} takes (data, indices)")
        table, (count, _) = host(arrays[1], "indices"), self._oriented(checked_shape(shape))
        if table.ndim != 2 or len(table) != count:
            raise ValueError(f"indices must have shape ({count}, connections), got {table.shape}")
        super().__init__(
            (arrays[0], table.reshape(-1), np.arange(count + 1) * table.shape[1]), shape=shape
        )

    def _arguments(self) -> dict[str, Any]:
        return {"arrays": (self._data, self.indices), "shape": self.shape}

    @property
    def num_conn(self) -> int:
        """The connections of each row or column."""
        return self.nse // max(self._segments.count, 1)

    def _checked(self, data: Data) -> mx.array:
        values = as_array(data, "data")
        table = (
            values.ndim == 2 and values.shape[0] == self._segments.count and values.size == self.nse
        )
        return super()._checked(values.reshape(-1) if table else values)

    @property
    def data(self) -> Any:
        """The values, shaped like ``indices``, or the one that all share."""
        if self._data.size == 1 and self.nse != 1:
            return super().data
        return attach(self._data.reshape(self._segments.count, self.num_conn), self.unit)

    @property
    def indices(self) -> mx.array:
        """The connections of each row or column, as one table."""
        return super().indices.reshape(self._segments.count, self.num_conn)


class FixedNumPerPre(_Fixed):
    """``FixedNumPerPre((data, indices), shape=...)``: row i has the columns ``indices[i]``.

    Args:
        arrays: The tuple shown above. ``data`` has one value for each entry or one for all, and may
            have a unit.
        shape: The matrix's rows and columns.
    """

    _by_rows = True


class FixedNumPerPost(_Fixed):
    """``FixedNumPerPost((data, indices), shape=...)``: column j has the rows ``indices[j]``.

    Args:
        arrays: The tuple shown above. ``data`` has one value for each entry or one for all, and may
            have a unit.
        shape: The matrix's rows and columns.
    """

    _by_rows = False


_TRANSPOSED: dict[type, type[Compressed]] = {
    CSR: CSC,
    CSC: CSR,
    FixedNumPerPre: FixedNumPerPost,
    FixedNumPerPost: FixedNumPerPre,
}
