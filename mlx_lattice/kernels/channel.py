"""Per-channel sums and affine maps, and the normalization that is made of the two."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from .autodiff import Operands, Rule, define, jvp_of, vjp_of
from .backends import norm, portable
from .dispatch import backend
from .operands import Epilogue, Running
from .values import cached_constant, may_be_in_transform

type PerChannel = mx.array | float


@cached_constant
def constant(channels: int, value: float) -> mx.array:
    """One float32 value for every channel. It is shared, and not to be assigned to."""
    return mx.array(np.full(channels, value, np.float32))


def _stack(channels: int, *rows: PerChannel) -> mx.array:
    """In as few MLX ops as can be: for a small layer, their fixed cost exceeds the kernel's."""
    vectors = [row if isinstance(row, mx.array) else constant(channels, row) for row in rows]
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


def _affine_backward(
    grad: mx.array, gate: mx.array | None, x: mx.array, by: mx.array, residual: mx.array | None
) -> list[Any]:
    grad = grad if gate is None else _gate(grad, gate)
    sums = channel_sums(grad, x, 0, by[0])
    by_residual = 0 if residual is None else channel_sums(grad, residual)[1]
    return [
        affine(grad, scale=by[1]),
        _stack(x.shape[1], -by[1] * sums[0], sums[1], sums[0], by_residual),
        None if residual is None else affine(grad, scale=by[3]),
    ]


def affine_backward(
    grad: mx.array, x: mx.array, centre: PerChannel, scale: PerChannel, gate: mx.array | None
) -> tuple[mx.array, ...]:
    """The gradients of ``x``, the centre, the scale and the shift. ``gate`` is a ReLU's result."""
    by_x, by, _ = _affine_backward(grad, gate, x, _stack(x.shape[1], centre, scale, 0, 1), None)
    return by_x, by[0], by[1], by[2]


def _affine(x: mx.array, coefficients: mx.array, residual: mx.array | None, relu: bool) -> mx.array:
    result: mx.array = define(
        lambda *operands: backend().affine(operands[0], operands[1], operands[2], relu),
        [x, coefficients, residual],
        again=lambda *operands: _affine(operands[0], operands[1], operands[2], relu),
        vjp=lambda grad, y, *operands: _affine_backward(grad, y if relu else None, *operands),
        jvp=jvp_of(lambda x, by, residual: portable.affine(x, by, residual, relu)),
    )
    return result


def relu(x: mx.array) -> mx.array:
    """``max(x, 0)``, keeping NaN."""
    result: mx.array = define(
        lambda x: backend().finish(x, Epilogue(relu=True)),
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


def with_epilogue(
    forward: Rule, unfinished: Rule, operands: Sequence[mx.array], epilogue: Epilogue
) -> mx.array:
    """``forward(*operands, epilogue)``, a kernel that applies the epilogue to what it computes.

    ``unfinished(*operands)`` is that value, differentiably.
    """
    if not may_be_in_transform():
        return forward(*operands, epilogue)  # type: ignore[no-any-return]
    count = len(operands)

    def like(arrays: Operands) -> Epilogue:
        return epilogue._replace(**dict(zip(Epilogue._fields, arrays[count:])))  # type: ignore[arg-type]

    def composed(*arrays: Any, relu: bool = epilogue.relu) -> mx.array:
        y, (bias, mean, var, scale, shift, residual) = unfinished(*arrays[:count]), arrays[count:]
        if mean is None:
            return affine(y, shift=0 if bias is None else bias, residual=residual, relu=relu)
        centre, gain = mean if bias is None else mean - bias, scale * mx.rsqrt(var + epilogue.eps)
        return affine(y, centre=centre, scale=gain, shift=shift, residual=residual, relu=relu)

    def vjp(grad: mx.array, y: mx.array, *arrays: Any) -> Any:
        before_relu = vjp_of(lambda *arrays: composed(*arrays, relu=False))
        return before_relu(_gate(grad, y) if epilogue.relu else grad, None, *arrays)

    result: mx.array = define(
        lambda *arrays: forward(*arrays[:count], like(arrays)),
        [*operands, *epilogue.arrays],
        again=lambda *arrays: with_epilogue(forward, unfinished, arrays[:count], like(arrays)),
        vjp=vjp,
        jvp=jvp_of(composed),
    )
    return result


def finish(x: mx.array, epilogue: Epilogue) -> mx.array:
    """An epilogue on its own: batch normalization by stored statistics, in one pass."""
    return with_epilogue(
        lambda x, epilogue: backend().finish(x, epilogue), lambda x: x, [x], epilogue
    )


def normalize(
    x: mx.array,
    scale: mx.array,
    shift: mx.array,
    residual: mx.array | None,
    running: Running,
    eps: float,
    relu: bool,
) -> norm.Normalized:
    """Batch normalization by the rows' own statistics, with residual and ReLU.

    Only the first result has a gradient. Without rows, the running statistics mean nothing.
    """

    def on(function: Rule) -> Rule:
        return lambda *arrays: function(
            *arrays[:4], Running(arrays[4], arrays[5], running.momentum), eps, relu
        )

    # Two passes over the features, where differentiating the composition would take five.
    def vjp(grads: Any, outputs: Any, x: mx.array, scale: mx.array, *rest: Any) -> list[Any]:
        grad, gate = grads[0], outputs[0] if relu else None
        if gate is not None and rest[1] is not None:  # the residual needs it gated too
            grad, gate = _gate(grad, gate), None
        return [*normalize_backward(x, scale, outputs[1], grad, gate, eps), grad, None, None]

    result: norm.Normalized = define(
        on(lambda *arguments: backend().normalize(*arguments)),
        [x, scale, shift, residual, running.mean, running.var],
        again=on(normalize),
        vjp=vjp,
        jvp=jvp_of(on(partial(norm.normalize, _channel_sums, _affine))),
    )
    return result


def normalize_backward(
    x: mx.array, scale: mx.array, saved: mx.array, grad: mx.array, gate: mx.array | None, eps: float
) -> norm.ThreeArrays:
    def composed(x: mx.array, scale: mx.array, _saved: Any, grad: mx.array, gate: Any) -> Any:
        grad = grad if gate is None else _gate(grad, gate)
        return norm.normalize_gradient(_channel_sums, _affine, x, scale, *moments(x), grad, eps)

    result: norm.ThreeArrays = define(
        lambda x, scale, saved, grad, gate: backend().normalize_gradient(
            x, scale, saved, grad, gate, eps
        ),
        [x, scale, saved, grad, gate],
        again=partial(normalize_backward, eps=eps),
        vjp=vjp_of(composed),
        jvp=jvp_of(composed),
    )
    return result
