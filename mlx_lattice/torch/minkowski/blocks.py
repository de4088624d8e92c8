"""Residual blocks, with MinkowskiEngine's names for their layers."""

from typing import Any

from torch import nn

from .layers import MinkowskiBatchNorm
from .tensor import SparseTensor
from .windows import MinkowskiConvolution


class _Block(nn.Module):
    expansion: int
    _SIZES: tuple[int, ...]

    def __init__(
        self, inplanes: int, planes: int, stride: Any = 1, dilation: Any = 1,
        downsample: nn.Module | None = None, bn_momentum: float = 0.1, dimension: int = -1,
    ) -> None:  # fmt: skip
        super().__init__()
        widths = [inplanes, *[planes] * (len(self._SIZES) - 1), planes * self.expansion]
        for i, size in enumerate(self._SIZES):
            step = stride if i == self._SIZES.index(3) else 1
            conv = MinkowskiConvolution(
                widths[i], widths[i + 1], size, step, dilation, dimension=dimension
            )
            self.add_module(f"conv{i + 1}", conv)
            self.add_module(f"norm{i + 1}", MinkowskiBatchNorm(widths[i + 1], momentum=bn_momentum))
        self.downsample = downsample

    def forward(self, x: SparseTensor) -> Any:
        y = x
        for number in range(1, len(self._SIZES) + 1):
            y = y if number == 1 else y.like(y.F.relu())
            y = getattr(self, f"norm{number}")(getattr(self, f"conv{number}")(y))
        y = y + (x if self.downsample is None else self.downsample(x))
        return y.like(y.F.relu())


class BasicBlock(_Block):
    expansion, _SIZES = 1, (3, 3)


class Bottleneck(_Block):
    expansion, _SIZES = 4, (1, 3, 1)
