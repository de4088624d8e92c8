"""Products on bare CSR arrays. Each call checks the whole structure: in a loop, build a ``CSR``."""

from typing import Any

from ..core.types import ArrayLike, as_array
from .compressed import CSR, Data
from .matrix import BinaryArray
from .structure import Shape
from .units import split


def _product(
    matrix: CSR, x: ArrayLike | BinaryArray, axes: int, transpose: bool, as_events: bool
) -> Any:
    operand = BinaryArray(x) if as_events or isinstance(x, BinaryArray) else x
    shape = operand.shape if isinstance(operand, BinaryArray) else as_array(split(x)[0], "x").shape
    if len(shape) != axes:
        raise ValueError(f"x must be a {'vector' if axes == 1 else 'matrix'}, got shape {shape}")
    oriented = matrix.transpose() if transpose else matrix
    oriented._reversed = None  # for one product, transposing the structure costs more than it saves
    return oriented @ operand


def csr_matvec(
    data: Data,
    indices: ArrayLike,
    indptr: ArrayLike,
    x: ArrayLike | BinaryArray,
    *,
    shape: Shape,
    transpose: bool = False,
    float_as_event: bool = True,
) -> Any:
    """``A @ x``, or ``A.T @ x``, for a vector.

    With ``float_as_event`` every non-zero counts as 1.

    Args:
        data: One value for each entry, or one for all.
        indices: Each entry's column.
        indptr: Where each row's entries start, and then where the last ends.
        x: The vector or the matrix, which may be a ``BinaryArray``.
        shape: The matrix's rows and columns.
        transpose: Whether to multiply by ``A.T``.
        float_as_event: Whether every non-zero of ``x`` counts as 1.
    """
    return _product(CSR((data, indices, indptr), shape=shape), x, 1, transpose, float_as_event)


def csr_matmat(
    data: Data,
    indices: ArrayLike,
    indptr: ArrayLike,
    x: ArrayLike | BinaryArray,
    *,
    shape: Shape,
    transpose: bool = False,
    float_as_event: bool = True,
) -> Any:
    """``A @ x``, or ``A.T @ x``, for a matrix ``x`` and the arrays of a CSR matrix A.

    Args:
        data: One value for each entry, or one for all.
        indices: Each entry's column.
        indptr: Where each row's entries start, and then where the last ends.
        x: The vector or the matrix, which may be a ``BinaryArray``.
        shape: The matrix's rows and columns.
        transpose: Whether to multiply by ``A.T``.
        float_as_event: Whether every non-zero of ``x`` counts as 1.
    """
    return _product(CSR((data, indices, indptr), shape=shape), x, 2, transpose, float_as_event)
