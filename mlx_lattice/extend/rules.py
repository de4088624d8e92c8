"""Derivative rules for a function that MLX cannot differentiate itself."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from ..kernels import define

type Gradients = mx.array | Sequence[mx.array | None] | None


def differentiable(
    forward: Callable[..., mx.array],
    *,
    vjp: Callable[..., Gradients],
    jvp: Callable[..., mx.array] | None = None,
) -> Callable[..., mx.array]:
    """``forward`` with rules for ``mx.grad``, ``mx.jvp`` and ``mx.vmap``.

    An op made of kernels and MLX ops is differentiable already. This is for a kernel of your own,
    or for a gradient that is to differ from the true one. If the rules are differentiable in turn,
    higher derivatives work too. ``mx.vmap`` runs ``forward`` once for each element.

    Args:
        forward: Takes arrays by position and gives one array. Close over tables and options.
        vjp: ``vjp(cotangent, output, *operands)`` gives one gradient for each operand, shaped like
            it. None means zero.
        jvp: ``jvp(tangents, *operands)`` gives the output's tangent. An operand's own tangent may
            be None. By default it is worked out from ``vjp``, which must then be differentiable.
    """

    def gradients(cotangent: mx.array, output: mx.array, *operands: mx.array) -> list[Any]:
        given = vjp(cotangent, output, *operands)
        grads = [given] if given is None or isinstance(given, mx.array) else list(given)
        wanted = [operand.shape for operand in operands]
        if len(grads) != len(wanted) or any(
            grad is not None and grad.shape != shape for grad, shape in zip(grads, wanted)
        ):
            got = [None if grad is None else grad.shape for grad in grads]
            raise ValueError(f"vjp must give gradients of shapes {wanted}, got {got}")
        return grads

    def transposed(tangents: Sequence[mx.array | None], *operands: mx.array) -> mx.array:
        output = ruled(*operands)

        def paired(cotangent: mx.array) -> mx.array:
            pairs = zip(gradients(cotangent, output, *operands), tangents)
            terms = [(g * t).sum() for g, t in pairs if g is not None and t is not None]
            return mx.array(0.0) + sum(terms)

        tangent: mx.array = mx.grad(paired)(mx.zeros_like(output))
        return tangent

    @functools.wraps(forward)
    def ruled(*operands: mx.array) -> mx.array:
        if not all(isinstance(operand, mx.array) for operand in operands):
            raise ValueError("a differentiable function takes only MLX arrays; close over the rest")
        result: mx.array = define(
            forward, operands, again=ruled, vjp=gradients, jvp=jvp or transposed
        )
        return result

    return ruled
