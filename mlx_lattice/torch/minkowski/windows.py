"""Convolutions and poolings. An odd window is centred, and an even one starts at its site."""

import math
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...extend import KernelSpec, Table
from ..arguments import axes, refuse
from ..bridge import untraced
from ..functions import gather_gemm, reduce_segments
from ..rows import by_output, members
from .tensor import CoordinateMapKey, SparseTensor

type _Target = SparseTensor | CoordinateMapKey | Tensor | None


class RegionType(IntEnum):
    HYPER_CUBE = 0
    HYPER_CROSS = 1
    CUSTOM = 2


class KernelGenerator:
    """A window that takes the place of a layer's own arguments. Only cubes are stood in for."""

    def __init__(
        self, kernel_size: Any = -1, stride: Any = 1, dilation: Any = 1, is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE, region_offsets: Any = None,
        expand_coordinates: bool = False, axis_types: Any = None, dimension: int = -1,
    ) -> None:  # fmt: skip
        has_others = any(kind != RegionType.HYPER_CUBE for kind in axis_types or ())
        refuse("KernelGenerator", region_type=region_type, axis_types=has_others)
        self.window = kernel_size, stride, dilation, dimension, expand_coordinates


class _Windowed(nn.Module):
    is_transpose = False

    def _set_window(
        self, size: Any, stride: Any, dilation: Any, dimension: Any, expands: bool
    ) -> None:
        if dimension is None or dimension < 1:
            raise ValueError(
                f"dimension must be given, as the number of spatial axes; got {dimension}"
            )
        refuse(
            "a forward layer of MinkowskiEngine",
            expand_coordinates=expands and not self.is_transpose,
        )
        self.dimension, self.expand_coordinates = dimension, expands
        self.kernel_size = axes(size, dimension, "kernel_size")
        self.stride, self.dilation = (
            axes(stride, dimension, "stride"),
            axes(dilation, dimension, "dilation"),
        )

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, dilation={self.dilation}"

    @property
    def spec(self) -> KernelSpec:
        return KernelSpec(self.kernel_size, self.stride, 0, self.dilation, dimension=self.dimension)

    def _link(self, x: SparseTensor, target: _Target) -> tuple[CoordinateMapKey, Table]:
        manager, own = x.coordinate_manager, x.coordinate_map_key
        window = self.spec.window("lattice")
        x.rows.check_dimension(self.dimension, type(self).__name__)
        if self.is_transpose and (np.array(own.stride) % self.stride).any():
            raise ValueError(f"the tensor_stride {own.stride} is not divisible by {self.stride}")
        pairs = zip(own.stride, self.stride)
        stride = tuple(a // b if self.is_transpose else a * b for a, b in pairs)
        key = CoordinateMapKey(stride, "" if self.is_transpose else own.name)
        if isinstance(target, Tensor):
            key = manager.insert(target, stride)[0]
        elif target is not None:
            key = target.coordinate_map_key if isinstance(target, SparseTensor) else target
            refuse(
                "MinkowskiEngine", **{"coordinates of another tensor_stride": key.stride != stride}
            )
        elif self.is_transpose and (self.expand_coordinates or key not in manager.sets):
            key = manager.add(x.rows.reach(window, to_fine=True))
        elif key not in manager.sets:
            key = manager.add(x.rows.parents(self.stride), own.name)
        if self.is_transpose:
            return key, x.rows.table_from(manager.sets[key], window).inverse
        return key, manager.sets[key].table_from(x.rows, window)


class _Convolution(_Windowed):
    _EXPANDS = False

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Any = -1, stride: Any = 1,
        dilation: Any = 1, bias: bool = False, kernel_generator: Any = None,
        expand_coordinates: bool = False, convolution_mode: Any = None,
        dimension: int | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        own = kernel_size, stride, dilation, dimension, expand_coordinates
        self._set_window(*kernel_generator.window if kernel_generator else own)
        self.expand_coordinates = self.expand_coordinates or self._EXPANDS
        self.in_channels, self.out_channels = in_channels, out_channels
        self.use_mm = self.spec.volume == max(self.stride) == 1
        taps = () if self.use_mm else (self.spec.volume,)
        self.kernel = nn.Parameter(torch.empty(*taps, in_channels, out_channels))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(1, out_channels)) if bias else None
        )
        self.reset_parameters(self.is_transpose)

    def reset_parameters(self, is_transpose: bool = False) -> None:
        channels = self.out_channels if is_transpose else self.in_channels
        bound = 1 / math.sqrt(channels * self.spec.volume)
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    @untraced
    def forward(self, input: SparseTensor, coordinates: _Target = None) -> SparseTensor:
        bias = None if self.bias is None else self.bias[0]
        if self.use_mm:
            return input.like(nn.functional.linear(input.F, self.kernel.T, bias))
        key, table = self._link(input, coordinates)
        return input.on(
            key, gather_gemm(input.F, by_output(self.kernel, "minkowski", self.spec), bias, table)
        )


class MinkowskiConvolution(_Convolution): ...


class MinkowskiConvolutionTranspose(_Convolution):
    is_transpose = True


class MinkowskiGenerativeConvolutionTranspose(_Convolution):
    is_transpose = _EXPANDS = True


class _Pooling(_Windowed):
    _KIND = "sum"

    def __init__(
        self, kernel_size: Any = -1, stride: Any = 1, dilation: Any = 1,
        kernel_generator: Any = None, dimension: int | None = None, *,
        expand_coordinates: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        own = kernel_size, stride, dilation, dimension, expand_coordinates
        self._set_window(*kernel_generator.window if kernel_generator else own)
        spans = [(k - 1) * d + 1 for k, d in zip(self.kernel_size, self.dilation)]
        overlaps = self.is_transpose and any(span > s for span, s in zip(spans, self.stride))
        refuse("MinkowskiPoolingTranspose", **{"kernel_size above the stride": overlaps})

    @untraced
    def forward(self, input: SparseTensor, coordinates: _Target = None) -> SparseTensor:
        key, table = self._link(input, coordinates)
        return input.on(key, reduce_segments(input.F, members(table), self._KIND))


class MinkowskiSumPooling(_Pooling): ...


class MinkowskiAvgPooling(_Pooling):
    _KIND = "mean"


class MinkowskiMaxPooling(_Pooling):
    _KIND = "max"


class MinkowskiPoolingTranspose(_Pooling):
    is_transpose = True
