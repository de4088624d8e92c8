"""Batch normalization and its gradient, out of whichever ``channel_sums`` and ``affine`` are given.

The portable back end runs these, and the derivative rules differentiate them. The other two do the
same arithmetic inside their kernels, because the fifty small ops between the passes would cost more
than the passes.
"""

from collections.abc import Callable

import mlx.core as mx

from ..operands import Running

type Pass = Callable[..., mx.array]
type ThreeArrays = tuple[mx.array, mx.array, mx.array]
type Normalized = tuple[mx.array, mx.array, mx.array, mx.array]
"""The result, its ``(2, C)`` mean and variance, and the running ones moved towards them."""


def moments(channel_sums: Pass, x: mx.array) -> tuple[mx.array, mx.array]:
    rows = x.shape[0]
    if rows == 0:
        return mx.zeros(x.shape[1]), mx.zeros(x.shape[1])
    # Sums about a sample's mean need one pass and lose nothing to cancellation.
    near = mx.stop_gradient(x[:: max(1, rows // 32)].astype(mx.float32).mean(axis=0))
    first, second = channel_sums(x, x, mx.stack([near, near])) / rows
    var = second - first * first
    return near + first, mx.where(var < 0, 0, var)  # mx.maximum has no derivative at 0


def moved(running: Running, mean: mx.array, var: mx.array) -> tuple[mx.array, mx.array]:
    return (
        running.mean + running.momentum * (mx.stop_gradient(mean) - running.mean),
        running.var + running.momentum * (mx.stop_gradient(var) - running.var),
    )


def normalize(
    channel_sums: Pass,
    affine: Pass,
    x: mx.array,
    scale: mx.array,
    shift: mx.array,
    residual: mx.array | None,
    running: Running,
    eps: float,
    relu: bool,
) -> Normalized:
    mean, var = moments(channel_sums, x)
    coefficients = mx.stack([mean, scale * mx.rsqrt(var + eps), shift, mx.ones_like(mean)])
    y = affine(x, coefficients, residual, relu)
    return y, mx.stack([mean, var]), *moved(running, mean, var)


def normalize_gradient(
    channel_sums: Pass,
    affine: Pass,
    x: mx.array,
    scale: mx.array,
    mean: mx.array,
    var: mx.array,
    grad: mx.array,
    eps: float,
) -> ThreeArrays:
    """The gradients of x, scale and shift, from that of the result before any ReLU."""
    rows = max(x.shape[0], 1)
    by_shift, product = channel_sums(grad, x, mx.stack([mx.zeros_like(mean), mean]))
    inverse = mx.rsqrt(var + eps)
    gain, by_scale = scale * inverse, product * inverse
    slope, offset = -gain * inverse * by_scale / rows, -gain * by_shift / rows
    return affine(x, mx.stack([mean, slope, offset, gain]), grad, False), by_scale, by_shift
