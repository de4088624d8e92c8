"""The blocks that networks are made of."""

from typing import Any

from mlx import nn

from ..core.observe import is_observed
from ..core.tensor import SparseTensor
from ..ops.conv import convolve
from ..ops.norm import norm_epilogue
from .conv import Convolution, SubmConv3d
from .norm import BatchNorm


class ConvBlock(nn.Module):
    """``relu(norm(conv(x)) + residual)``. Further arguments go to the convolution.

    In evaluation mode the whole block is one kernel.
    """

    def __init__(self, conv: Convolution, *, relu: bool = True) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.conv, self.norm, self.relu = conv, BatchNorm(conv.out_channels), relu

    def __call__(
        self, x: SparseTensor, *, residual: SparseTensor | None = None, **options: Any
    ) -> SparseTensor:
        if (fused := self._fused(x, residual, **options)) is not None:
            return fused
        return self.norm(self.conv(x, **options), residual=residual, relu=self.relu)

    def _fused(self, x: SparseTensor, skip: Any, **options: Any) -> SparseTensor | None:
        """None unless both layers are ours and the residual already lies on the output rows."""
        conv, norm = self.conv, self.norm
        ours = type(conv).__call__.__module__ == Convolution.__module__
        if not ours or type(norm).__call__ is not BatchNorm.__call__ or is_observed():
            return None
        if norm.training or not norm.track_running_stats or conv.eps is not None:
            return None
        link = conv.link(x, **options)
        if skip is not None and not (
            isinstance(skip, SparseTensor)
            and (skip._sites, skip.channels, skip.dtype) == (link.out, conv.out_channels, x.dtype)
        ):
            return None
        stored = norm.get("weight"), norm.get("bias"), norm.running_mean, norm.running_var
        residual = None if skip is None else skip._values
        epilogue = norm_epilogue(conv.out_channels, *stored, norm.eps, residual, self.relu)
        weight, bias, target = conv._kernel(), conv.get("bias"), options.get("coordinates")
        y = convolve(x, link, weight, bias, conv.groups, target, epilogue=epilogue)
        return y if skip is None else y._moved(link.out, y._values, skip)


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
