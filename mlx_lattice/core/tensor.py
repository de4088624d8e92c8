"""The sparse tensor, and its elementwise arithmetic."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import mlx.core as mx
import numpy as np

from ..kernels import FLOATS, RowMap, gather_rows, int32, join_rows, native
from .joins import join_sites
from .manager import CoordinateManager
from .observe import observed
from .sites import MAX_BATCHES, CoordinateMapKey, Sites
from .types import (
    ArrayLike,
    Count,
    Triple,
    TripleLike,
    active,
    as_array,
    as_matrix,
    bounded_triple,
    choice,
    host_coords,
    host_integers,
    pad_rows,
)

ARITHMETIC_OPS = ("add", "sub", "mul", "div", "maximum", "minimum")
INTEGER_OPS = ("and", "or", "shl", "shr")

type Operand = SparseTensor | ArrayLike | float


@dataclass(frozen=True, eq=False)
class SparseTensorComponents:
    """A sparse tensor without its manager or key."""

    coords: mx.array
    feats: mx.array
    active_rows: mx.array
    stride: Triple = (1, 1, 1)
    batch_counts: tuple[int, ...] | None = None


class SparseTensor:
    """Features ``(N, C)`` on distinct integer coordinates ``(N, 4)``, each ``(batch, x, y, z)``.

    Coordinates are logical: multiply by ``stride`` for the finest grid. Rows past ``active_rows``
    are padding, which never reaches a result. Batches may be interleaved; ``batch_counts`` is only
    needed to declare empty batches at the end. With ``coord_key``, the tensor shares that set and
    all its cached geometry.

    ``+`` and ``-`` take an outer join, ``*``, ``&`` and ``/`` an inner one. The other operand of
    ``+ - * /`` may also be a scalar or one value per channel.
    """

    __slots__ = ("__weakref__", "_batches", "_feats", "_shown", "_sites")
    __array_ufunc__ = None  # so that NumPy leaves `array * tensor` to __rmul__

    _sites: Sites
    _feats: mx.array  # private, since an MLX array can be assigned to
    _shown: mx.array  # the one that `feats` returns
    _batches: int  # declared; the batch column may call for more

    def __init__(
        self,
        coords: ArrayLike,
        feats: ArrayLike,
        stride: TripleLike = 1,
        *,
        coord_key: CoordinateMapKey | None = None,
        coord_manager: CoordinateManager | None = None,
        batch_counts: Sequence[int] | None = None,
        active_rows: Count | None = None,
    ) -> None:
        if coord_key is None:
            sites = (coord_manager or CoordinateManager())._insert(coords, stride, active_rows)
        else:
            sites = _keyed_sites(coord_key, coord_manager, coords, stride, active_rows)
        self._sites, self._shown = sites, _one_per_row(feats, sites)
        self._feats = native.alias(self._shown)
        self._batches = 0 if batch_counts is None else _declared_batches(batch_counts, sites)

    @classmethod
    def _on(cls, sites: Sites, feats: mx.array, batches: int) -> SparseTensor:
        tensor = object.__new__(cls)
        tensor._sites, tensor._batches = sites, batches
        tensor._shown = pad_rows(feats, sites.capacity)
        tensor._feats = native.alias(tensor._shown)
        return tensor

    def _moved(self, sites: Sites, feats: mx.array, *others: SparseTensor) -> SparseTensor:
        """An op's result, which has every batch that one of its inputs has."""
        inputs = (self, *others)
        batches = max(x._batches if x._sites is sites else x._batch_bound() for x in inputs)
        return SparseTensor._on(sites, feats, batches)

    def _with(self, feats: mx.array) -> SparseTensor:
        return SparseTensor._on(self._sites, feats, self._batches)

    def _batch_bound(self) -> int:
        return max(self._batches, min(self._sites.batch_range[1], MAX_BATCHES))

    @property
    def _values(self) -> mx.array:
        """The features of the rows that exist."""
        count = self._sites.count
        return self.feats if count == self.capacity else self._feats[:count]

    @property
    def coords(self) -> mx.array:
        return self._sites.coords

    @property
    def feats(self) -> mx.array:
        """The features. Assigning to this array does not change the tensor: use ``replace``."""
        if native.value_id(self._shown) != native.value_id(self._feats):
            self._shown = native.alias(self._feats)
        return self._shown

    @property
    def stride(self) -> Triple:
        return self._sites.stride

    @property
    def coord_key(self) -> CoordinateMapKey:
        return self._sites.key

    @property
    def coord_manager(self) -> CoordinateManager:
        return self._sites.manager

    @property
    def active_rows(self) -> mx.array:
        """How many rows exist, as an int32 array of shape ``(1,)``."""
        return self._sites.active_rows

    active_count = active_rows

    @property
    def capacity(self) -> int:
        return self._sites.capacity

    @property
    def channels(self) -> int:
        return self._feats.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        return self.capacity, self.channels

    @property
    def dtype(self) -> mx.Dtype:
        return self._feats.dtype

    @property
    def batch_size(self) -> int:
        """The number of batches, empty ones included."""
        return max(self._batches, self._sites.batch_size())

    @property
    def batch_counts(self) -> tuple[int, ...]:
        """The rows that exist in each batch."""
        return tuple(np.asarray(self._sites.by_batch(self.batch_size).lengths).tolist())

    @property
    def batch_indices(self) -> mx.array:
        return self.coords[:, 0]

    @property
    def batch_rows(self) -> tuple[mx.array, ...]:
        """The row numbers of each batch."""
        groups = self._sites.by_batch(self.batch_size)
        rows = np.asarray(groups.indices)
        return tuple(int32(rows[begin:end]) for begin, end in pairwise(np.asarray(groups.offsets)))

    @property
    def decomposed_coordinates(self) -> tuple[mx.array, ...]:
        """Each batch's ``(n, 3)`` coordinates."""
        return tuple(mx.array(self._sites.rows[np.asarray(rows), 1:]) for rows in self.batch_rows)

    @property
    def decomposed_features(self) -> tuple[mx.array, ...]:
        """Each batch's ``(n, C)`` features."""
        values = self._values
        return tuple(gather_rows(values, RowMap(r, len(values), True)) for r in self.batch_rows)

    @property
    def decomposed_coordinates_and_features(
        self,
    ) -> tuple[tuple[mx.array, ...], tuple[mx.array, ...]]:
        return self.decomposed_coordinates, self.decomposed_features

    def astype(self, dtype: mx.Dtype) -> SparseTensor:
        return self._with(self._feats.astype(dtype))

    def replace(
        self,
        *,
        coords: ArrayLike | None = None,
        feats: ArrayLike | None = None,
        stride: TripleLike | None = None,
    ) -> SparseTensor:
        """New features alone keep the coordinate set; new coordinates or stride start afresh."""
        feats = self.feats if feats is None else feats
        stride = self.stride if stride is None else bounded_triple(stride, "stride", 1)
        if stride == self.stride and (coords is None or self._sites.shows(coords)):
            return self._with(_one_per_row(feats, self._sites))
        coords = self.coords if coords is None else coords
        return SparseTensor(coords, feats, stride, coord_manager=self.coord_manager)

    def same_coords(self, other: SparseTensor) -> bool:
        """Whether the two share one coordinate set. Contents are not compared."""
        return self._sites is sparse(other, "other")._sites

    def reuse_coords_from(self, other: SparseTensor) -> SparseTensor:
        """These features under the metadata of ``other``, which must share the coordinate set."""
        if not self.same_coords(other):
            raise ValueError("the tensors do not share coordinates; use ops.reindex_sparse")
        return other._with(self.feats)

    def export_components(self) -> SparseTensorComponents:
        padded = self._sites.count < self.capacity and not self._batches
        low, high = self._sites.batch_range
        counts = None if padded or low < 0 or high > MAX_BATCHES else self.batch_counts
        return SparseTensorComponents(
            self.coords, self.feats, self.active_rows, self.stride, counts
        )

    @classmethod
    def from_components(
        cls, components: SparseTensorComponents, *, coord_manager: CoordinateManager | None = None
    ) -> SparseTensor:
        return cls(
            components.coords,
            components.feats,
            components.stride,
            coord_manager=coord_manager,
            batch_counts=components.batch_counts,
            active_rows=components.active_rows,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_components, (self.export_components(),)

    def __repr__(self) -> str:
        count = self._sites.count
        padding = f", capacity={self.capacity}" if count < self.capacity else ""
        return (
            f"SparseTensor(rows={count}{padding}, channels={self.channels}, "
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


def _one_per_row(feats: ArrayLike, sites: Sites) -> mx.array:
    matrix = as_matrix(feats, "feats")
    if matrix.shape[0] != sites.capacity:
        raise ValueError(
            f"feats must have one row per coordinate ({sites.capacity}), got shape {matrix.shape}"
        )
    return matrix


def _keyed_sites(
    key: CoordinateMapKey,
    manager: CoordinateManager | None,
    coords: ArrayLike,
    stride: TripleLike,
    count: Count | None,
) -> Sites:
    if manager is None:
        raise ValueError("coord_key needs the coord_manager that owns it")
    sites = manager._sites(key)
    if bounded_triple(stride, "stride", 1) != sites.stride:
        raise ValueError(f"stride must be that of coord_key, {sites.stride}, got {stride}")
    # NumPy input was copied when it was registered, so only its contents can vouch for it.
    copied = not isinstance(coords, mx.array)
    if not (
        np.array_equal(host_coords(coords), sites.padded_rows) if copied else sites.shows(coords)
    ):
        raise ValueError("coords must be the manager-owned array that is registered for coord_key")
    if count is not None and active(count, sites.capacity) != sites.count:
        raise ValueError(f"active_rows must be that of coord_key, {sites.count}")
    return sites


def _declared_batches(batch_counts: Sequence[int], sites: Sites) -> int:
    declared = host_integers(batch_counts, "batch_counts", 0, 2**31 - 1)
    if declared.sum() not in (sites.count, sites.capacity):
        raise ValueError(f"batch_counts must sum to the {sites.count} rows, got {declared.sum()}")
    found = np.bincount(sites.rows[:, 0], minlength=max(len(declared), sites.batch_size()))
    if len(found) > len(declared) or (found > declared).any():
        raise ValueError(
            f"batch_counts {tuple(declared.tolist())} disagrees with the batch column of coords, "
            f"which gives {tuple(found[:32].tolist())}"
        )
    return len(declared)


def check_fill(fill: Any, dtype: mx.Dtype, name: str) -> float:
    """``fill`` as a number that features of this type can hold."""
    if not isinstance(fill, numbers.Real):
        raise ValueError(f"{name} must be a number, got {fill!r}")
    value: Any = fill
    if mx.issubdtype(dtype, mx.inexact):
        return float(value)
    low, high = (0, 1) if dtype == mx.bool_ else (mx.iinfo(dtype).min, mx.iinfo(dtype).max)
    if not (low <= value <= high and value == int(value)):
        raise ValueError(f"{name} must be a value of {dtype}, got {fill!r}")
    return int(value)


@observed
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
    """
    lhs, rhs = sparse(lhs, "lhs"), sparse(rhs, "rhs")
    choice(op, ARITHMETIC_OPS + INTEGER_OPS, "op")
    if lhs.channels != rhs.channels:
        raise ValueError(f"both sides need equal channels, got {lhs.channels} and {rhs.channels}")
    dtype = mx.result_type(lhs.feats, rhs.feats)
    if op in INTEGER_OPS and mx.issubdtype(dtype, mx.inexact):
        raise ValueError(f"{op!r} needs integer features, got {lhs.dtype} and {rhs.dtype}")
    fills = check_fill(lhs_fill, dtype, "lhs_fill"), check_fill(rhs_fill, dtype, "rhs_fill")
    sites, *rows = join_sites(lhs._sites, rhs._sites, join)
    feats = join_rows(lhs._values, rhs._values, op, (rows[0], rows[1]), fills)
    return lhs._moved(sites, feats, rhs)


@observed
def dense_binary(x: SparseTensor, other: Any, op: str, reflected: bool) -> SparseTensor:
    """``op`` between every row and a scalar or one value per channel."""
    if isinstance(other, numbers.Real):
        other = other.item() if isinstance(other, np.generic) else other
    else:
        other = as_array(other, "the operand")
        if other.shape not in ((), (1,), (x.channels,), (1, x.channels)):
            raise ValueError(
                f"expected a scalar or one value per channel ({x.channels},), got {other.shape}"
            )
    function = {"add": mx.add, "sub": mx.subtract, "mul": mx.multiply, "div": mx.divide}[op]
    if isinstance(other, mx.array) and x.dtype in FLOATS:
        # Through float32, so that the operand's gradient is summed in it.
        values, dtype = x._values.astype(mx.float32), mx.result_type(x.feats, other)
        return x._with(
            (function(other, values) if reflected else function(values, other)).astype(dtype)
        )
    return x._with(function(other, x._values) if reflected else function(x._values, other))
