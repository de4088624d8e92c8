"""Convolution layers, dense and quantized. They hold parameters; the work is in ``ops``."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, ClassVar, Self

import mlx.core as mx
from mlx import nn

from ..core.conventions import window_convention
from ..core.records import Form
from ..core.tensor import SparseTensor
from ..core.types import Axes, AxesLike, integer, positive
from ..core.window import KernelSpec
from ..ops.conv import Operator
from ..ops.targets import Target
from .packed import check_quantize_options, pack, packed_weight, refuse_subclass


class Convolution(nn.Module):
    """What every convolution layer is: a weight, perhaps a bias, and the shape of a kernel.

    ``weight`` is ``(O, k1, ..., kD, I / groups)``, uniform in ``+-1 / sqrt(fan-in)``.
    """

    _kind: Any = "forward"
    _op_name: str = "conv"
    convention: str = "lattice"
    eps: float | None = None

    def __init__(
        self, in_channels: int, out_channels: int, spec: KernelSpec, bias: bool, groups: int
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.in_channels = integer(in_channels, "in_channels", 1)
        self.out_channels = integer(out_channels, "out_channels", 1)
        self.spec = spec.require_submanifold() if self._kind == "submanifold" else spec
        self.groups = integer(groups, "groups", 1)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups ({groups}) must divide {in_channels} and {out_channels} channels"
            )
        shape = (self.out_channels, *spec.size, self.in_channels // self.groups)
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        self.weight = mx.random.uniform(-bound, bound, shape)
        if bias:
            self.bias = mx.zeros(self.out_channels)

    @property
    def form(self) -> Form:
        """How the layer meets the grid: its kind, its kernel and its convention."""
        return Form(self._kind, self.spec, self.convention, getattr(self, "extent", None))

    @property
    def out_extent(self) -> Axes | None:
        """The result's cells along each axis, for the next layer; None without an ``extent``."""
        return self.form.out_extent

    def _operator(self) -> Operator:
        """The convolution with the parameters that the layer has now."""
        return Operator(
            self._op_name, self.form, self["weight"], self.get("bias"), self.groups, self.eps
        )

    def __call__(self, x: SparseTensor, coordinates: Target | None = None) -> SparseTensor:
        """Convolve ``x``. ``coordinates``, such as a skip connection, names the output rows."""
        return self._operator()(x, coordinates)

    def to_quantized(
        self,
        group_size: int | None = None,
        bits: int | None = None,
        *,
        mode: str = "affine",
        quantize_input: bool = False,
    ) -> nn.Module:
        """The same layer with a packed weight; ``mlx.nn.quantize`` calls this.

        A subclass that changes what the layer computes is a ValueError, unless it has its own.

        Args:
            group_size: The input channels that share a scale: 32, 64 or 128. By default 64 from 64
                channels up, else 32.
            bits: Of each weight: 4 or 8.
            mode: Only ``'affine'`` is supported.
            quantize_input: Only False is supported.
        """
        check_quantize_options(mode, quantize_input)
        if isinstance(self, QuantizedConvolution):
            return self
        fitting = (c for c in QuantizedConvolution.__subclasses__() if c.__module__ == __name__)
        packed = next((c for c in fitting if isinstance(self, c.dense)), QuantizedConvolution)
        return packed.from_conv(self, group_size, 4 if bits is None else bits)

    def _extra_repr(self) -> str:
        spec = self.spec
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={spec.size}, "
            f"stride={spec.stride}, padding={spec.padding}, dilation={spec.dilation}, "
            f"groups={self.groups}, bias={'bias' in self}"
        )


class Conv(Convolution):
    """A convolution that may be strided, by ``ops.conv``.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        kernel_size: The taps along each axis. Each size is an int, or one int for each axis.
        stride: How many fine cells one coarse cell spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        bias: Whether to add a learned ``(out_channels,)`` vector.
        convention: ``'lattice'`` or ``'torch'``, as for ``ops.conv``.
            Without one it is ``'lattice'``, or an error where that would shift or skip rows.
        groups: Into how many independent runs the channels are cut.
        dimension: The number of spatial axes, from 1 to 4.
        extent: The input's cells along each axis, counted from 0, as spconv's ``spatial_shape``.
            Only rows that a dense layer's result would have are then made.
    """

    _kind, _op_name = "forward", "conv"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: AxesLike = 3,
        stride: AxesLike = 1,
        padding: AxesLike = 0,
        dilation: AxesLike = 1,
        bias: bool = True,
        convention: str | None = None,
        groups: int = 1,
        dimension: int = 3,
        extent: AxesLike | None = None,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation, dimension=dimension)
        super().__init__(in_channels, out_channels, spec, bias, groups)
        self.convention = window_convention(spec, convention)
        self.extent = self.form.within(extent).extent


class SubmConv(Convolution):
    """A centred convolution that keeps its input's rows, by ``ops.subm_conv``.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        kernel_size: The taps along each axis. Each size is an int, or one int for each axis.
        dilation: The distance between taps.
        bias: Whether to add a learned ``(out_channels,)`` vector.
        groups: Into how many independent runs the channels are cut.
        dimension: The number of spatial axes, from 1 to 4.
    """

    _kind, _op_name = "submanifold", "subm_conv"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: AxesLike = 3,
        dilation: AxesLike = 1,
        bias: bool = True,
        groups: int = 1,
        dimension: int = 3,
    ) -> None:
        spec = KernelSpec(kernel_size, dilation=dilation, dimension=dimension)
        super().__init__(in_channels, out_channels, spec, bias, groups)


class ConvTranspose(Convolution):
    """An upsampling convolution, onto a target or every site reached, by ``ops.conv_transpose``.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        kernel_size: The taps along each axis. Each size is an int, or one int for each axis.
        stride: How many fine cells one coarse cell spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        bias: Whether to add a learned ``(out_channels,)`` vector.
        groups: Into how many independent runs the channels are cut.
        dimension: The number of spatial axes, from 1 to 4.
        extent: The input's cells along each axis, counted from 0, as spconv's ``spatial_shape``.
            Only rows that a dense layer's result would have are then made.
    """

    _kind, _op_name = "transposed", "conv_transpose"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: AxesLike = 2,
        stride: AxesLike = 2,
        padding: AxesLike = 0,
        dilation: AxesLike = 1,
        bias: bool = True,
        groups: int = 1,
        dimension: int = 3,
        extent: AxesLike | None = None,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation, dimension=dimension)
        super().__init__(in_channels, out_channels, spec, bias, groups)
        self.extent = self.form.within(extent).extent


class Conv3d(Conv):
    """A convolution layer, whose weight is ``(out_channels, kx, ky, kz, in_channels / groups)``.

    A second argument names the output rows.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        bias: Whether to add a learned vector, of one value for each output channel.
        convention: ``'lattice'`` centres odd kernels and gives the rows ``floor(c / stride)``.
            ``'torch'`` has the window and the rows of dense PyTorch and spconv.
            Without one it is ``'lattice'``, or an error where that would shift or skip rows.
        groups: Into how many independent runs the channels are cut.
        dimension: The number of spatial axes, D, from 1 to 4.
        extent: The input's cells along each axis, from 0. Only rows that a dense result would have
            are then made.
    """

    _op_name = "conv3d"


class SubmConv3d(SubmConv):
    """A centred convolution layer whose output rows are its input's, so the tensor stays as sparse.

    The kernel's size must be odd.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        dilation: The distance between taps.
        bias: Whether to add a learned vector, of one value for each output channel.
        groups: Into how many independent runs the channels are cut.
        dimension: The number of spatial axes, D, from 1 to 4.
    """

    _op_name = "subm_conv3d"


class ConvTranspose3d(ConvTranspose):
    """A transposed convolution layer, which goes to a finer grid.

    A second argument, such as a skip connection, names the output rows; otherwise they are every
    site that is reached.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        bias: Whether to add a learned vector, of one value for each output channel.
        groups: Into how many independent runs the channels are cut.
        dimension: The number of spatial axes, D, from 1 to 4.
        extent: The input's cells along each axis, from 0. Only rows that a dense result would have
            are then made.
    """

    _op_name = "conv_transpose3d"


class GenerativeConvTranspose3d(Convolution):
    """``ConvTranspose3d`` without padding or dilation.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        kernel_size: The taps along each axis. Each size is an int, or one int for each axis.
        stride: How many fine cells one coarse cell spans.
        bias: Whether to add a learned ``(out_channels,)`` vector.
        groups: Into how many independent runs the channels are cut.
    """

    _kind, _op_name = "generative", "generative_conv_transpose3d"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: AxesLike = 2,
        stride: AxesLike = 2,
        bias: bool = True,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride)
        super().__init__(in_channels, out_channels, spec, bias, groups)


class NormalizedSubmConv3d(SubmConv3d):
    """``SubmConv3d``, divided by the norm of the weights whose taps meet a row.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        kernel_size: The taps along each axis. Each size is an int, or one int for each axis.
        dilation: The distance between taps.
        bias: Whether to add a learned ``(out_channels,)`` vector.
        eps: Added to the sum of squared weights, under the root.
        groups: Into how many independent runs the channels are cut.
    """

    _op_name = "normalized_subm_conv3d"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: AxesLike = 3,
        dilation: AxesLike = 1,
        bias: bool = True,
        eps: float = 1e-8,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, dilation=dilation)
        Convolution.__init__(self, in_channels, out_channels, spec, bias, groups)
        self.eps = positive(eps, "eps")


class NormalizedConvTranspose3d(ConvTranspose3d):
    """``ConvTranspose3d``, divided by the norm of the weights whose taps meet a row.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        kernel_size: The taps along each axis. Each size is an int, or one int for each axis.
        stride: How many fine cells one coarse cell spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        bias: Whether to add a learned ``(out_channels,)`` vector.
        eps: Added to the sum of squared weights, under the root.
        groups: Into how many independent runs the channels are cut.
    """

    _op_name = "normalized_conv_transpose3d"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: AxesLike = 2,
        stride: AxesLike = 2,
        padding: AxesLike = 0,
        dilation: AxesLike = 1,
        bias: bool = True,
        eps: float = 1e-8,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        Convolution.__init__(self, in_channels, out_channels, spec, bias, groups)
        self.eps = positive(eps, "eps")


class NormalizedGenerativeConvTranspose3d(GenerativeConvTranspose3d):
    """``NormalizedConvTranspose3d`` without padding or dilation.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        kernel_size: The taps along each axis. Each size is an int, or one int for each axis.
        stride: How many fine cells one coarse cell spans.
        bias: Whether to add a learned ``(out_channels,)`` vector.
        eps: Added to the sum of squared weights, under the root.
        groups: Into how many independent runs the channels are cut.
    """

    _op_name = "normalized_generative_conv_transpose3d"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: AxesLike = 2,
        stride: AxesLike = 2,
        bias: bool = True,
        eps: float = 1e-8,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride)
        Convolution.__init__(self, in_channels, out_channels, spec, bias, groups)
        self.eps = positive(eps, "eps")


class QuantizedConvolution(Convolution):
    """A convolution whose frozen ``weight``, ``scales`` and ``biases`` are a packed weight."""

    dense: ClassVar[type[Convolution]] = Convolution

    def _operator(self) -> Operator:
        """The convolution with the parameters that the layer has now."""
        inputs = self.in_channels // self.groups
        return (
            super()
            ._operator()
            ._replace(
                weight=packed_weight(self, inputs, self.out_channels, self.spec.size, "dense_5d")
            )
        )

    @classmethod
    def from_conv(cls, source: Convolution, group_size: int | None = None, bits: int = 4) -> Self:
        """Pack a layer of the matching kind, keeping its geometry, bias and normalization.

        Args:
            source: The layer to pack.
            group_size: The input channels that share a scale: 32, 64 or 128. By default 64 from 64
                channels up, else 32.
            bits: Of each weight: 4 or 8.
        """
        if not isinstance(source, cls.dense) or isinstance(source, QuantizedConvolution):
            raise ValueError(f"{cls.__name__} cannot be made from a {type(source).__name__}")
        refuse_subclass(source)
        layer = cls.__new__(cls)
        nn.Module.__init__(layer)
        shared = "in_channels out_channels spec groups _kind _op_name convention eps extent bias"
        for name in filter(partial(hasattr, source), shared.split()):
            setattr(layer, name, getattr(source, name))
        pack(layer, source.weight, group_size, bits, source.spec.dimension)
        return layer.train(source.training)  # type: ignore[return-value]


class QuantizedConv3d(QuantizedConvolution):
    """``Conv3d`` with a frozen, packed weight.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        kernel_size: The taps along each axis. Each size is an int, or one int for each axis.
        stride: How many fine cells one coarse cell spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        bias: Whether to add a learned ``(out_channels,)`` vector.
        group_size: The input channels that share a scale: 32, 64 or 128.
        bits: 4 or 8.
        convention: ``'lattice'`` or ``'torch'``, as for ``ops.conv``.
            Without one it is ``'lattice'``, or an error where that would shift or skip rows.
        groups: Into how many independent runs the channels are cut.
    """

    _kind, _op_name = "forward", "conv3d"
    dense = Conv3d

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: AxesLike = 3,
        stride: AxesLike = 1,
        padding: AxesLike = 0,
        dilation: AxesLike = 1,
        bias: bool = True,
        group_size: int | None = None,
        bits: int = 4,
        convention: str | None = None,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        super().__init__(in_channels, out_channels, spec, bias, groups)
        self.convention = window_convention(spec, convention)
        pack(self, self.weight, group_size, bits)


class QuantizedSubmConv3d(QuantizedConvolution):
    """``SubmConv3d`` with a frozen, packed weight.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        kernel_size: The taps along each axis. Each size is an int, or one int for each axis.
        dilation: The distance between taps.
        bias: Whether to add a learned ``(out_channels,)`` vector.
        group_size: The input channels that share a scale: 32, 64 or 128.
        bits: 4 or 8.
        groups: Into how many independent runs the channels are cut.
    """

    _kind, _op_name = "submanifold", "subm_conv3d"
    dense = SubmConv3d

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: AxesLike = 3,
        dilation: AxesLike = 1,
        bias: bool = True,
        group_size: int | None = None,
        bits: int = 4,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, dilation=dilation)
        super().__init__(in_channels, out_channels, spec, bias, groups)
        pack(self, self.weight, group_size, bits)


class QuantizedConvTranspose3d(QuantizedConvolution):
    """``ConvTranspose3d`` with a frozen, packed weight.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        kernel_size: The taps along each axis. Each size is an int, or one int for each axis.
        stride: How many fine cells one coarse cell spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        bias: Whether to add a learned ``(out_channels,)`` vector.
        group_size: The input channels that share a scale: 32, 64 or 128.
        bits: 4 or 8.
        groups: Into how many independent runs the channels are cut.
    """

    _kind, _op_name = "transposed", "conv_transpose3d"
    dense = ConvTranspose3d

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: AxesLike = 2,
        stride: AxesLike = 2,
        padding: AxesLike = 0,
        dilation: AxesLike = 1,
        bias: bool = True,
        group_size: int | None = None,
        bits: int = 4,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        super().__init__(in_channels, out_channels, spec, bias, groups)
        pack(self, self.weight, group_size, bits)


class QuantizedGenerativeConvTranspose3d(QuantizedConvolution):
    """``GenerativeConvTranspose3d`` with a frozen, packed weight.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        kernel_size: The taps along each axis. Each size is an int, or one int for each axis.
        stride: How many fine cells one coarse cell spans.
        bias: Whether to add a learned ``(out_channels,)`` vector.
        group_size: The input channels that share a scale: 32, 64 or 128.
        bits: 4 or 8.
        groups: Into how many independent runs the channels are cut.
    """

    _kind, _op_name = "generative", "generative_conv_transpose3d"
    dense = GenerativeConvTranspose3d

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: AxesLike = 2,
        stride: AxesLike = 2,
        bias: bool = True,
        group_size: int | None = None,
        bits: int = 4,
        groups: int = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride)
        super().__init__(in_channels, out_channels, spec, bias, groups)
        pack(self, self.weight, group_size, bits)
