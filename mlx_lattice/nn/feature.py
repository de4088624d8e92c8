"""Linear and activation layers. Each subclasses its namesake in ``mlx.nn``.

Each takes a ``SparseTensor`` or a plain ``(..., C)`` array, so it can also follow global pooling.
"""

from __future__ import annotations

from typing import Self

import mlx.core as mx
from mlx import nn

from .. import ops
from ..core.tensor import SparseTensor
from .packed import check_quantize_options, pack, packed_weight, refuse_subclass


class Linear(nn.Linear):
    """``x @ weight.T + bias`` on each row.

    Args:
        input_dims: The channels of the input.
        output_dims: The channels of the result.
        bias: Whether to add a learned vector, of one value for each output channel.
    """

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return ops.linear(x, self.weight, self.get("bias"))

    def to_quantized(
        self,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        quantize_input: bool = False,
    ) -> QuantizedLinear:
        """The same layer with a packed weight; ``mlx.nn.quantize`` calls this.

        Args:
            group_size: The input channels that share a scale: 32, 64 or 128. By default 64 from 64
                channels up, else 32.
            bits: Of each weight: 4 or 8.
            mode: Only ``'affine'`` is supported.
            quantize_input: Only False is supported.
        """
        check_quantize_options(mode, quantize_input)
        return QuantizedLinear.from_linear(self, group_size, 4 if bits is None else bits)


class QuantizedLinear(nn.Module):
    """``Linear`` with a frozen, packed weight.

    Args:
        input_dims: The channels of the input.
        output_dims: The channels of the result.
        bias: Whether to add a learned vector, of one value for each output channel.
        group_size: The input channels that share a scale: 32, 64 or 128. By default 64 from 64
            channels up, else 32.
        bits: Of each weight: 4 or 8.
        mode: Only ``'affine'`` is supported.
    """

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
        pack(self, nn.Linear(input_dims, output_dims).weight, group_size, bits)

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, group_size: int | None = None, bits: int = 4, mode: str = "affine"
    ) -> Self:
        """Pack a linear layer, ours or MLX's, keeping its bias.

        Args:
            linear: The layer to pack.
            group_size: The input channels that share a scale: 32, 64 or 128. By default 64 from 64
                channels up, else 32.
            bits: Of each weight: 4 or 8.
            mode: Only ``'affine'`` is supported.
        """
        refuse_subclass(linear)
        outputs, inputs = linear.weight.shape
        layer = cls(inputs, outputs, False, group_size, bits, mode)
        if "bias" in linear:
            layer.bias = linear.bias
        pack(layer, linear.weight, group_size, bits)
        return layer

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        weight = packed_weight(self, self.input_dims, self.output_dims, (1, 1, 1), "linear")
        return ops.linear(x, weight, self.get("bias"))


class ReLU(nn.ReLU):
    """``max(x, 0)``, on a tensor or a matrix."""

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return ops.relu(x)


class Sigmoid(nn.Sigmoid):
    """``1 / (1 + exp(-x))``, on a tensor or a matrix."""

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return ops.sigmoid(x)


class SiLU(nn.SiLU):
    """``x * sigmoid(x)``, on a tensor or a matrix."""

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return ops.silu(x)


class Tanh(nn.Tanh):
    """The hyperbolic tangent, on a tensor or a matrix."""

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return ops.tanh(x)


class Softplus(nn.Softplus):
    """``log(1 + exp(x))``, on a tensor or a matrix."""

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return ops.softplus(x)


class GELU(nn.GELU):
    """``x`` times the normal distribution function of ``x``, on a tensor or a matrix.

    Args:
        approx: ``'none'``, ``'precise'`` or ``'tanh'``, or ``'fast'``.
    """

    def __init__(self, approx: str = "none") -> None:
        super().__init__(approx)  # type: ignore[no-untyped-call]
        self.approx = approx

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return ops.gelu(x, approximate=self.approx)


class LeakyReLU(nn.LeakyReLU):
    """``x`` where it is positive, and else ``negative_slope * x``, on a tensor or a matrix.

    Args:
        negative_slope: The slope below zero.
    """

    def __init__(self, negative_slope: float = 1e-2) -> None:
        super().__init__(negative_slope)  # type: ignore[no-untyped-call]
        self.negative_slope = negative_slope

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return ops.leaky_relu(x, negative_slope=self.negative_slope)


class ELU(nn.ELU):
    """``x`` where it is positive, and else ``alpha * (exp(x) - 1)``, on a tensor or a matrix.

    Args:
        alpha: How far below zero the result can go.
    """

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__(alpha)  # type: ignore[no-untyped-call]
        self.alpha = alpha

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return ops.elu(x, alpha=self.alpha)


class SELU(nn.SELU):
    """ELU with the two constants that keep a unit variance, on a tensor or a matrix."""

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return ops.selu(x)


class PReLU(nn.PReLU):
    """``x`` where it is positive, and else ``x`` times a learned slope.

    Args:
        num_parameters: 1, or the number of channels for a slope each.
        init: What the slopes start as.
    """

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return ops.prelu(x, self.weight)


class BinaryStep(nn.Step):
    """1 where ``x`` is above ``threshold``, and else 0, on a tensor or a matrix.

    Args:
        threshold: The highest value that gives 0.
    """

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return ops.binary_step(x, threshold=self.threshold)


class Dropout(nn.Dropout):
    """In training, zeroes features at random and scales the rest by ``1 / (1 - p)``.

    Args:
        p: The chance for each feature, at least 0 and below 1.
    """

    def __init__(self, p: float = 0.5) -> None:
        super().__init__(p)
        self.p = p

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return ops.dropout(x, p=self.p, training=self.training)
