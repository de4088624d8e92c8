"""Convolution layers, dense and quantized. They hold parameters; the work is in ``ops``."""

from __future__ import annotations

import math
from typing import Any, Self

import mlx.core as mx
from mlx import nn

from .. import ops
from ..core.quantized import Weight
from ..core.relation import Link, link_down, link_up
from ..core.tensor import SparseTensor, sparse
from ..core.types import TripleLike, choice, integer, positive
from ..core.window import CONVENTIONS, KernelSpec
from ..ops.targets import Target, target_sites
from .packed import Packed, check_quantize_options


class Convolution(nn.Module):
    """``weight`` is ``(O, kx, ky, kz, I / groups)``, uniform in ``+-1 / sqrt(fan-in)``."""

    eps: float | None = None

    def __init__(
        self, in_channels: int, out_channels: int, spec: KernelSpec, bias: bool, groups: int
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.in_channels = integer(in_channels, "in_channels", 1)
        self.out_channels = integer(out_channels, "out_channels", 1)
        self.spec, self.groups = spec, integer(groups, "groups", 1)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups ({groups}) must divide {in_channels} and {out_channels} channels"
            )
        shape = (self.out_channels, *spec.size, self.in_channels // self.groups)
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        self.weight = mx.random.uniform(-bound, bound, shape)
        if bias:
            self.bias = mx.zeros(self.out_channels)

    def _kernel(self) -> Weight:
        return self.weight

    def link(self, x: SparseTensor, coordinates: Target | None = None) -> Link:
        """The output rows and the table that the layer uses for ``x``; both are cached."""
        up = isinstance(self, _Transposed)
        source, target = sparse(x)._sites, target_sites(x, coordinates, self.spec, up=up)
        if up:
            return link_up(source, self.spec, target)
        return link_down(source, self.spec, target, getattr(self, "convention", "lattice"))

    def _apply(self, plain: Any, normalized: Any, x: SparseTensor, **options: Any) -> SparseTensor:
        op, extra = (plain, {}) if self.eps is None else (normalized, {"eps": self.eps})
        options.update(extra, kernel_size=self.spec.size, dilation=self.spec.dilation)
        y: SparseTensor = op(x, self._kernel(), self.get("bias"), groups=self.groups, **options)
        return y

    def _extra_repr(self) -> str:
        spec = self.spec
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={spec.size}, "
            f"stride={spec.stride}, padding={spec.padding}, dilation={spec.dilation}, "
            f"groups={self.groups}, bias={'bias' in self}"
        )


class _Dense(Convolution):
    def to_quantized(
        self,
        group_size: int | None = None,
        bits: int | None = None,
        *,
        mode: str = "affine",
        quantize_input: bool = False,
    ) -> nn.Module:
        """The same layer with a packed weight; ``mlx.nn.quantize`` calls this."""
        check_quantize_options(mode, quantize_input)
        packed = next(_QUANTIZED[base] for base in type(self).__mro__ if base in _QUANTIZED)
        return packed.from_conv(self, group_size, 4 if bits is None else bits)


class _Quantized(Packed, Convolution):
    def _kernel(self) -> Weight:
        return self._packed(
            self.in_channels // self.groups, self.out_channels, self.spec.size, "dense_5d"
        )

    @classmethod
    def from_conv(cls, source: Convolution, group_size: int | None = None, bits: int = 4) -> Self:
        """Pack a layer of the matching kind, keeping its geometry, bias and normalisation."""
        if not any(_QUANTIZED.get(base) is cls for base in type(source).__mro__):
            raise ValueError(f"{cls.__name__} cannot be made from a {type(source).__name__}")
        layer = cls.__new__(cls)
        nn.Module.__init__(layer)
        for name in ("in_channels", "out_channels", "spec", "groups", "eps", "convention", "bias"):
            if hasattr(source, name):
                setattr(layer, name, getattr(source, name))
        layer._pack(source.weight, group_size, bits)
        return layer.train(source.training)  # type: ignore[return-value]


class _Forward(Convolution):
    convention: str

    def __call__(self, x: SparseTensor, *, coordinates: Target | None = None) -> SparseTensor:
        options = {"stride": self.spec.stride, "padding": self.spec.padding}
        return self._apply(
            ops.conv3d, None, x, coordinates=coordinates, convention=self.convention, **options
        )


class _Submanifold(Convolution):
    def __call__(self, x: SparseTensor) -> SparseTensor:
        return self._apply(ops.subm_conv3d, ops.normalized_subm_conv3d, x)


class _Transposed(Convolution):
    def __call__(self, x: SparseTensor, coordinates: Target | None = None) -> SparseTensor:
        options = {"stride": self.spec.stride, "padding": self.spec.padding}
        return self._apply(
            ops.conv_transpose3d,
            ops.normalized_conv_transpose3d,
            x,
            coordinates=coordinates,
            **options,
        )


class Conv3d(_Forward, _Dense):
    """``ops.conv3d`` as a layer."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: TripleLike = 3,
        stride: TripleLike = 1,
        padding: TripleLike = 0,
        dilation: TripleLike = 1,
        bias: bool = True,
        convention: str = "lattice",
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        Convolution.__init__(self, in_channels, out_channels, spec, bias, groups)
        self.convention = choice(convention, CONVENTIONS, "convention")


class SubmConv3d(_Submanifold, _Dense):
    """``ops.subm_conv3d`` as a layer."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: TripleLike = 3,
        dilation: TripleLike = 1,
        bias: bool = True,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, dilation=dilation).require_submanifold()
        Convolution.__init__(self, in_channels, out_channels, spec, bias, groups)


class ConvTranspose3d(_Transposed, _Dense):
    """``ops.conv_transpose3d`` as a layer."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: TripleLike = 2,
        stride: TripleLike = 2,
        padding: TripleLike = 0,
        dilation: TripleLike = 1,
        bias: bool = True,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        Convolution.__init__(self, in_channels, out_channels, spec, bias, groups)


class GenerativeConvTranspose3d(_Transposed, _Dense):
    """``ops.generative_conv_transpose3d`` as a layer."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: TripleLike = 2,
        stride: TripleLike = 2,
        bias: bool = True,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride)
        Convolution.__init__(self, in_channels, out_channels, spec, bias, groups)


class NormalizedSubmConv3d(SubmConv3d):
    """``ops.normalized_subm_conv3d`` as a layer."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: TripleLike = 3,
        dilation: TripleLike = 1,
        bias: bool = True,
        eps: float = 1e-8,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, dilation=dilation).require_submanifold()
        Convolution.__init__(self, in_channels, out_channels, spec, bias, groups)
        self.eps = positive(eps, "eps")


class NormalizedConvTranspose3d(ConvTranspose3d):
    """``ops.normalized_conv_transpose3d`` as a layer."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: TripleLike = 2,
        stride: TripleLike = 2,
        padding: TripleLike = 0,
        dilation: TripleLike = 1,
        bias: bool = True,
        eps: float = 1e-8,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        Convolution.__init__(self, in_channels, out_channels, spec, bias, groups)
        self.eps = positive(eps, "eps")


class NormalizedGenerativeConvTranspose3d(GenerativeConvTranspose3d):
    """``ops.normalized_generative_conv_transpose3d`` as a layer."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: TripleLike = 2,
        stride: TripleLike = 2,
        bias: bool = True,
        eps: float = 1e-8,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride)
        Convolution.__init__(self, in_channels, out_channels, spec, bias, groups)
        self.eps = positive(eps, "eps")


class QuantizedConv3d(_Forward, _Quantized):
    """``Conv3d`` with a frozen, packed weight."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: TripleLike = 3,
        stride: TripleLike = 1,
        padding: TripleLike = 0,
        dilation: TripleLike = 1,
        bias: bool = True,
        group_size: int | None = None,
        bits: int = 4,
        convention: str = "lattice",
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        Convolution.__init__(self, in_channels, out_channels, spec, bias, groups)
        self.convention = choice(convention, CONVENTIONS, "convention")
        self._pack(self.weight, group_size, bits)


class QuantizedSubmConv3d(_Submanifold, _Quantized):
    """``SubmConv3d`` with a frozen, packed weight."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: TripleLike = 3,
        dilation: TripleLike = 1,
        bias: bool = True,
        group_size: int | None = None,
        bits: int = 4,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, dilation=dilation).require_submanifold()
        Convolution.__init__(self, in_channels, out_channels, spec, bias, groups)
        self._pack(self.weight, group_size, bits)


class QuantizedConvTranspose3d(_Transposed, _Quantized):
    """``ConvTranspose3d`` with a frozen, packed weight."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: TripleLike = 2,
        stride: TripleLike = 2,
        padding: TripleLike = 0,
        dilation: TripleLike = 1,
        bias: bool = True,
        group_size: int | None = None,
        bits: int = 4,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        Convolution.__init__(self, in_channels, out_channels, spec, bias, groups)
        self._pack(self.weight, group_size, bits)


class QuantizedGenerativeConvTranspose3d(_Transposed, _Quantized):
    """``GenerativeConvTranspose3d`` with a frozen, packed weight."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: TripleLike = 2,
        stride: TripleLike = 2,
        bias: bool = True,
        group_size: int | None = None,
        bits: int = 4,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride)
        Convolution.__init__(self, in_channels, out_channels, spec, bias, groups)
        self._pack(self.weight, group_size, bits)


_QUANTIZED: dict[type, type[_Quantized]] = {
    Conv3d: QuantizedConv3d,
    SubmConv3d: QuantizedSubmConv3d,
    ConvTranspose3d: QuantizedConvTranspose3d,
    GenerativeConvTranspose3d: QuantizedGenerativeConvTranspose3d,
}
