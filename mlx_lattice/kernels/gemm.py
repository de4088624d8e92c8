"""Gather-GEMM over a neighbour table: every convolution, and linear as the one-tap case."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from .autodiff import Operands, define, product_rule
from .channel import channel_sums, with_epilogue
from .dispatch import backend
from .operands import NO_EPILOGUE, Epilogue, Filters, PackedWeight
from .tables import Table


def gather_gemm(
    x: mx.array, weight: Filters, table: Table, groups: int = 1, epilogue: Epilogue = NO_EPILOGUE
) -> mx.array:
    """``out[o] = epilogue(sum_k weight[:, k, :] @ x[table[k, o]])`` over the taps that ``o`` has.

    ``weight`` is ``(O, K, I / groups)``. It is rounded to the type of ``x``, but its gradient is
    not.
    """
    if x.shape[0] != table.sources:
        raise ValueError(f"expected features with {table.sources} rows, got shape {x.shape}")
    if isinstance(weight, PackedWeight):
        return _packed(x, weight, table, groups, epilogue)
    if epilogue.only_bias:
        return _plain(x, weight, epilogue.bias, table, groups)
    return with_epilogue(
        lambda x, weight, epilogue: backend().gather_gemm(
            x, weight.astype(x.dtype), table, groups, epilogue, False
        ),
        lambda x, weight: _plain(x, weight, None, table, groups),
        [x, weight],
        epilogue,
    )


def _packed(
    x: mx.array, weight: PackedWeight, table: Table, groups: int, epilogue: Epilogue
) -> mx.array:
    def forward(x: mx.array, *rest: Any) -> mx.array:
        return backend().gather_gemm(x, like(*rest[:3]), table, groups, rest[3], False)

    def like(words: mx.array, scales: mx.array, biases: mx.array) -> PackedWeight:
        return weight._replace(words=words, scales=scales, biases=biases)

    return with_epilogue(
        forward,
        lambda x, *arrays: _plain(x, like(*arrays).unpacked(), None, table, groups),
        [x, mx.stop_gradient(weight.words), weight.scales, weight.biases],
        epilogue,
    )


def _plain(
    x: mx.array, weight: mx.array, bias: mx.array | None, table: Table, groups: int
) -> mx.array:
    def vjp(grad: mx.array, _: mx.array, x: mx.array, weight: mx.array, bias: Any) -> Any:
        return gather_gemm_backward(grad, x, weight, table, groups, (True, True, bias is not None))

    def jvp(tangents: Operands, x: mx.array, weight: mx.array, _bias: Any) -> Any:
        total = mx.zeros((table.outputs, weight.shape[0]), x.dtype)
        if tangents[0] is not None or tangents[1] is not None:
            rule = product_rule(lambda x, weight: _plain(x, weight, None, table, groups))
            total = rule(tangents[:2], x, weight)
        return total if tangents[2] is None else total + tangents[2].astype(x.dtype)

    result: mx.array = define(
        lambda x, weight, bias: backend().gather_gemm(
            x, weight.astype(x.dtype), table, groups, Epilogue(bias), False
        ),
        [x, weight, bias],
        again=lambda x, weight, bias: _plain(x, weight, bias, table, groups),
        vjp=vjp,
        jvp=jvp,
    )
    return result


def gather_gemm_backward(
    grad: mx.array, x: mx.array, weight: mx.array, table: Table, groups: int, wanted: Sequence[bool]
) -> tuple[mx.array | None, mx.array | None, mx.array | None]:
    """The gradients of ``x``, the weight and the bias; None for one that is not wanted."""
    return (
        _input_gradient(grad, weight, table, groups) if wanted[0] else None,
        gather_outer(x, grad, table, groups) if wanted[1] else None,
        channel_sums(grad, grad)[0] if wanted[2] else None,
    )


def _input_gradient(grad: mx.array, weight: mx.array, table: Table, groups: int) -> mx.array:
    def again(grad: mx.array, weight: mx.array) -> mx.array:
        return _input_gradient(grad, weight, table, groups)

    result: mx.array = define(
        lambda grad, weight: backend().gather_gemm(
            grad, weight.astype(grad.dtype), table, groups, NO_EPILOGUE, True
        ),
        [grad, weight],
        again=again,
        vjp=lambda cotangent, _output, grad, weight: [
            _plain(cotangent, weight, None, table, groups),
            gather_outer(cotangent, grad, table, groups),
        ],
        jvp=product_rule(again),
    )
    return result


def gather_outer(x: mx.array, grad: mx.array, table: Table, groups: int) -> mx.array:
    """The weight gradient of ``gather_gemm``, in float32."""

    def again(x: mx.array, grad: mx.array) -> mx.array:
        return gather_outer(x, grad, table, groups)

    result: mx.array = define(
        lambda x, grad: backend().gather_outer(x, grad, table, groups),
        [x, grad],
        again=again,
        vjp=lambda cotangent, _output, x, grad: [
            _input_gradient(grad, cotangent, table, groups),
            _plain(x, cotangent, None, table, groups),
        ],
        jvp=product_rule(again),
    )
    return result
