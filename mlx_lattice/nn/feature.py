"""Linear and activation layers. Each subclasses its namesake in ``mlx.nn``.

``Linear`` and the activations that an artifact can hold also take a plain matrix, so they can
follow global pooling.
"""

from __future__ import annotations

from typing import Any, Self

import mlx.core as mx
from mlx import nn

from .. import ops
from ..core.quantized import Weight
from ..core.tensor import SparseTensor
from ..ops.feature import sparse_activation
from .packed import Packed, check_quantize_options


def _linear[T: (SparseTensor, mx.array)](x: T, weight: Weight, bias: mx.array | None) -> T:
    if isinstance(x, SparseTensor):
        return ops.linear(x, weight, bias)
    return ops.linear_features(x, weight, bias)


def _activate[T: (SparseTensor, mx.array)](x: T, kind: str, **options: Any) -> T:
    if isinstance(x, SparseTensor):
        return sparse_activation(x, kind, **options)
    return ops.activation(x, kind=kind, **options)


class Linear(nn.Linear):
    """``x @ weight.T + bias`` on each row."""

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return _linear(x, self.weight, self.get("bias"))

    def to_quantized(
        self,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        quantize_input: bool = False,
    ) -> QuantizedLinear:
        """The same layer with a packed weight; ``mlx.nn.quantize`` calls this."""
        check_quantize_options(mode, quantize_input)
        return QuantizedLinear.from_linear(self, group_size, 4 if bits is None else bits)


class QuantizedLinear(Packed):
    """``Linear`` with a frozen, packed weight."""

    def __init__(
        self,
        input_dims: int,
        output_dims: int,
        bias: bool = True,
        group_size: int | None = None,
        bits: int = 4,
        mode: str = "affine",
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        check_quantize_options(mode)
        self.input_dims, self.output_dims = input_dims, output_dims
        if bias:
            self.bias = mx.zeros(output_dims)
        self._pack(nn.Linear(input_dims, output_dims).weight, group_size, bits)

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, group_size: int | None = None, bits: int = 4, mode: str = "affine"
    ) -> Self:
        outputs, inputs = linear.weight.shape
        layer = cls(inputs, outputs, False, group_size, bits, mode)
        if "bias" in linear:
            layer.bias = linear.bias
        layer._pack(linear.weight, group_size, bits)
        return layer

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        weight = self._packed(self.input_dims, self.output_dims, (1, 1, 1), "linear")
        return _linear(x, weight, self.get("bias"))


class ReLU(nn.ReLU):
    """``ops.relu`` as a layer."""

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return _activate(x, "relu")


class Sigmoid(nn.Sigmoid):
    """``ops.sigmoid`` as a layer."""

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return _activate(x, "sigmoid")


class SiLU(nn.SiLU):
    """``ops.silu`` as a layer."""

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return _activate(x, "silu")


class Tanh(nn.Tanh):
    """``ops.tanh`` as a layer."""

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return _activate(x, "tanh")


class Softplus(nn.Softplus):
    """``ops.softplus`` as a layer."""

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return _activate(x, "softplus")


class GELU(nn.GELU):
    """``ops.gelu`` as a layer."""

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return _activate(x, "gelu", approximate=self._approx)


class LeakyReLU(nn.LeakyReLU):
    """``ops.leaky_relu`` as a layer."""

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return _activate(x, "leaky_relu", alpha=self._negative_slope)


class ELU(nn.ELU):
    """``ops.elu`` as a layer."""

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return ops.elu(x, alpha=self._alpha)


class SELU(nn.SELU):
    """``ops.selu`` as a layer."""

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return ops.selu(x)


class PReLU(nn.PReLU):
    """``ops.prelu`` as a layer."""

    def __call__(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        return ops.prelu(x, self.weight)


class BinaryStep(nn.Step):
    """``ops.binary_step`` as a layer."""

    def __call__(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        return ops.binary_step(x, threshold=self.threshold)


class Dropout(nn.Dropout):
    """``ops.dropout`` as a layer."""

    def __call__(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        return ops.dropout(x, p=1 - self._p_1, training=self.training)
