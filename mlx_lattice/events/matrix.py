"""Events, and what every kind of matrix does with them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Self

import mlx.core as mx
import numpy as np

from ..core.types import ArrayLike, as_array, host
from ..kernels import FLOATS, Array
from .structure import Shape


class BinaryArray:
    """Marks a vector or matrix as events: in a product, every non-zero counts as 1.

    The gradient in float events is that of the plain product, for surrogate-gradient training.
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
        return self.value.shape

    @property
    def dtype(self) -> mx.Dtype:
        return self.value.dtype

    def __repr__(self) -> str:
        return f"BinaryArray({self.value!r})"


class Matrix(ABC):
    """A sparse matrix that multiplies vectors, matrices and ``BinaryArray``s on either side.

    A bare ``mx.array`` cannot stand on the left, because MLX raises instead of deferring: write
    ``matrix.T @ x``. A zero in ``x`` contributes nothing, even against an infinite weight.
    """

    __array_ufunc__ = None
    ndim = 2
    shape: Shape

    @property
    @abstractmethod
    def dtype(self) -> mx.Dtype: ...

    @abstractmethod
    def transpose(self) -> Matrix:
        """The transposed matrix, which shares all storage."""

    @abstractmethod
    def todense(self) -> mx.array:
        """The dense matrix, in which repeated entries add up."""

    @abstractmethod
    def _multiply(self, x: mx.array, binary: bool, on_left: bool) -> mx.array:
        """The float32 product with bool or float32 ``x``, which stands on the left or the right."""

    @property
    def T(self) -> Any:
        return self.transpose()

    def _product(self, other: ArrayLike | BinaryArray, on_left: bool) -> mx.array:
        binary = isinstance(other, BinaryArray)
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
        return y if dtype == mx.float32 else y.astype(dtype)

    def __matmul__(self, other: ArrayLike | BinaryArray) -> mx.array:
        return self._product(other, on_left=False)

    def __rmatmul__(self, other: ArrayLike | BinaryArray) -> mx.array:
        return self._product(other, on_left=True)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(host(self.todense(), "the matrix"), dtype)

    def __pos__(self) -> Self:
        return self
