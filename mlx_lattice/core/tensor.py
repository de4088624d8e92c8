"""The sparse tensor, and its elementwise arithmetic."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ..kernels import (
    FLOATS,
    RowMap,
    alias,
    gather_rows,
    int32,
    join_rows,
    known_same,
    note_pending,
    split_rows,
)
from .compat import manager, padding
from .compat.manager import CoordinateManager, CoordinateMapKey
from .compat.tensor import PublishedMembers, SparseTensorComponents
from .coordinates import MAX_BATCHES, Coordinates
from .joins import join_coordinates
from .records import Join, Scaling, Value, emit
from .types import (
    ArrayLike,
    Axes,
    AxesLike,
    Count,
    as_array,
    as_matrix,
    check_fill,
    choice,
    host_integers,
    integer,
    per_axis,
)

__all__ = ["SparseTensor", "SparseTensorComponents", "sparse_binary"]

ARITHMETIC_OPS = ("add", "sub", "mul", "div", "maximum", "minimum")
INTEGER_OPS = ("and", "or", "shl", "shr")

type Operand = SparseTensor | ArrayLike | float


class SparseTensor(PublishedMembers):
    """A matrix of features whose rows lie at distinct integer coordinates.

    ``+`` and ``-`` take an outer join, ``*`` and ``/`` an inner one; ``&`` multiplies too. The
    other operand of ``+ - * /`` may also be a scalar or one value per channel. MLX cannot see
    inside a tensor: use ``mlx_lattice.eval``, ``mlx_lattice.compile`` and ``nn.checkpoint`` in
    place of MLX's own.

    Args:
        coords: ``(N, 1 + dimension)`` integers, each a batch index and then a position, or a
            ``Coordinates`` to share. Batches may be interleaved.
        feats: ``(N, C)`` features.
        stride: How many cells of the finest grid one cell spans, on each axis or on all.
        dimension: The number of spatial axes, from 1 to 4.
        batch_counts: The rows of each batch. It is only needed to declare empty ones at the end.
        active_rows: How many rows exist. The rest are padding, which never reaches a result.
        coord_manager: The manager that is to own the coordinate set.
        coord_key: A key of that manager, whose set the tensor then shares.
    """

    __slots__ = ("__weakref__", "_batches", "_shown", "_stored")
    __array_ufunc__ = None  # so that NumPy leaves `array * tensor` to __rmul__

    _stored: mx.array  # private, since an MLX array can be assigned to; it may hold padding
    _shown: mx.array  # the handle on it that callers get
    _batches: int  # declared; the batch column may call for more

    def __init__(
        self,
        coords: ArrayLike | Coordinates,
        feats: ArrayLike,
        stride: AxesLike = 1,
        *,
        dimension: int = 3,
        coord_key: CoordinateMapKey | None = None,
        coord_manager: CoordinateManager | None = None,
        batch_counts: Sequence[int] | None = None,
        active_rows: Count | None = None,
    ) -> None:
        if isinstance(coords, Coordinates):
            coordinates, given = coords, (coord_key, coord_manager, active_rows)
            steps = per_axis(stride, "stride", 1, coords.dimension)
            if any(v is not None for v in given) or (max(steps) > 1 and steps != coords.stride):
                raise ValueError("a Coordinates brings its own stride, manager, key and row count")
            if dimension != 3:
                coords.check_dimension(dimension, "the tensor")
        elif coord_key is None:
            steps = per_axis(stride, "stride", 1, dimension)
            coordinates = manager.register(coord_manager, coords, steps, active_rows)
        else:
            coordinates = manager.keyed(coord_key, coord_manager, coords, stride, active_rows)
        rows = len(coordinates) if coordinates is coords else padding.capacity(coordinates)
        batches = 0 if batch_counts is None else _declared_batches(batch_counts, coordinates)
        self._hold(coordinates, _one_per_row(feats, rows), batches)

    def _hold(self, coordinates: Coordinates, feats: mx.array, batches: int) -> None:
        self._coordinates, self._batches = coordinates, batches
        self._shown, self._stored = feats, alias(feats)
        note_pending(self._stored)

    @classmethod
    def on(cls, coordinates: Coordinates, values: ArrayLike, batch_size: int = 0) -> SparseTensor:
        """A tensor of ``(len(coordinates), C)`` values, with at least ``batch_size`` batches.

        Args:
            coordinates: The rows.
            values: Their features.
            batch_size: Declares empty batches at the end.
        """
        tensor, batches = object.__new__(cls), integer(batch_size, "batch_size", 0, MAX_BATCHES)
        tensor._hold(coordinates, _one_per_row(values, len(coordinates)), batches)
        return tensor

    def with_values(self, values: ArrayLike) -> SparseTensor:
        """The same coordinates and batches, with other ``(len(coordinates), C')`` values."""
        return self._sibling(_one_per_row(values, len(self._coordinates)))

    def _sibling(self, feats: mx.array) -> SparseTensor:
        tensor = object.__new__(SparseTensor)
        tensor._hold(self._coordinates, feats, self._batches)
        return tensor

    def moved_to(
        self, coordinates: Coordinates, values: ArrayLike, *others: SparseTensor
    ) -> SparseTensor:
        """An op's result on other coordinates, with every batch of this tensor and of ``others``.

        ``values`` is ``(len(coordinates), C')``.

        Args:
            coordinates: The rows.
            values: Their features.
            others: The op's other inputs.
        """
        if not isinstance(coordinates, Coordinates):
            raise ValueError(f"expected Coordinates, got {type(coordinates).__name__}")
        batches = max(
            x._batches if x._coordinates is coordinates else x._batch_bound()
            for x in (self, *others)
        )
        return SparseTensor.on(coordinates, values, batches)

    def _batch_bound(self) -> int:
        return max(self._batches, min(self._coordinates.batch_range[1], MAX_BATCHES))

    def _handle(self) -> mx.array:
        if not known_same(self._shown, self._stored):
            self._shown = alias(self._stored)
        return self._shown

    @property
    def coordinates(self) -> Coordinates:
        """The coordinate set, which has no padding."""
        return self._coordinates

    @property
    def values(self) -> mx.array:
        """The ``(len(coordinates), C)`` features, without padding."""
        count = len(self._coordinates.rows)
        return self._handle() if self._stored.shape[0] == count else self._stored[:count]

    @property
    def feats(self) -> mx.array:
        """The ``(capacity, C)`` features: ``values``, and then any padding.

        Assigning to this array does not change the tensor: use ``replace``.
        """
        return padding.padded(self._handle(), self._coordinates)

    @property
    def declared_batches(self) -> int:
        """The batches that were declared or inherited. The rows themselves may need more."""
        return self._batches

    @property
    def stride(self) -> Axes:
        """How many cells of the finest grid one cell spans, on each axis."""
        return self._coordinates.stride

    @property
    def dimension(self) -> int:
        """The number of spatial axes."""
        return self._coordinates.dimension

    @property
    def channels(self) -> int:
        """The number of features in a row."""
        return self._stored.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of ``feats``."""
        return self.capacity, self.channels

    @property
    def dtype(self) -> mx.Dtype:
        """The type of the features."""
        return self._stored.dtype

    @property
    def batch_size(self) -> int:
        """The number of batches, empty ones included."""
        return max(self._batches, self._coordinates.batch_size())

    @property
    def batch_counts(self) -> tuple[int, ...]:
        """The rows that exist in each batch."""
        return tuple(np.asarray(self._coordinates.by_batch(self.batch_size).lengths).tolist())

    def _per_batch(self, per_row: Any) -> list[Any]:
        groups = self._coordinates.by_batch(self.batch_size)
        return np.split(per_row[np.asarray(groups.indices)], np.asarray(groups.offsets))[1:-1]

    @property
    def batch_rows(self) -> tuple[mx.array, ...]:
        """The row numbers of each batch."""
        return tuple(map(int32, self._per_batch(np.arange(len(self._coordinates)))))

    @property
    def decomposed_coordinates(self) -> tuple[mx.array, ...]:
        """Each batch's ``(n, dimension)`` coordinates."""
        return tuple(map(mx.array, self._per_batch(self._coordinates.rows[:, 1:])))

    @property
    def decomposed_features(self) -> tuple[mx.array, ...]:
        """Each batch's ``(n, C)`` features."""
        groups = self._coordinates.by_batch(self.batch_size)
        by_batch = gather_rows(self.values, RowMap.trusted(groups.indices, groups.sources, True))
        return tuple(split_rows(by_batch, np.asarray(groups.offsets).tolist()))

    @property
    def decomposed_coordinates_and_features(
        self,
    ) -> tuple[tuple[mx.array, ...], tuple[mx.array, ...]]:
        """``decomposed_coordinates`` and ``decomposed_features``."""
        return self.decomposed_coordinates, self.decomposed_features

    def astype(self, dtype: mx.Dtype) -> SparseTensor:
        """The same tensor with features of another type."""
        return self._sibling(self._stored.astype(dtype))

    def replace(
        self,
        *,
        coords: ArrayLike | None = None,
        feats: ArrayLike | None = None,
        stride: AxesLike | None = None,
    ) -> SparseTensor:
        """New features alone keep the coordinate set; new coordinates or stride start afresh.

        Every row then counts, any padding too.

        Args:
            coords: ``(N, 1 + D)`` integers: the batch, then the spatial axes.
            feats: ``(N, C)`` features.
            stride: Of the tensor: how many finest cells one of its cells spans.
        """
        feats, dimension = self.feats if feats is None else feats, self.dimension
        stride = self.stride if stride is None else per_axis(stride, "stride", 1, dimension)
        same_rows = coords is None or manager.is_array_of(coords, self._coordinates)
        if stride == self.stride and same_rows:
            return self._sibling(_one_per_row(feats, self.capacity))
        coords, owner = self.coords if coords is None else coords, self.coord_manager
        return SparseTensor(coords, feats, stride, dimension=dimension, coord_manager=owner)

    def same_coords(self, other: SparseTensor) -> bool:
        """Whether the two share one coordinate set. Contents are not compared."""
        return self._coordinates is sparse(other, "other")._coordinates

    def reuse_coords_from(self, other: SparseTensor) -> SparseTensor:
        """These features under the metadata of ``other``, which must share the coordinate set."""
        if not self.same_coords(other):
            raise ValueError("the tensors do not share coordinates; use ops.reindex_sparse")
        return other._sibling(self._handle())

    def export_components(self) -> SparseTensorComponents:
        """The arrays and numbers from which ``from_components`` makes this tensor again."""
        padded = len(self._coordinates) < self.capacity and not self._batches
        low, high = self._coordinates.batch_range
        counts = None if padded or low < 0 or high > MAX_BATCHES else self.batch_counts
        return SparseTensorComponents(
            self.coords, self.feats, self.active_rows, self.stride, counts
        )

    @classmethod
    def from_components(
        cls, components: SparseTensorComponents, *, coord_manager: CoordinateManager | None = None
    ) -> SparseTensor:
        """The tensor that ``export_components`` describes, in a new or the given manager.

        Args:
            components: From ``export_components``.
            coord_manager: The manager to register it in.
        """
        return cls(
            components.coords,
            components.feats,
            components.stride,
            dimension=np.size(components.stride) if np.ndim(components.stride) else 3,
            coord_manager=coord_manager,
            batch_counts=components.batch_counts,
            active_rows=components.active_rows,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_components, (self.export_components(),)

    def __repr__(self) -> str:
        count = len(self._coordinates)
        spare = f", capacity={self.capacity}" if count < self.capacity else ""
        return (
            f"SparseTensor(rows={count}{spare}, channels={self.channels}, "
            f"batches={self._batch_bound()}, stride={self.stride}, "
            f"dtype={str(self.dtype).removeprefix('mlx.core.')})"
        )

    def _apply(self, op: str, other: Operand, join: str, reflected: bool = False) -> SparseTensor:
        if isinstance(other, SparseTensor):
            return sparse_binary(self, other, op, join=join)
        if not isinstance(other, numbers.Real | mx.array | np.ndarray | list | tuple):
            raise TypeError(f"cannot combine a SparseTensor with {type(other).__name__}")
        return dense_binary(self, other, op, reflected)

    def __add__(self, other: Operand) -> SparseTensor:
        return self._apply("add", other, "outer")

    def __sub__(self, other: Operand) -> SparseTensor:
        return self._apply("sub", other, "outer")

    def __mul__(self, other: Operand) -> SparseTensor:
        return self._apply("mul", other, "inner")

    def __truediv__(self, other: Operand) -> SparseTensor:
        return self._apply("div", other, "inner")

    def __rsub__(self, other: Operand) -> SparseTensor:
        return self._apply("sub", other, "outer", reflected=True)

    def __rtruediv__(self, other: Operand) -> SparseTensor:
        return self._apply("div", other, "inner", reflected=True)

    def __and__(self, other: SparseTensor) -> SparseTensor:
        return sparse_binary(self, other, "mul", join="inner")

    def __neg__(self) -> SparseTensor:
        return self * -1

    __radd__ = __add__
    __rmul__ = __mul__


def sparse(value: Any, name: str = "x") -> SparseTensor:
    if not isinstance(value, SparseTensor):
        raise ValueError(f"{name} must be a SparseTensor, got {type(value).__name__}")
    return value


def coordinates_of(value: Any, name: str = "x") -> Coordinates:
    """A coordinate set, or that of a tensor."""
    return value if isinstance(value, Coordinates) else sparse(value, name).coordinates


def value_of(x: SparseTensor | mx.array) -> Value:
    """A tensor or a matrix, as a record holds it."""
    return Value(x.values, x.coordinates) if isinstance(x, SparseTensor) else Value(x)


def _one_per_row(feats: ArrayLike, rows: int) -> mx.array:
    matrix = as_matrix(feats, "feats")
    if matrix.shape[0] != rows:
        raise ValueError(
            f"feats must have one row per coordinate ({rows}), got shape {matrix.shape}"
        )
    return matrix


def _declared_batches(batch_counts: Sequence[int], coordinates: Coordinates) -> int:
    declared, count = host_integers(batch_counts, "batch_counts", 0, 2**31 - 1), len(coordinates)
    if declared.sum() not in (count, padding.capacity(coordinates)):
        raise ValueError(f"batch_counts must sum to the {count} rows, got {declared.sum()}")
    size = max(len(declared), coordinates.batch_size())
    found = np.bincount(coordinates.rows[:, 0], minlength=size)
    if len(found) > len(declared) or (found > declared).any():
        raise ValueError(
            f"batch_counts {tuple(declared.tolist())} disagrees with the batch column of coords, "
            f"which gives {tuple(found[:32].tolist())}"
        )
    return len(declared)


def sparse_binary(
    lhs: SparseTensor,
    rhs: SparseTensor,
    op: str,
    *,
    join: str = "outer",
    lhs_fill: float = 0.0,
    rhs_fill: float = 0.0,
) -> SparseTensor:
    """``op(lhs, rhs)`` on the rows of a join, where a missing side counts as its fill.

    ``op`` is add, sub, mul, div, maximum or minimum, or for integers and, or, shl or shr.

    Args:
        lhs: A sparse tensor.
        rhs: Another, of the same stride.
        op: One of those names.
        join: The rows of the result: those in both (``'inner'``), in either (``'outer'``), or of
            one side (``'left'``, ``'right'``).
        lhs_fill: What a missing left row counts as.
        rhs_fill: What a missing right row counts as.
    """
    lhs, rhs = sparse(lhs, "lhs"), sparse(rhs, "rhs")
    choice(op, ARITHMETIC_OPS + INTEGER_OPS, "op")
    if lhs.channels != rhs.channels:
        raise ValueError(
            f"both sides need equal channels, got {lhs.channels} and {rhs.channels}; on the same "
            "rows, x.with_values(x.values * y.values) broadcasts"
        )
    dtype = mx.result_type(lhs.dtype, rhs.dtype)
    if op in INTEGER_OPS and mx.issubdtype(dtype, mx.inexact):
        raise ValueError(f"{op!r} needs integer features, got {lhs.dtype} and {rhs.dtype}")
    fills = check_fill(lhs_fill, dtype, "lhs_fill"), check_fill(rhs_fill, dtype, "rhs_fill")
    return joined("sparse_binary", lhs, rhs, op, join, fills)


def joined(
    name: str, lhs: SparseTensor, rhs: SparseTensor, op: str, join: str, fills: tuple[float, float]
) -> SparseTensor:
    out, *rows = join_coordinates(lhs.coordinates, rhs.coordinates, join)
    y = lhs.moved_to(out, join_rows(lhs.values, rhs.values, op, (rows[0], rows[1]), fills), rhs)
    emit(Join(name, value_of(y), value_of(lhs), value_of(rhs), op, join, fills))
    return y


def dense_binary(x: SparseTensor, other: Any, op: str, reflected: bool) -> SparseTensor:
    """``op`` between every row and a scalar or one value per channel."""
    if isinstance(other, numbers.Real):
        other = other.item() if isinstance(other, np.generic) else other
    else:
        other = as_array(other, "the operand")
        if other.shape not in ((), (1,), (x.channels,), (1, x.channels)):
            raise ValueError(
                f"expected a scalar or one value per channel ({x.channels},), got {other.shape}; "
                "ops.broadcast takes a row for each batch"
            )
    function = {"add": mx.add, "sub": mx.subtract, "mul": mx.multiply, "div": mx.divide}[op]
    # Through float32, so that the operand's gradient is summed in it.
    widened = isinstance(other, mx.array) and x.dtype in FLOATS
    values = x.values.astype(mx.float32) if widened else x.values
    result = function(other, values) if reflected else function(values, other)
    y = x.with_values(result.astype(mx.result_type(x.dtype, other)) if widened else result)
    emit(Scaling("dense_binary", value_of(y), x.values, op, other, reflected))
    return y
