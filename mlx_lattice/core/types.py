"""Small shared types, and the checks that turn arguments into them."""

import math
import numbers
import os
from collections.abc import Collection, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ..kernels import FLOATS, Array, refuse_if_forked

type Triple = tuple[int, int, int]
"""One int for each of x, y and z."""
type Axes = tuple[int, ...]
"""One int for each spatial axis."""
type AxesLike = int | Sequence[int]
type TripleLike = AxesLike
type ArrayLike = mx.array | Array | Sequence[Any]
type Count = mx.array | Array | int
"""A number of rows: an int, or an integer array with one element."""

INT32_MAX = 2**31 - 1
COUNTED = {1: "one", 2: "two", 3: "three", 4: "four"}


def integer(value: Any, name: str, least: int = 0, most: int = INT32_MAX) -> int:
    """``value`` as an int within the bounds."""
    if type(value) is int and least <= value <= most:
        return value
    if isinstance(value, mx.array | np.ndarray) and value.size == 1:
        value = host(value, name).item()
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise ValueError(f"{name} must be an integer, got {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {value}")
    return int(value)


def triple(value: TripleLike, *, name: str) -> Triple:
    """An int or three ints as a 3-tuple.

    Args:
        value: The ints.
        name: What an error calls them.
    """
    x, y, z = per_axis(value, name, -INT32_MAX, 3)
    return x, y, z


def check_dimension(dimension: Any) -> int:
    return integer(dimension, "dimension", 1, 4)


def per_axis(value: Any, name: str, least: int, dimension: int) -> Axes:
    """An int, or one for each of ``dimension`` axes, as a tuple."""
    dimension = check_dimension(dimension)
    if isinstance(value, mx.array | np.ndarray):
        value = host(value, name).tolist()
    if not isinstance(value, Sequence) or isinstance(value, str):
        return (integer(value, name, least),) * dimension
    if len(value) != dimension:
        raise ValueError(f"{name} must be an int or {COUNTED[dimension]} ints, got {value!r}")
    return tuple(integer(item, name, least) for item in value)


def positive(value: Any, name: str) -> float:
    """``value`` as a finite float above zero."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}")
    return float(value)


def chance(value: Any, name: str) -> float:
    """``value`` as a float from 0 up to, but not including, 1."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {value!r}")
    return float(value)


def choice(value: str, options: Collection[str], name: str) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return value


def host(value: Any, name: str) -> Array:
    """The values of an array that must be known now, as NumPy. It may share their memory.

    It is in row order, so that no result can depend on how the caller's array lay in memory.
    """
    refuse_if_forked()
    if isinstance(value, mx.array) and value.dtype == mx.bfloat16:
        value = value.astype(mx.float32)
    if isinstance(value, mx.array | list | tuple):
        try:
            mx.eval(value)
        except ValueError as error:
            if "transformations" not in str(error):
                raise
            raise ValueError(
                f"{name} must be concrete, but is traced by mx.compile or mx.vmap: the number of "
                "rows depends on it. Build the tensor or map outside the transformed function, "
                "and pass only features and weights in."
            ) from None
    array = np.asarray(value, order="C")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be an array of real numbers, got {type(value).__name__}")
    return array


def host_integers(value: Any, name: str, least: int, most: int) -> Array:
    """A private int32 copy of a vector whose entries lie within the bounds."""
    array = host(value, name)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a vector of integers, got {array.dtype} {array.shape}")
    if array.size and not least <= int(array.min()) <= int(array.max()) <= most:
        wrong = array.min() if array.min() < least else array.max()
        raise ValueError(f"{name} holds {wrong}, which is out of range ({least} to {most})")
    return array.astype(np.int32)


def host_coords(value: Any, name: str = "coords", dimension: int = 3, batch: bool = True) -> Array:
    """Coordinates as a C-contiguous int32 or int64 matrix, which may share their memory."""
    array = host(value, name)
    columns = batch + check_dimension(dimension)
    if array.ndim != 2 or array.shape[1] != columns:
        layout = ", ".join(["batch"] * batch + list("xyzt"[:dimension]))
        raise ValueError(f"{name} must have shape (N, {columns}), ({layout}), got {array.shape}")
    if array.dtype.kind not in "iu":
        raise ValueError(f"{name} must be integers, got {array.dtype}; use voxelize for points")
    if array.dtype == np.uint64 and array.size and array.max() >= 2**63:
        raise ValueError(f"{name} holds {array.max()}, which is outside the range of int64")
    return np.ascontiguousarray(array, np.int32 if np.can_cast(array.dtype, np.int32) else np.int64)


def as_array(value: Any, name: str) -> mx.array:
    """An MLX array. NumPy's float64 becomes float32."""
    if isinstance(value, mx.array):
        return value
    array = host(value, name)
    wanted = np.float32 if array.dtype.itemsize >= 8 and array.dtype.kind == "f" else array.dtype
    return mx.array(np.asarray(array, np.dtype(wanted).newbyteorder("="), order="C"))


def as_matrix(value: Any, name: str) -> mx.array:
    array = as_array(value, name)
    if array.ndim != 2:
        raise ValueError(f"{name} must have shape (rows, channels), got {array.shape}")
    return array


def as_floats(value: Any, name: str = "features") -> mx.array:
    """A matrix in one of the three feature types."""
    array = as_matrix(value, name)
    if array.dtype not in FLOATS:
        raise ValueError(f"{name} must be float32, float16 or bfloat16, got {array.dtype}")
    return array


def per_channel(value: Any, channels: int, name: str) -> mx.array:
    """One float32 value per channel."""
    array = as_array(value, name)
    if array.shape != (channels,):
        raise ValueError(f"{name} must have shape ({channels},), got {array.shape}")
    return array.astype(mx.float32)


def active(count: Count | None, capacity: int, name: str = "active_rows") -> int:
    """How many of ``capacity`` rows exist."""
    return capacity if count is None else integer(count, name, 0, capacity)


def count_array(*counts: int) -> mx.array:
    return mx.array(counts, mx.int32)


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


def as_tuple(value: Any) -> Any:
    """One name, path or number, or any sequence of them, as a tuple. None stays None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, str | os.PathLike | int | float):
        return value if value is None else (value,)
    return tuple(item.item() if isinstance(item, np.generic) else item for item in value)
