"""The blocks that networks are made of."""

from typing import Any

from mlx import nn

from ..core.tensor import SparseTensor
from .conv import Convolution, SubmConv3d
from .norm import BatchNorm


class ConvBlock(nn.Module):
    """``relu(norm(conv(x)) + residual)``. Further arguments go to the convolution."""

    def __init__(self, conv: Convolution, *, relu: bool = True) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.conv, self.norm, self.relu = conv, BatchNorm(conv.out_channels), relu

    def __call__(
        self, x: SparseTensor, *, residual: SparseTensor | None = None, **options: Any
    ) -> SparseTensor:
        return self.norm(self.conv(x, **options), residual=residual, relu=self.relu)


def _block(inputs: int, outputs: int, size: int, dilation: int = 1, relu: bool = True) -> ConvBlock:
    conv = SubmConv3d(inputs, outputs, kernel_size=size, dilation=dilation, bias=False)
    return ConvBlock(conv, relu=relu)


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, layers: list[ConvBlock]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layers = layers
        self.shortcut = None if inputs == outputs else _block(inputs, outputs, 1, relu=False)

    def __call__(self, x: SparseTensor) -> SparseTensor:
        skip = x if self.shortcut is None else self.shortcut(x)
        for layer in self.layers[:-1]:
            x = layer(x)
        return self.layers[-1](x, residual=skip)


class ResidualBlock(_Residual):
    """Two submanifold convolutions around a shortcut, which is 1x1x1 if the width changes."""

    def __init__(
        self, in_channels: int, out_channels: int, *, kernel_size: int = 3, dilation: int = 1
    ) -> None:
        layers = [
            _block(c, out_channels, kernel_size, dilation) for c in (in_channels, out_channels)
        ]
        super().__init__(in_channels, out_channels, layers)


class BottleneckBlock(_Residual):
    """A residual block that narrows by ``reduction``, convolves, and widens again."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: int = 3,
        dilation: int = 1,
        reduction: int = 4,
    ) -> None:
        narrow = max(1, out_channels // reduction)
        middle = _block(narrow, narrow, kernel_size, dilation)
        layers = [_block(in_channels, narrow, 1), middle, _block(narrow, out_channels, 1)]
        super().__init__(in_channels, out_channels, layers)
