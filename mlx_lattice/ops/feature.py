"""Linear maps, activations and dropout. Each row of a tensor or a matrix is treated on its own."""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from .. import kernels
from ..core.quantized import Weight, filters_of
from ..core.records import Linear, Rowwise, Value, emit
from ..core.tensor import SparseTensor
from ..core.types import ArrayLike, as_array, as_floats, choice, per_channel, positive
from ..extend import Table, gather_gemm, map_rows, primitive, values_of

GELU_FORMS = ("none", "precise", "tanh", "fast")
ACTIVATIONS = ("relu", "sigmoid", "gelu", "silu", "leaky_relu", "tanh", "softplus")

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _rowwise[T: (SparseTensor, mx.array)](x: T, function: Callable[[mx.array], mx.array]) -> T:
    return map_rows(x, lambda values: function(values.astype(mx.float32)).astype(values.dtype))


def _linear(name: str, x: mx.array, weight: Weight, bias: ArrayLike | None) -> mx.array:
    kernel = filters_of(weight)
    if kernel.shape[1:] != (1, x.shape[1]):
        raise ValueError(
            f"weight must be (O, {x.shape[1]}) to match the input channels, got "
            f"{kernel.shape[2]} input channels and {kernel.shape[1]} tap(s)"
        )
    by_tap = kernel if isinstance(kernel, mx.array) else weight
    y = gather_gemm(x, by_tap, Table.identity(x.shape[0]), bias)
    emit(Linear(name, Value(y), x, weight, bias))
    return y


def linear_features(x: ArrayLike, weight: Weight, bias: ArrayLike | None = None) -> mx.array:
    """``x @ weight.T + bias`` on a matrix, for an ``(O, I)`` or packed weight."""
    return _linear("linear_features", as_floats(x, "x"), weight, bias)


def linear[T: (SparseTensor, mx.array)](x: T, weight: Weight, bias: ArrayLike | None = None) -> T:
    """``x @ weight.T + bias`` on each row, for an ``(O, I)`` or packed weight."""
    return map_rows(x, lambda values: _linear("linear", values, weight, bias))


def _gelu(x: mx.array, form: str) -> mx.array:
    if form == "fast":
        return x * mx.sigmoid(1.702 * x)
    if form == "tanh":
        return x / 2 * (1 + mx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x / 2 * (1 + mx.erf(x / math.sqrt(2)))


def activation(
    x: ArrayLike,
    *,
    kind: str,
    approximate: str = "none",
    alpha: float = 0.01,
    beta: float = 1.0,
    threshold: float = 20.0,
) -> mx.array:
    """relu, sigmoid, gelu, silu, leaky_relu (slope ``alpha``), tanh or softplus, on a matrix."""
    values = as_floats(x, "x")
    choice(approximate, GELU_FORMS, "approximate")
    choice(kind, ACTIVATIONS, "kind")
    v = values.astype(mx.float32)
    match kind:
        case "relu":
            y = kernels.relu(values)
        case "sigmoid":
            y = mx.sigmoid(v)
        case "gelu":
            y = _gelu(v, approximate)
        case "silu":
            y = v * mx.sigmoid(v)
        case "leaky_relu":
            y = mx.where(v >= 0, v, alpha * v)
        case "tanh":
            y = mx.tanh(v)
        case _:
            scaled = positive(beta, "beta") * v
            y = mx.where(scaled > threshold, v, mx.logaddexp(scaled, 0) / beta)
    y = y.astype(values.dtype)
    attributes = {"kind": kind, "approximate": approximate, "alpha": alpha}
    attributes |= {"beta": beta, "threshold": threshold}
    emit(Rowwise(kind, Value(y), values, "activation", attributes))
    return y


def _activate[T: (SparseTensor, mx.array)](x: T, kind: str, **options: Any) -> T:
    return map_rows(x, lambda values: activation(values, kind=kind, **options))


def relu[T: (SparseTensor, mx.array)](x: T) -> T:
    """``max(x, 0)``."""
    return _activate(x, "relu")


def sigmoid[T: (SparseTensor, mx.array)](x: T) -> T:
    """``1 / (1 + exp(-x))``."""
    return _activate(x, "sigmoid")


def silu[T: (SparseTensor, mx.array)](x: T) -> T:
    """``x * sigmoid(x)``."""
    return _activate(x, "silu")


def tanh[T: (SparseTensor, mx.array)](x: T) -> T:
    """The hyperbolic tangent."""
    return _activate(x, "tanh")


def gelu[T: (SparseTensor, mx.array)](x: T, *, approximate: str = "none") -> T:
    """``x * Phi(x)``: exact for ``'none'`` and ``'precise'``, else ``'tanh'`` or ``'fast'``."""
    return _activate(x, "gelu", approximate=approximate)


def leaky_relu[T: (SparseTensor, mx.array)](x: T, *, negative_slope: float = 0.01) -> T:
    """``x`` from 0 up, else ``negative_slope * x``."""
    return _activate(x, "leaky_relu", alpha=negative_slope)


def softplus[T: (SparseTensor, mx.array)](x: T, *, beta: float = 1.0, threshold: float = 20.0) -> T:
    """``log(1 + exp(beta * x)) / beta``, or ``x`` where ``beta * x > threshold``."""
    return _activate(x, "softplus", beta=beta, threshold=threshold)


def _elu(x: mx.array, alpha: float) -> mx.array:
    # Clamped, or an overflow in the branch not taken would make the gradient NaN.
    return mx.where(x > 0, x, alpha * mx.expm1(mx.where(x > 0, 0, x)))


@primitive
def elu[T: (SparseTensor, mx.array)](x: T, *, alpha: float = 1.0) -> T:
    """``x`` above 0, else ``alpha * (exp(x) - 1)``."""
    return _rowwise(x, lambda v: _elu(v, alpha))


@primitive
def selu[T: (SparseTensor, mx.array)](x: T) -> T:
    """``1.0507 * elu(x, alpha=1.6733)``."""
    return _rowwise(x, lambda v: _SELU_SCALE * _elu(v, _SELU_ALPHA))


@primitive
def prelu[T: (SparseTensor, mx.array)](x: T, weight: ArrayLike | float) -> T:
    """``x`` from 0 up, else ``weight * x``, with one weight or one per channel."""
    slope = as_array(weight, "weight")
    slope = (
        slope.reshape(1) if slope.size == 1 else per_channel(slope, values_of(x).shape[1], "weight")
    )
    return _rowwise(x, lambda v: mx.where(v >= 0, v, slope * v))


@primitive
def binary_step[T: (SparseTensor, mx.array)](x: T, *, threshold: float = 0.0) -> T:
    """1 where ``x > threshold``, else 0."""
    return _rowwise(x, lambda v: v > threshold)


@primitive
def dropout[T: (SparseTensor, mx.array)](x: T, *, p: float = 0.5, training: bool = True) -> T:
    """Zero each feature with chance ``p`` and scale the rest by ``1 / (1 - p)``."""
    if not 0 <= p < 1:
        raise ValueError(f"p must be at least 0 and below 1, got {p!r}")
    if not training or p == 0:
        return x if isinstance(x, SparseTensor) else values_of(x)
    return _rowwise(x, lambda v: mx.where(mx.random.bernoulli(1 - p, v.shape), v / (1 - p), 0))
