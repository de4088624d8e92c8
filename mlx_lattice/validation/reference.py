"""Plain dense kernels on MLX arrays. They share no code with the ops that they judge."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import mlx.core as mx

type Axes = int | Sequence[int]
type Pair = int | Sequence[int]

EPS = 1e-5


def matrix_multiply(a: mx.array, b: mx.array) -> mx.array:
    """``a @ b``; integers stay integers."""
    if mx.issubdtype(mx.result_type(a, b), mx.inexact):
        return a @ b
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}")
    total = (left[..., None] * right[..., None, :, :]).sum(axis=-2)
    return total.squeeze([axis for axis, side in ((-2, a), (-1, b)) if side.ndim == 1])


def dot_product(a: mx.array, b: mx.array) -> mx.array:
    """NumPy's ``dot``, for vectors and matrices."""
    return a * b if 0 in (a.ndim, b.ndim) else matrix_multiply(a, b)


def _full_convolution(x: mx.array, kernel: mx.array, axes: int) -> mx.array:
    if x.ndim != axes or kernel.ndim != axes or 0 in (x.size, kernel.size):
        raise ValueError(
            f"expected two non-empty {axes}-D arrays, got {x.shape} and {kernel.shape}"
        )
    shifted = (
        mx.pad(x * kernel[tap], [(j, size - 1 - j) for j, size in zip(tap, kernel.shape)])
        for tap in product(*map(range, kernel.shape))
    )
    return sum(shifted, next(shifted))


def convolve(x: mx.array, kernel: mx.array) -> mx.array:
    """The full 1-D convolution."""
    return _full_convolution(x, kernel, 1)


def convolve2d(x: mx.array, kernel: mx.array) -> mx.array:
    """The full 2-D convolution."""
    return _full_convolution(x, kernel, 2)


def convolve_scalesim(x: mx.array, kernel: mx.array) -> mx.array:
    """NCHW cross-correlated with OIHW, at stride 1 and without padding."""
    if x.ndim != 4 or kernel.ndim != 4 or x.shape[1] != kernel.shape[1]:
        raise ValueError(
            f"expected NCHW and OIHW with equal C and I, got {x.shape} and {kernel.shape}"
        )
    rows, columns = (size - k + 1 for size, k in zip(x.shape[2:], kernel.shape[2:]))
    if min(rows, columns) < 1:
        raise ValueError(f"the kernel {kernel.shape} is larger than the input {x.shape}")
    terms = (
        matrix_multiply(
            x[:, :, i : i + rows, j : j + columns].transpose(0, 2, 3, 1), kernel[:, :, i, j].T
        )
        for i, j in product(*map(range, kernel.shape[2:]))
    )
    return sum(terms, next(terms)).transpose(0, 3, 1, 2)


def vector_add(a: mx.array, b: mx.array) -> mx.array:
    return a + b


def vector_sub(a: mx.array, b: mx.array) -> mx.array:
    return a - b


def vector_mul(a: mx.array, b: mx.array) -> mx.array:
    return a * b


def vector_div(a: mx.array, b: mx.array) -> mx.array:
    return a / b


def vector_and(a: mx.array, b: mx.array) -> mx.array:
    return a & b


def vector_or(a: mx.array, b: mx.array) -> mx.array:
    return a | b


def vector_shl(a: mx.array, b: mx.array) -> mx.array:
    return a << b


def vector_shr(a: mx.array, b: mx.array) -> mx.array:
    return a >> b


def relu(x: mx.array) -> mx.array:
    return mx.maximum(x, 0)


def sigmoid(x: mx.array) -> mx.array:
    return mx.sigmoid(x)


def tanh(x: mx.array) -> mx.array:
    return mx.tanh(x)


def leaky_relu(x: mx.array, alpha: float | mx.array = 0.1) -> mx.array:
    return mx.where(x > 0, x, alpha * x)


def elu(x: mx.array, alpha: float = 1.0) -> mx.array:
    return mx.where(x > 0, x, alpha * (mx.exp(mx.minimum(x, 0)) - 1))


def selu(
    x: mx.array, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805
) -> mx.array:
    return scale * elu(x, alpha)


def parametric_relu(x: mx.array, alpha: float | mx.array = 0.25) -> mx.array:
    return leaky_relu(x, alpha)


def binary_step(x: mx.array, threshold: float = 0.0) -> mx.array:
    return (x > threshold).astype(x.dtype)


def linear(x: mx.array, slope: float = 1.0, bias: float = 0.0) -> mx.array:
    return slope * x + bias


def _axes(x: mx.array, axis: Axes) -> list[int]:
    listed = [axis] if isinstance(axis, int) else list(axis)
    if not all(-x.ndim <= a < x.ndim for a in listed):
        raise ValueError(f"axis {axis} is out of range for shape {x.shape}")
    return sorted(a % x.ndim for a in listed)


def _along(values: mx.array | float, x: mx.array, axes: list[int]) -> mx.array | float:
    """Parameters shaped to run along some axes of ``x``."""
    if not isinstance(values, mx.array) or values.size == 1 or values.ndim == x.ndim:
        return values
    return values.reshape([size if a in axes else 1 for a, size in enumerate(x.shape)])


def _standardized(x: mx.array, axes: list[int], eps: float) -> mx.array:
    return (x - x.mean(axes, keepdims=True)) / mx.sqrt(x.var(axes, keepdims=True) + eps)


def batch_norm(
    x: mx.array,
    gamma: mx.array,
    beta: mx.array,
    running_mean: mx.array,
    running_var: mx.array,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = EPS,
    axis: int = -1,
) -> tuple[mx.array, mx.array, mx.array]:
    """The output, running mean and running variance, for channels along ``axis``."""
    channel, mean, var = _axes(x, axis), running_mean, running_var
    if training:
        others = [a for a in range(x.ndim) if a not in channel]
        mean, var = x.mean(others), x.var(others)
        running_mean = (1 - momentum) * running_mean + momentum * mean
        running_var = (1 - momentum) * running_var + momentum * var
    gain, shift, centre, spread = (
        _along(v, x, channel) for v in (gamma, beta, mean, mx.sqrt(var + eps))
    )
    return (x - centre) / spread * gain + shift, running_mean, running_var


def batch_norm_simple_training(x: mx.array, axis: int = -1, eps: float = EPS) -> mx.array:
    return _standardized(x, [a for a in range(x.ndim) if a not in _axes(x, axis)], eps)


def batch_norm_simple_inference(x: mx.array, axis: int = -1, eps: float = EPS) -> mx.array:
    _axes(x, axis)
    return x / math.sqrt(1 + eps)


def layer_norm(
    x: mx.array, gamma: mx.array | float, beta: mx.array | float, axis: Axes = -1, eps: float = EPS
) -> mx.array:
    axes = _axes(x, axis)
    return _standardized(x, axes, eps) * _along(gamma, x, axes) + _along(beta, x, axes)


def layer_norm_simple(x: mx.array, axis: Axes = -1, eps: float = EPS) -> mx.array:
    return layer_norm(x, 1.0, 0.0, axis, eps)


def rms_norm(x: mx.array, gamma: mx.array | float, axis: Axes = -1, eps: float = EPS) -> mx.array:
    axes = _axes(x, axis)
    return x / mx.sqrt(mx.square(x).mean(axes, keepdims=True) + eps) * _along(gamma, x, axes)


def rms_norm_simple(x: mx.array, axis: Axes = -1, eps: float = EPS) -> mx.array:
    return rms_norm(x, 1.0, axis, eps)


def instance_norm(
    x: mx.array,
    gamma: mx.array | float = 1.0,
    beta: mx.array | float = 0.0,
    axis: int = 1,
    eps: float = EPS,
) -> mx.array:
    """Over every axis but the first, which is the sample, and the channel ``axis``."""
    channel = _axes(x, axis)
    unit = _standardized(x, [a for a in range(1, x.ndim) if a not in channel], eps)
    return unit * _along(gamma, x, channel) + _along(beta, x, channel)


def _pool(
    x: mx.array,
    pool_size: Pair,
    strides: Pair | None,
    padding: str,
    fill: float,
    reduce: Callable[..., mx.array],
) -> mx.array:
    window, steps = (
        (v, v) if isinstance(v, int) else v
        for v in (pool_size, pool_size if strides is None else strides)
    )
    if x.ndim != 4 or padding.upper() not in ("VALID", "SAME") or min(*window, *steps) < 1:
        raise ValueError(
            f"expected NCHW, positive sizes and VALID or SAME, got {x.shape} and {padding!r}"
        )
    if padding.upper() == "SAME":
        extra = [
            max((-(-n // s) - 1) * s + k - n, 0) for n, k, s in zip(x.shape[2:], window, steps)
        ]
        x = mx.pad(
            x, [(0, 0), (0, 0), *((e // 2, e - e // 2) for e in extra)], constant_values=fill
        )
    rows, columns = (max(n - k + 1, 0) for n, k in zip(x.shape[2:], window))
    shifted = [
        x[:, :, i : i + rows : steps[0], j : j + columns : steps[1]]
        for i, j in product(*map(range, window))
    ]
    return reduce(mx.stack(shifted), axis=0)


def max_pooling(
    x: mx.array, pool_size: Pair = (2, 2), strides: Pair | None = None, padding: str = "VALID"
) -> mx.array:
    """On NCHW. The stride defaults to the window."""
    lowest = -math.inf if mx.issubdtype(x.dtype, mx.floating) else mx.iinfo(x.dtype).min
    return _pool(x, pool_size, strides, padding, lowest, mx.max)


def avg_pooling(
    x: mx.array, pool_size: Pair = (2, 2), strides: Pair | None = None, padding: str = "VALID"
) -> mx.array:
    """Like ``max_pooling``. The sum is divided by the full window, padding included."""
    return _pool(x, pool_size, strides, padding, 0, mx.mean)


def broadcast_to_dim(x: mx.array, dim: int | Sequence[int]) -> mx.array:
    """``x`` broadcast to a shape."""
    return mx.broadcast_to(mx.asarray(x), (dim,) if isinstance(dim, int) else tuple(dim))
