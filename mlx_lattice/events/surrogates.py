"""A spike is a step, which has no useful gradient. A smooth bump stands in for it."""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ..core.types import as_array, choice, positive
from ..kernels import FLOATS, define
from .units import converted, split

# Each has the area 1.
SURROGATES: dict[str, Callable[[mx.array], Any]] = {
    "atan": lambda u: 1 / (1 + mx.square(math.pi * u)),
    "sigmoid": lambda u: 4 * mx.sigmoid(4 * u) * mx.sigmoid(-4 * u),
    "fast_sigmoid": lambda u: 1 / mx.square(1 + 2 * mx.abs(u)),
    "triangle": lambda u: mx.maximum(1 - mx.abs(u), 0),
    "rectangle": lambda u: (mx.abs(u) < 0.5).astype(u.dtype),
    "gaussian": lambda u: mx.exp(-math.pi * mx.square(u)),
}


def spike(excess: Any, surrogate: str = "atan", width: Any = 1.0) -> mx.array:
    """1 where ``excess >= 0`` and else 0, as floats, with a bump about 0 as its derivative.

    Every bump has the area 1 and the height ``1 / width``.

    Args:
        excess: The membrane potential less the threshold, of any shape. It may have a unit.
        surrogate: The bump: ``'atan'``, ``'sigmoid'``, ``'fast_sigmoid'``, ``'triangle'``,
            ``'rectangle'`` or ``'gaussian'``.
        width: A positive number, in the unit of ``excess`` unless it has its own.
    """
    bump, (given, unit) = SURROGATES[choice(surrogate, SURROGATES, "surrogate")], split(excess)
    size, own = split(width)
    size = positive(size if own is None else converted(size, own, unit), "width")
    x = as_array(given, "excess")

    def slope(along: Any, x: mx.array) -> Any:
        return (along * bump(x.astype(mx.float32) / size) / size).astype(x.dtype)

    def step(x: mx.array) -> mx.array:
        result: mx.array = define(
            lambda x: (x >= 0).astype(x.dtype),
            [x],
            again=step,
            vjp=lambda grad, _output, x: [slope(grad, x)],
            jvp=lambda tangents, x: slope(tangents[0], x),
            vmap=lambda axes, x: (step(x), axes[0]),
        )
        return result

    return step(x if x.dtype in FLOATS else x.astype(mx.float32))
