"""Events, and what every kind of matrix does with them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Self

import mlx.core as mx
import numpy as np

from ..core.types import ArrayLike, as_array, host
from ..kernels import FLOATS, Array
from .dense import select_rows
from .structure import Shape
from .units import Unit, attach, converted, split, times


class BinaryArray:
    """Marks a vector or matrix as events: in a product, every non-zero counts as 1.

    The gradient in float events is that of the plain product, for surrogate-gradient training.
    With a dense matrix the cost follows the active events too, unless those are being traced.

    Args:
        value: The events, as booleans or numbers.
    """

    __array_ufunc__ = None

    def __init__(self, value: ArrayLike | BinaryArray) -> None:
        if isinstance(value, BinaryArray):
            value = value.value
        elif isinstance(value, np.ndarray) and value.dtype == np.float64:
            value = np.sign(value)  # or narrowing to float32 could turn a tiny event into none
        self.value: mx.array = as_array(value, "events")

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the events."""
        return self.value.shape

    @property
    def dtype(self) -> mx.Dtype:
        """That of the events."""
        return self.value.dtype

    def __repr__(self) -> str:
        return f"BinaryArray({self.value!r})"

    def _with_dense(self, other: Any, on_left: bool) -> Any:
        magnitude, unit = split(other)
        if isinstance(magnitude, Matrix):
            y, own = split(magnitude._product(self, on_left))
            return attach(y, times(own, unit))
        dense, events = as_array(magnitude, "the matrix"), self.value
        if {dense.ndim, events.ndim} - {1, 2} or dense.shape[on_left - 1] != events.shape[-on_left]:
            first, second = (events.shape, dense.shape)[:: 1 if on_left else -1]
            raise ValueError(f"cannot multiply shapes {first} and {second}")
        rows, picks = (dense, events) if on_left else (dense.T, events.T)
        y = select_rows(
            picks[None] if picks.ndim == 1 else picks, rows[:, None] if rows.ndim == 1 else rows
        )
        y = y.reshape(*picks.shape[:-1], *rows.shape[1:])
        return attach(y if on_left else y.T, unit)

    def __matmul__(self, other: Any) -> Any:
        return (
            other._product(self, True)
            if isinstance(other, Matrix)
            else self._with_dense(other, True)
        )

    def __rmatmul__(self, other: Any) -> Any:
        return self._with_dense(other, False)


class Matrix(ABC):
    """A sparse matrix that multiplies vectors, matrices and ``BinaryArray``s on either side.

    A bare ``mx.array`` cannot stand on the left, because MLX raises instead of deferring: write
    ``matrix.T @ x``. A zero in ``x`` contributes nothing, even against an infinite weight.

    Attributes:
        shape: The rows and the columns.
        unit: The weights' pint unit, or None.
    """

    __array_ufunc__ = None
    ndim = 2
    shape: Shape
    unit: Unit = None

    @property
    @abstractmethod
    def dtype(self) -> mx.Dtype:
        """That of the weights."""

    def parameters(self) -> dict[str, mx.array]:
        """The arguments of ``with_data`` as they are now, by name and without their unit."""
        raise NotImplementedError

    @abstractmethod
    def _arguments(self) -> dict[str, Any]:
        """Those from which the constructor makes this matrix, but for the unit."""

    @abstractmethod
    def transpose(self) -> Matrix:
        """The transposed matrix, which shares all storage."""

    @abstractmethod
    def todense(self) -> Any:
        """The dense matrix, in which repeated entries add up."""

    @abstractmethod
    def _multiply(self, x: mx.array, binary: bool, on_left: bool) -> mx.array:
        """The float32 product with bool or float32 ``x``, which stands on the left or the right."""

    @property
    def T(self) -> Any:
        """The transposed matrix, which shares all storage."""
        return self.transpose()

    def sum(self, axis: int | None = None, keepdims: bool = False) -> Any:
        """The sum of all entries, or of each column or row.

        Args:
            axis: 0 for a sum of each column, 1 for one of each row, and None for one of all.
            keepdims: Whether the summed axes stay, with length 1.
        """
        if axis not in (None, 0, 1, -1, -2):
            raise ValueError(f"axis must be None, 0 or 1, got {axis!r}")
        down = axis in (0, -2)
        sums = self._multiply(mx.ones(self.shape[not down], mx.bool_), True, down)
        sums = mx.expand_dims(sums, 0 if down else 1) if keepdims else sums
        sums = sums.sum(keepdims=keepdims) if axis is None else sums
        return attach(sums.astype(self.dtype) if self.dtype in FLOATS else sums, self.unit)

    def _product(self, other: ArrayLike | BinaryArray, on_left: bool) -> Any:
        binary = isinstance(other, BinaryArray)
        other, unit = (other, None) if binary else split(other)
        if isinstance(other, Matrix):
            raise ValueError("the product of two sparse matrices is not supported; make one dense")
        x = other.value if isinstance(other, BinaryArray) else as_array(other, "the operand")
        size = self.shape[not on_left]
        if x.ndim not in (1, 2) or x.shape[-on_left] != size or x.dtype == mx.complex64:
            layout = f"(batch, {size})" if on_left else f"({size}, batch)"
            raise ValueError(
                f"a {self.shape} matrix needs real values of shape ({size},) or {layout}, got "
                f"{x.shape}"
            )
        dtype = self.dtype if self.dtype in FLOATS else mx.float32
        if x.dtype in FLOATS and not binary and x.dtype != dtype:
            dtype = mx.float32
        y = self._multiply(
            x if x.dtype in (mx.bool_, mx.float32) else x.astype(mx.float32), binary, on_left
        )
        return attach(y if dtype == mx.float32 else y.astype(dtype), times(self.unit, unit))

    def __matmul__(self, other: ArrayLike | BinaryArray) -> Any:
        return self._product(other, on_left=False)

    def __rmatmul__(self, other: ArrayLike | BinaryArray) -> Any:
        return self._product(other, on_left=True)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(host(converted(*split(self.todense()), None), "the matrix"), dtype)

    def __pos__(self) -> Self:
        return self
