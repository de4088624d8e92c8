"""Batch normalisation and its gradient, out of whichever ``channel_sums`` and ``affine`` are given.

Metal and the portable back end run these, and the derivative rules differentiate them. The native
back end does the same arithmetic in one primitive each, because on the CPU the fifty small ops
between the passes would cost more than the passes.
"""

from collections.abc import Callable

import mlx.core as mx

type Pass = Callable[..., mx.array]
type Triple = tuple[mx.array, mx.array, mx.array]


def moments(channel_sums: Pass, x: mx.array) -> tuple[mx.array, mx.array]:
    rows = x.shape[0]
    if rows == 0:
        return mx.zeros(x.shape[1]), mx.zeros(x.shape[1])
    # Sums about a sample's mean need one pass and lose nothing to cancellation.
    near = mx.stop_gradient(x[:: max(1, rows // 32)].astype(mx.float32).mean(axis=0))
    first, second = channel_sums(x, x, mx.stack([near, near])) / rows
    var = second - first * first
    return near + first, mx.where(var < 0, 0, var)  # mx.maximum has no derivative at 0


def normalize(
    channel_sums: Pass,
    affine: Pass,
    x: mx.array,
    scale: mx.array,
    shift: mx.array,
    residual: mx.array | None,
    eps: float,
    relu: bool,
) -> Triple:
    """The result, the mean and the variance."""
    mean, var = moments(channel_sums, x)
    coefficients = mx.stack([mean, scale * mx.rsqrt(var + eps), shift, mx.ones_like(mean)])
    return affine(x, coefficients, residual, relu), mean, var


def normalize_gradient(
    channel_sums: Pass,
    affine: Pass,
    x: mx.array,
    scale: mx.array,
    mean: mx.array,
    var: mx.array,
    grad: mx.array,
    by_mean: mx.array,
    by_var: mx.array,
    eps: float,
) -> Triple:
    """The gradients of x, scale and shift, from those of the three results before any ReLU."""
    rows = max(x.shape[0], 1)
    by_shift, product = channel_sums(grad, x, mx.stack([mx.zeros_like(mean), mean]))
    inverse = mx.rsqrt(var + eps)
    gain, by_scale = scale * inverse, product * inverse
    slope = (2 * by_var - gain * inverse * by_scale) / rows
    offset = (by_mean - gain * by_shift) / rows
    return affine(x, mx.stack([mean, slope, offset, gain]), grad, False), by_scale, by_shift
