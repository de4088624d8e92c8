"""Linear maps, activations and dropout. Each row is treated on its own, in float32."""

import math
from collections.abc import Callable

import mlx.core as mx

from .. import kernels
from ..core.observe import observed
from ..core.quantized import Weight, filters_of
from ..core.tensor import SparseTensor, sparse
from ..core.types import ArrayLike, as_array, as_floats, choice, per_channel, positive

GELU_FORMS = ("none", "precise", "tanh", "fast")
ACTIVATIONS = ("relu", "sigmoid", "gelu", "silu", "leaky_relu", "tanh", "softplus")

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _rowwise(x: SparseTensor, function: Callable[[mx.array], mx.array]) -> SparseTensor:
    values = as_floats(sparse(x)._values)
    return x._with(function(values.astype(mx.float32)).astype(x.dtype))


@observed
def linear_features(x: ArrayLike, weight: Weight, bias: ArrayLike | None = None) -> mx.array:
    """``x @ weight.T + bias`` on a matrix, for an ``(O, I)`` or packed weight."""
    x, kernel = as_floats(x, "x"), filters_of(weight)
    if kernel.shape[1:] != (1, x.shape[1]):
        raise ValueError(
            f"weight must be (O, {x.shape[1]}) to match the input channels, got "
            f"{kernel.shape[2]} input channels and {kernel.shape[1]} tap(s)"
        )
    shift = None if bias is None else per_channel(bias, kernel.shape[0], "bias")
    table = kernels.Table.identity(x.shape[0])
    return kernels.gather_gemm(x, kernel, table, 1, kernels.Epilogue(shift))


@observed
def linear(x: SparseTensor, weight: Weight, bias: ArrayLike | None = None) -> SparseTensor:
    """``linear_features`` on the features."""
    return sparse(x)._with(linear_features(x._values, weight, bias))


def _gelu(x: mx.array, form: str) -> mx.array:
    if form == "fast":
        return x * mx.sigmoid(1.702 * x)
    if form == "tanh":
        return x / 2 * (1 + mx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x / 2 * (1 + mx.erf(x / math.sqrt(2)))


@observed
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
    if choice(kind, ACTIVATIONS, "kind") == "relu":
        return kernels.relu(values)
    v = values.astype(mx.float32)
    match kind:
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
    return y.astype(values.dtype)


@observed
def sparse_activation(
    x: SparseTensor,
    kind: str,
    approximate: str = "none",
    alpha: float = 0.01,
    beta: float = 1.0,
    threshold: float = 20.0,
) -> SparseTensor:
    values = sparse(x)._values
    return x._with(
        activation(
            values, kind=kind, approximate=approximate, alpha=alpha, beta=beta, threshold=threshold
        )
    )


def relu(x: SparseTensor) -> SparseTensor:
    """``max(x, 0)``."""
    return sparse_activation(x, "relu")


def sigmoid(x: SparseTensor) -> SparseTensor:
    """``1 / (1 + exp(-x))``."""
    return sparse_activation(x, "sigmoid")


def silu(x: SparseTensor) -> SparseTensor:
    """``x * sigmoid(x)``."""
    return sparse_activation(x, "silu")


def tanh(x: SparseTensor) -> SparseTensor:
    """The hyperbolic tangent."""
    return sparse_activation(x, "tanh")


def gelu(x: SparseTensor, *, approximate: str = "none") -> SparseTensor:
    """``x * Phi(x)``: exact for ``'none'`` and ``'precise'``, else ``'tanh'`` or ``'fast'``."""
    return sparse_activation(x, "gelu", approximate)


def leaky_relu(x: SparseTensor, *, negative_slope: float = 0.01) -> SparseTensor:
    """``x`` from 0 up, else ``negative_slope * x``."""
    return sparse_activation(x, "leaky_relu", alpha=negative_slope)


def softplus(x: SparseTensor, *, beta: float = 1.0, threshold: float = 20.0) -> SparseTensor:
    """``log(1 + exp(beta * x)) / beta``, or ``x`` where ``beta * x > threshold``."""
    return sparse_activation(x, "softplus", beta=beta, threshold=threshold)


def _elu(x: mx.array, alpha: float) -> mx.array:
    # Clamped, or an overflow in the branch not taken would make the gradient NaN.
    return mx.where(x > 0, x, alpha * mx.expm1(mx.where(x > 0, 0, x)))


@observed
def elu(x: SparseTensor, *, alpha: float = 1.0) -> SparseTensor:
    """``x`` above 0, else ``alpha * (exp(x) - 1)``."""
    return _rowwise(x, lambda v: _elu(v, alpha))


@observed
def selu(x: SparseTensor) -> SparseTensor:
    """``1.0507 * elu(x, alpha=1.6733)``."""
    return _rowwise(x, lambda v: _SELU_SCALE * _elu(v, _SELU_ALPHA))


@observed
def prelu(x: SparseTensor, weight: ArrayLike | float) -> SparseTensor:
    """``x`` from 0 up, else ``weight * x``, with one weight or one per channel."""
    slope = as_array(weight, "weight")
    slope = (
        slope.reshape(1) if slope.size == 1 else per_channel(slope, sparse(x).channels, "weight")
    )
    return _rowwise(x, lambda v: mx.where(v >= 0, v, slope * v))


@observed
def binary_step(x: SparseTensor, *, threshold: float = 0.0) -> SparseTensor:
    """1 where ``x > threshold``, else 0."""
    return _rowwise(x, lambda v: v > threshold)


def dropout(x: SparseTensor, *, p: float = 0.5, training: bool = True) -> SparseTensor:
    """Zero each feature with chance ``p`` and scale the rest by ``1 / (1 - p)``."""
    if not 0 <= p < 1:
        raise ValueError(f"p must be at least 0 and below 1, got {p!r}")
    if not training or p == 0:
        return sparse(x)
    return _rowwise(x, lambda v: mx.where(mx.random.bernoulli(1 - p, v.shape), v / (1 - p), 0))
