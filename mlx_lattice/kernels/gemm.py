"""Gather-GEMM over a neighbour table: every convolution, and linear as the one-tap case."""

from typing import Any

import mlx.core as mx

from .autodiff import Operands, define, product_rule
from .channel import channel_sums
from .dispatch import backend
from .tables import Table


def gather_gemm(
    x: mx.array, weight: mx.array, bias: mx.array | None, table: Table, groups: int = 1
) -> mx.array:
    """``out[o] = bias + sum_k weight[:, k, :] @ x[table[k, o]]`` over the taps that ``o`` has.

    ``weight`` is ``(O, K, I / groups)`` in the type of ``x``, and ``bias`` is float32.
    """
    if x.shape[0] != table.sources:
        raise ValueError(f"expected features with {table.sources} rows, got shape {x.shape}")

    def vjp(grad: mx.array, _: mx.array, x: mx.array, weight: mx.array, bias: Any) -> list[Any]:
        return [
            _input_gradient(grad, weight, table, groups),
            gather_outer(x, grad, table, groups),
            None if bias is None else channel_sums(grad, grad)[0],
        ]

    def jvp(tangents: Operands, x: mx.array, weight: mx.array, _bias: Any) -> Any:
        total = mx.zeros((table.outputs, weight.shape[0]), x.dtype)
        if tangents[0] is not None or tangents[1] is not None:
            rule = product_rule(lambda x, weight: gather_gemm(x, weight, None, table, groups))
            total = rule(tangents[:2], x, weight)
        return total if tangents[2] is None else total + tangents[2].astype(x.dtype)

    result: mx.array = define(
        lambda x, weight, bias: backend().gather_gemm(x, weight, bias, table, groups),
        [x, weight, bias],
        again=lambda x, weight, bias: gather_gemm(x, weight, bias, table, groups),
        vjp=vjp,
        jvp=jvp,
    )
    return result


def _input_gradient(grad: mx.array, weight: mx.array, table: Table, groups: int) -> mx.array:
    outputs, taps, inputs = weight.shape
    if groups == 1:
        turned = weight.transpose(2, 1, 0)
    else:
        turned = weight.reshape(groups, outputs // groups, taps, inputs).transpose(0, 3, 2, 1)
        turned = turned.reshape(groups * inputs, taps, outputs // groups)
    if table.symmetric:
        return gather_gemm(grad, turned[:, ::-1], None, table, groups)
    return gather_gemm(grad, turned, None, table.inverse, groups)


def gather_outer(x: mx.array, grad: mx.array, table: Table, groups: int) -> mx.array:
    """The weight gradient of ``gather_gemm``, in float32."""

    def again(x: mx.array, grad: mx.array) -> mx.array:
        return gather_outer(x, grad, table, groups)

    def vjp(cotangent: mx.array, _output: mx.array, x: mx.array, grad: mx.array) -> list[mx.array]:
        weight = cotangent.astype(x.dtype)
        return [
            _input_gradient(grad, weight, table, groups),
            gather_gemm(x, weight, None, table, groups),
        ]

    result: mx.array = define(
        lambda x, grad: backend().gather_outer(x, grad, table, groups),
        [x, grad],
        again=again,
        vjp=vjp,
        jvp=product_rule(again),
    )
    return result
