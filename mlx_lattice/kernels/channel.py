"""Per-channel sums and affine maps, and the normalisation that is made of the two."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx
import numpy as np

from .autodiff import define, jvp_of
from .backends import norm, portable
from .dispatch import backend

type PerChannel = mx.array | float


@lru_cache(maxsize=256)
def _constant(channels: int, value: float) -> mx.array:
    return mx.array(np.full(channels, value, np.float32))


def _stack(channels: int, *rows: PerChannel) -> mx.array:
    """In as few MLX ops as can be: for a small layer, their fixed cost exceeds the kernel's."""
    vectors = [row if isinstance(row, mx.array) else _constant(channels, row) for row in rows]
    return mx.concatenate(vectors).reshape(len(rows), channels)


def channel_sums(
    a: mx.array, b: mx.array, a_centre: PerChannel = 0, b_centre: PerChannel = 0
) -> mx.array:
    """``[sum(a - a_centre), sum((a - a_centre) * (b - b_centre))]`` over the rows, in float32."""
    return _channel_sums(a, b, _stack(a.shape[1], a_centre, b_centre))


def _channel_sums(a: mx.array, b: mx.array, centres: mx.array) -> mx.array:
    def vjp(grad: mx.array, sums: mx.array, a: mx.array, b: mx.array, at: mx.array) -> list[Any]:
        by_a_centre = a.shape[0] * grad[0] + grad[1] * channel_sums(b, b, at[1])[0]
        return [
            affine(b, centre=at[1], scale=grad[1], shift=grad[0]),
            affine(a, centre=at[0], scale=grad[1]),
            -mx.stack([by_a_centre, grad[1] * sums[0]]),
        ]

    result: mx.array = define(
        lambda a, b, centres: backend().channel_sums(a, b, centres),
        [a, b, centres],
        again=_channel_sums,
        vjp=vjp,
        jvp=jvp_of(portable.channel_sums),
    )
    return result


def affine(
    x: mx.array,
    *,
    centre: PerChannel = 0,
    scale: PerChannel = 1,
    shift: PerChannel = 0,
    residual: mx.array | None = None,
    relu: bool = False,
) -> mx.array:
    """``(x - centre) * scale + shift + residual``, then ReLU if asked."""
    return _affine(x, _stack(x.shape[1], centre, scale, shift, 1), residual, relu)


def _affine(x: mx.array, coefficients: mx.array, residual: mx.array | None, relu: bool) -> mx.array:
    def vjp(grad: mx.array, y: mx.array, x: mx.array, by: mx.array, residual: Any) -> list[Any]:
        grad = _gate(grad, y) if relu else grad
        sums = channel_sums(grad, x, 0, by[0])
        by_residual = 0 if residual is None else channel_sums(grad, residual)[1]
        return [
            affine(grad, scale=by[1]),
            _stack(x.shape[1], -by[1] * sums[0], sums[1], sums[0], by_residual),
            None if residual is None else affine(grad, scale=by[3]),
        ]

    result: mx.array = define(
        lambda *operands: backend().affine(operands[0], operands[1], operands[2], relu),
        [x, coefficients, residual],
        again=lambda *operands: _affine(operands[0], operands[1], operands[2], relu),
        vjp=vjp,
        jvp=jvp_of(lambda x, by, residual: portable.affine(x, by, residual, relu)),
    )
    return result


def relu(x: mx.array) -> mx.array:
    """``max(x, 0)``, keeping NaN."""
    result: mx.array = define(
        lambda x: backend().affine(x, _stack(x.shape[1], 0, 1, 0, 0), None, True),
        [x],
        again=relu,
        vjp=lambda grad, y, _x: [_gate(grad, y)],
        jvp=lambda tangents, x: _gate(tangents[0], x),
    )
    return result


def _gate(grad: mx.array, y: mx.array) -> mx.array:
    """``grad`` where ``y`` is positive."""
    result: mx.array = define(
        lambda grad, y: backend().join_rows(grad, y, "gate", (None, None), (0, 0)),
        [grad, mx.stop_gradient(y)],
        again=_gate,
        vjp=lambda cotangent, _output, _grad, y: [_gate(cotangent, y), None],
        jvp=lambda tangents, _grad, y: _gate(tangents[0], y),
    )
    return result


def moments(x: mx.array) -> tuple[mx.array, mx.array]:
    """Each channel's float32 mean and variance (divisor N); both are 0 with no rows."""
    return norm.moments(_channel_sums, x)


def normalize(
    x: mx.array, scale: mx.array, shift: mx.array, residual: mx.array | None, eps: float, relu: bool
) -> norm.Triple:
    """Batch normalisation by the rows' own statistics, with residual and ReLU: (y, mean, var)."""

    # Three passes over the features, where differentiating the composition would take five.
    def vjp(grads: Any, outputs: Any, x: mx.array, scale: mx.array, *_: Any) -> list[Any]:
        y, mean, var = outputs
        grad = _gate(grads[0], y) if relu else grads[0]
        return [*_normalize_gradient([x, scale, mean, var, grad, *grads[1:]], eps), grad]

    def composed(x: mx.array, scale: mx.array, shift: mx.array, residual: Any) -> norm.Triple:
        return norm.normalize(_channel_sums, _affine, x, scale, shift, residual, eps, relu)

    result: norm.Triple = define(
        lambda x, scale, shift, residual: backend().normalize(x, scale, shift, residual, eps, relu),
        [x, scale, shift, residual],
        again=lambda x, scale, shift, residual: normalize(x, scale, shift, residual, eps, relu),
        vjp=vjp,
        jvp=jvp_of(composed),
    )
    return result


def _normalize_gradient(arrays: Sequence[mx.array], eps: float) -> norm.Triple:
    composed = partial(norm.normalize_gradient, _channel_sums, _affine, eps=eps)
    result: norm.Triple = define(
        lambda x, scale, mean, var, grad, by_mean, by_var: backend().normalize_gradient(
            x, scale, mean, var, grad, by_mean, by_var, eps
        ),
        arrays,
        again=lambda *arrays: _normalize_gradient(arrays, eps),
        vjp=lambda grads, _outputs, *arrays: mx.vjp(composed, list(arrays), list(grads))[1],
        jvp=jvp_of(composed),
    )
    return result
