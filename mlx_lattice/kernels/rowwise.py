"""Functions of one row or one element of a matrix. Only the CPU needs kernels of ours for them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from .autodiff import Operands, Rule, define, jvp_of, linear, vjp_of
from .backends import formulas
from .channel import channel_sums
from .dispatch import backend_name
from .extension import native
from .operands import ACTIVATIONS, Activation, Dropping


def _as_formula(kernel: Rule, formula: Rule, operands: Operands, vjp: Rule | None = None) -> Any:
    """A native kernel that takes from its formula every rule that it is not given."""

    def again(*operands: mx.array | None) -> Any:
        return define(
            kernel, operands, again=again, vjp=vjp or vjp_of(formula), jvp=jvp_of(formula)
        )

    return again(*operands)


def _pulled_back(formula: Rule, count: int = 1) -> Rule:
    """The first ``count`` gradients of a formula, given its operands and then the cotangent."""

    def gradient(*operands: Any) -> Any:
        grads = vjp_of(formula)(operands[-1], None, *operands[:-1])
        return grads[0] if count == 1 else tuple(grads[:count])

    return gradient


def _unary(kernel: Callable[[mx.array, Any], mx.array], formula: Rule, x: mx.array) -> mx.array:
    """``kernel(x, None)``, whose gradient is ``kernel(x, grad)``."""
    result: mx.array = _as_formula(
        lambda x: kernel(x, None),
        formula,
        [x],
        lambda grad, _y, x: [_as_formula(kernel, _pulled_back(formula), [x, grad])],
    )
    return result


def activate(x: mx.array, activation: Activation) -> mx.array:
    """The activation of each element."""
    formula = partial(formulas.activate, activation)
    if (name := backend_name()) != "native":
        return formulas.fused(activation)(x) if name == "metal" and x.size else formula(x)
    code, parameters = ACTIVATIONS.index(activation.kind), map(float, activation[1:])
    first, second = parameters
    return _unary(lambda x, grad: native.activate(x, None, grad, code, first, second), formula, x)


def prelu(x: mx.array, slopes: mx.array) -> mx.array:
    """A leaky ReLU with a float32 slope for each channel."""
    formula = partial(formulas.activate, Activation("leaky_relu"))
    if backend_name() != "native":
        return formula(x, slopes)

    def kernel(x: mx.array, slopes: mx.array, grad: mx.array | None = None) -> Any:
        return native.activate(x, slopes, grad, ACTIVATIONS.index("leaky_relu"), 0.0, 0.0)

    def vjp(grad: mx.array, _y: mx.array, x: mx.array, slopes: mx.array) -> list[mx.array]:
        by_x = _as_formula(kernel, _pulled_back(formula), [x, slopes, grad])
        return [by_x, channel_sums(grad, mx.minimum(x, 0))[1]]

    result: mx.array = _as_formula(kernel, formula, [x, slopes], vjp)
    return result


def dropout(x: mx.array, chance: float, whole_rows: bool = False) -> mx.array:
    """Zero elements, or whole rows, with this chance, and scale the rest to keep the mean."""
    if backend_name() != "native":
        return formulas.dropout(x, chance, whole_rows)
    fields = tuple(Dropping.drawn(chance))

    def again(x: mx.array) -> mx.array:
        forward = lambda x: native.dropout(x, fields, whole_rows)  # noqa: E731
        return linear(forward, x, again=again, transpose=again)

    return again(x)


def row_norm(
    x: mx.array, scale: mx.array | None, shift: mx.array | None, eps: float, centred: bool
) -> mx.array:
    """Layer norm if ``centred``, else RMS norm, which has no shift. The vectors are float32."""
    formula = partial(formulas.row_norm, eps=eps, centred=centred)
    if (name := backend_name()) != "native":
        if name == "metal" and x.size:
            return formulas.fast_row_norm(x, scale, shift, eps=eps, centred=centred)
        return formula(x, scale, shift)

    def gradients(x: mx.array, scale: Any, grad: mx.array) -> Any:
        ones = mx.ones(x.shape[1]) if scale is None else scale
        return _pulled_back(formula, 3)(x, ones, mx.zeros(x.shape[1]), grad)

    result: mx.array = _as_formula(
        lambda x, scale, shift: native.row_norm(x, scale, shift, None, eps, centred)[0],
        formula,
        [x, scale, shift],
        lambda grad, _y, x, scale, _shift: _as_formula(
            lambda x, scale, grad: tuple(native.row_norm(x, scale, None, grad, eps, centred)),
            gradients,
            [x, scale, grad],
        ),
    )
    return result


def softmax(x: mx.array, logarithm: bool = False) -> mx.array:
    """The softmax of each row, or its logarithm."""
    formula = partial(formulas.softmax, logarithm=logarithm)
    if backend_name() != "native":
        return formula(x)
    return _unary(lambda x, grad: native.softmax(x, grad, logarithm), formula, x)


def cross_entropy(
    logits: mx.array,
    targets: mx.array,
    class_weights: mx.array | None,
    smoothing: float,
    ignored: int,
) -> mx.array:
    """Each row's float32 loss. ``targets`` are int32 labels, or chances typed like the logits."""
    formula = partial(formulas.cross_entropy, smoothing=smoothing, ignored=ignored)
    if backend_name() != "native":
        return formula(logits, targets, class_weights)

    def kernel(logits: mx.array, targets: mx.array, weights: Any, grad: Any = None) -> Any:
        return native.cross_entropy(logits, targets, weights, grad, smoothing, ignored)

    def vjp(grad: mx.array, losses: mx.array, *operands: Any) -> list[Any]:
        by_logits = _as_formula(kernel, _pulled_back(formula), [*operands, grad])
        return [by_logits, *vjp_of(formula)(grad, losses, *operands)[1:]]

    result: mx.array = _as_formula(kernel, formula, [logits, targets, class_weights], vjp)
    return result
