"""Checks of the arguments that the stand-ins are given."""

from typing import Any

from torch import Tensor


def axes(value: Any, count: int, name: str) -> tuple[int, ...]:
    """An int or one for each axis, of Python, NumPy or PyTorch."""
    is_one = not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0
    values = [value] * count if is_one else list(value)
    if len(values) != count or any(int(each) != each for each in values):
        raise ValueError(f"{name} must be an int or {count} ints, got {value!r}")
    return tuple(map(int, values))


def refuse(function: str, **given: Any) -> None:
    """Raises if any of these arguments, each of which would change the result, is in use."""
    for name, value in given.items():
        if value is not None and (isinstance(value, Tensor) or value):
            raise NotImplementedError(f"mlx-lattice's stand-in for {function} lacks `{name}`")
