"""The row-wise kernels as MLX's own ops, which is how they run anywhere but on the native back end.

Each computes in float32 and leaves its derivatives to MLX.
"""

import functools
import math
from collections.abc import Callable

import mlx.core as mx

from ..operands import Activation


def _curve(x: mx.array, activation: Activation, slopes: mx.array | None) -> mx.array:
    kind, first, second = activation
    match kind:
        case "sigmoid":
            return mx.sigmoid(x)
        case "silu":
            return x * mx.sigmoid(x if first == 1 else first * x)
        case "gelu":
            return x / 2 * (1 + mx.erf(x / math.sqrt(2)))
        case "gelu_tanh":
            return x / 2 * (1 + mx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        case "leaky_relu":
            return mx.where(x >= 0, x, (first if slopes is None else slopes) * x)
        case "tanh":
            return mx.tanh(x)
        case "softplus":
            return mx.where(first * x > second, x, mx.logaddexp(first * x, 0) / first)
        case "elu":  # clamped, or an overflow in the branch not taken would make the gradient NaN
            return second * mx.where(x > 0, x, first * mx.expm1(mx.where(x > 0, 0, x)))
    return x > first


def activate(activation: Activation, x: mx.array, slopes: mx.array | None = None) -> mx.array:
    return _curve(x.astype(mx.float32), activation, slopes).astype(x.dtype)


@functools.lru_cache(maxsize=64)
def fused(activation: Activation) -> Callable[[mx.array], mx.array]:
    """``activate`` as one GPU kernel, for any shape."""
    return mx.compile(lambda x: activate(activation, x), shapeless=True)


def dropout(x: mx.array, chance: float, whole_rows: bool) -> mx.array:
    kept = mx.random.bernoulli(1 - chance, (x.shape[0], 1) if whole_rows else x.shape)
    return mx.where(kept, x.astype(mx.float32) / (1 - chance), 0).astype(x.dtype)


def row_norm(
    x: mx.array, scale: mx.array | None, shift: mx.array | None, *, eps: float, centred: bool
) -> mx.array:
    wide = x.astype(mx.float32)
    wide = wide - wide.mean(axis=1, keepdims=True) if centred else wide
    y = wide * mx.rsqrt((wide * wide).mean(axis=1, keepdims=True) + eps)
    y = y if scale is None else y * scale
    return (y if shift is None else y + shift).astype(x.dtype)


def fast_row_norm(
    x: mx.array, scale: mx.array | None, shift: mx.array | None, *, eps: float, centred: bool
) -> mx.array:
    """``row_norm`` by MLX's fused kernels. They would sum a parameter's gradient in x's type."""
    wide = x.astype(mx.float32)
    y = (
        mx.fast.layer_norm(wide, scale, shift, eps)
        if centred
        else mx.fast.rms_norm(wide, scale, eps)
    )
    return y.astype(x.dtype)


def softmax(x: mx.array, *, logarithm: bool) -> mx.array:
    wide = x.astype(mx.float32)
    if not x.size:
        return x
    if not logarithm:
        return mx.softmax(wide, axis=1).astype(x.dtype)
    wide = wide - mx.stop_gradient(wide.max(axis=1, keepdims=True))
    return (wide - mx.logsumexp(wide, axis=1, keepdims=True)).astype(x.dtype)


def cross_entropy(
    logits: mx.array,
    targets: mx.array,
    class_weights: mx.array | None,
    *,
    smoothing: float,
    ignored: int,
) -> mx.array:
    classes, wide = logits.shape[1], logits.astype(mx.float32)
    if targets.ndim == 1:
        labels = mx.stop_gradient(targets)[:, None]
        spoiled = mx.where((labels >= 0) & (labels < classes), 1, mx.nan)
        counted = mx.not_equal(labels, ignored)
        wide = mx.where(counted, wide, 0)
        chances = mx.equal(labels, mx.arange(classes)) * (1 - smoothing) + smoothing / classes
        chances = mx.where(counted, chances * spoiled, 0)
    else:
        chances = targets.astype(mx.float32) * (1 - smoothing) + smoothing / classes
    chances = chances if class_weights is None else chances * class_weights
    logs = softmax(wide, logarithm=True)
    return -(chances * mx.where(mx.equal(chances, 0) & mx.isinf(logs), 0, logs)).sum(axis=1)
