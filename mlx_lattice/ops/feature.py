"""Linear maps, activations and dropout. Each row of a tensor or a matrix is treated on its own."""

from typing import Any

import mlx.core as mx

from .. import kernels
from ..core.quantized import Weight, filters_of
from ..core.records import Linear, Rowwise, Value, emit
from ..core.tensor import SparseTensor
from ..core.types import ArrayLike, as_array, as_floats, chance, choice, per_channel, positive
from ..extend import Table, gather_gemm, map_rows, primitive

GELU_FORMS = {
    "none": ("gelu", 1.0),
    "precise": ("gelu", 1.0),
    "tanh": ("gelu_tanh", 1.0),
    "fast": ("silu", 1.702),
}
ACTIVATIONS = ("relu", "sigmoid", "gelu", "silu", "leaky_relu", "tanh", "softplus")

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _mapped[T: (SparseTensor, mx.array)](x: T, kind: str, *parameters: float) -> T:
    curve = kernels.Activation(kind, *map(float, parameters))
    return map_rows(x, lambda values: kernels.activate(values, curve))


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
    """``x @ weight.T + bias`` on a matrix, for an ``(O, I)`` or packed weight.

    Args:
        x: An ``(N, C)`` matrix.
        weight: ``(O, C)``, or a ``QuantizedWeight``.
        bias: ``(O,)``.
    """
    return _linear("linear_features", as_floats(x, "x"), weight, bias)


def linear[T: (SparseTensor, mx.array)](x: T, weight: Weight, bias: ArrayLike | None = None) -> T:
    """``x @ weight.T + bias`` on each row, for an ``(O, I)`` or packed weight.

    Args:
        x: A sparse tensor or a matrix, of C channels.
        weight: ``(O, C)``, or a ``QuantizedWeight``.
        bias: ``(O,)``.
    """
    return map_rows(x, lambda values: _linear("linear", values, weight, bias))


def activation(
    x: ArrayLike,
    *,
    kind: str,
    approximate: str = "none",
    alpha: float = 0.01,
    beta: float = 1.0,
    threshold: float = 20.0,
) -> mx.array:
    """relu, sigmoid, gelu, silu, leaky_relu (slope ``alpha``), tanh or softplus, on a matrix.

    Args:
        x: An ``(N, C)`` matrix.
        kind: One of those names.
        approximate: For GELU: ``'none'``, ``'precise'``, ``'tanh'`` or ``'fast'``.
        alpha: The slope of leaky ReLU below 0.
        beta: The sharpness of softplus.
        threshold: Where softplus becomes linear.
    """
    values = as_floats(x, "x")
    choice(approximate, GELU_FORMS, "approximate")
    choice(kind, ACTIVATIONS, "kind")
    match kind:
        case "relu":
            y = kernels.relu(values)
        case "gelu":
            y = _mapped(values, *GELU_FORMS[approximate])
        case "leaky_relu":
            y = _mapped(values, kind, alpha)
        case "softplus":
            y = _mapped(values, kind, positive(beta, "beta"), threshold)
        case _:
            y = _mapped(values, kind)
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
    """``x * Phi(x)``: exact for ``'none'`` and ``'precise'``, else ``'tanh'`` or ``'fast'``.

    Args:
        x: A sparse tensor or a matrix, of C channels.
        approximate: For GELU: ``'none'``, ``'precise'``, ``'tanh'`` or ``'fast'``.
    """
    return _activate(x, "gelu", approximate=approximate)


def leaky_relu[T: (SparseTensor, mx.array)](x: T, *, negative_slope: float = 0.01) -> T:
    """``x`` from 0 up, else ``negative_slope * x``."""
    return _activate(x, "leaky_relu", alpha=negative_slope)


def softplus[T: (SparseTensor, mx.array)](x: T, *, beta: float = 1.0, threshold: float = 20.0) -> T:
    """``log(1 + exp(beta * x)) / beta``, or ``x`` where ``beta * x > threshold``.

    Args:
        x: A sparse tensor or a matrix, of C channels.
        beta: The sharpness of softplus.
        threshold: Where softplus becomes linear.
    """
    return _activate(x, "softplus", beta=beta, threshold=threshold)


@primitive
def elu[T: (SparseTensor, mx.array)](x: T, *, alpha: float = 1.0) -> T:
    """``x`` above 0, else ``alpha * (exp(x) - 1)``."""
    return _mapped(x, "elu", alpha)


@primitive
def selu[T: (SparseTensor, mx.array)](x: T) -> T:
    """``1.0507 * elu(x, alpha=1.6733)``."""
    return _mapped(x, "elu", _SELU_ALPHA, _SELU_SCALE)


@primitive
def prelu[T: (SparseTensor, mx.array)](x: T, weight: ArrayLike | float) -> T:
    """``x`` from 0 up, else ``weight * x``, with one weight or one per channel."""
    slope = as_array(weight, "weight")

    def leak(values: mx.array) -> mx.array:
        channels = values.shape[1]
        slopes = mx.broadcast_to(slope.reshape(1), (channels,)) if slope.size == 1 else slope
        return kernels.prelu(values, per_channel(slopes, channels, "weight"))

    return map_rows(x, leak)


@primitive
def binary_step[T: (SparseTensor, mx.array)](x: T, *, threshold: float = 0.0) -> T:
    """1 where ``x > threshold``, else 0.

    Args:
        x: A sparse tensor or a matrix, of C channels.
        threshold: A number.
    """
    return _mapped(x, "step", threshold)


@primitive
def dropout[T: (SparseTensor, mx.array)](x: T, *, p: float = 0.5, training: bool = True) -> T:
    """Zero each feature with chance ``p`` and scale the rest by ``1 / (1 - p)``.

    Args:
        x: A sparse tensor or a matrix, of C channels.
        p: At least 0 and below 1.
        training: If false, ``x`` passes unchanged.
    """
    return _dropped(x, chance(p, "p"), training, whole_rows=False)


@primitive
def drop_path[T: (SparseTensor, mx.array)](x: T, *, p: float = 0.1, training: bool = True) -> T:
    """Stochastic depth: zero each whole row with chance ``p``, and scale the rest to keep the mean.

    Args:
        x: A residual branch, as a tensor or as floats of shape ``(..., C)``.
        p: The chance, from 0 up to but not including 1.
        training: If False, ``x`` is returned as it is.
    """
    return _dropped(x, chance(p, "p"), training, whole_rows=True)


def _dropped[T: (SparseTensor, mx.array)](x: T, p: float, training: bool, whole_rows: bool) -> T:
    if training and p:
        return map_rows(x, lambda values: kernels.dropout(values, p, whole_rows))
    return x if isinstance(x, SparseTensor) else map_rows(x, lambda values: values)
