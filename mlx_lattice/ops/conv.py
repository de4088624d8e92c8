"""Sparse convolutions: a table from the geometry, then one gather-GEMM.

``weight`` is ``(O, k1, ..., kD, I)``, ``(K, I, O)``, ``(O, I)`` or a ``QuantizedWeight``, where I
counts the channels of one group. Results keep the type of the features; sums are float32.
"""

from typing import NamedTuple

import mlx.core as mx

from .. import kernels
from ..core import records
from ..core.quantized import Weight, filters_of, kernel_size_of
from ..core.records import Form
from ..core.tensor import SparseTensor, sparse, value_of
from ..core.types import ArrayLike, AxesLike, per_channel, positive
from ..extend import KernelSpec, Segments, Table, gather_gemm, segment_sum, values_of
from ..extend.validated import checked_filters
from .targets import Target, link_of, tensors_among


class _Unset(int):
    """A default ``kernel_size``, which gives way to the weight's own shape."""


_THREE, _TWO = _Unset(3), _Unset(2)


def kernel_spec(
    weight: Weight,
    size: AxesLike,
    stride: AxesLike = 1,
    padding: AxesLike = 0,
    dilation: AxesLike = 1,
    dimension: int = 3,
) -> KernelSpec:
    """The kernel that a call describes, checked against what its weight says of itself."""
    own = kernel_size_of(weight, dimension)
    size = own if own and isinstance(size, _Unset) else size
    return _fitting(KernelSpec(size, stride, padding, dilation, dimension=dimension), own)


def _fitting(spec: KernelSpec, own: tuple[int, ...] | None) -> KernelSpec:
    if own and own != spec.size:
        raise ValueError(f"kernel_size is {spec.size}, but the weight's kernel is {own}")
    return spec


class Operator(NamedTuple):
    """All of a convolution but its input and target. With ``eps`` it is normalized."""

    name: str
    form: Form
    weight: Weight
    bias: ArrayLike | None
    groups: int = 1
    eps: float | None = None

    def operands(self, channels: int) -> tuple[kernels.Filters, mx.array | None]:
        """The checked weight and bias, as the kernel takes them."""
        spec = self.form.spec
        _fitting(spec, kernel_size_of(self.weight, spec.dimension))
        by_tap = filters_of(self.weight, spec.dimension)
        filters = checked_filters(
            by_tap if isinstance(by_tap, mx.array) else self.weight,
            channels,
            spec.volume,
            self.groups,
        )
        bias = None if self.bias is None else per_channel(self.bias, filters.shape[0], "bias")
        return filters, bias

    def __call__(self, x: SparseTensor, target: Target | None = None) -> SparseTensor:
        (out, table), values = link_of(x, self.form, target), values_of(x)
        (filters, bias), groups = self.operands(x.channels), int(self.groups)
        pointwise = self.form.kind == "submanifold" and self.form.spec.is_pointwise
        if self.eps is None or pointwise:
            result = kernels.gather_gemm(values, filters, table, groups, kernels.Epilogue(bias))
        else:
            result = _normalized(
                values, kernels.dense(filters, mx.float32), table, groups, self.eps
            )
            result = (result if bias is None else result + bias).astype(x.dtype)
        y = x.moved_to(out, result, *tensors_among(target))
        if records.current_listener():
            ends = value_of(y), value_of(x), self.form, target is not None, table
            records.emit(
                records.Convolution(self.name, *ends, self.weight, self.bias, groups, self.eps)
            )
        return y


def _normalized(
    values: mx.array, weight: mx.array, table: Table, groups: int, eps: float
) -> mx.array:
    edges, taps = table.edges
    present = table.plans.setdefault("taps", Segments.trusted(edges.offsets, taps, table.taps))
    energy = segment_sum((weight * weight).sum(axis=2).T, present)
    sums = gather_gemm(values.astype(mx.float32), weight, table, groups=groups)
    return sums * mx.rsqrt(energy + max(eps, 1e-37))


def conv(
    x: SparseTensor,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    kernel_size: AxesLike = _THREE,
    stride: AxesLike = 1,
    padding: AxesLike = 0,
    dilation: AxesLike = 1,
    coordinates: Target | None = None,
    convention: str | None = None,
    groups: int = 1,
    extent: AxesLike | None = None,
) -> SparseTensor:
    """``y[o] = bias + sum_j W_j x[o * stride + (j - h) * dilation - padding]``, with O channels.

    Under ``convention='lattice'``, h centres each odd axis and the rows are the distinct
    ``floor(c / stride)``. Under ``'torch'``, h is 0 and the rows are every site whose window holds
    an input, as in dense PyTorch and spconv.

    Args:
        x: A tensor of one to four dimensions, with ``I * groups`` channels.
        weight: ``(O, k1, ..., kD, I)`` or a ``QuantizedWeight``.
        bias: ``(O,)``.
        kernel_size: By default the weight's own. This and the other sizes are an int or D ints.
        stride: How many input cells one output cell spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        coordinates: The output rows, as a tensor, a coordinate set or an array.
        convention: ``'lattice'`` or ``'torch'``.
            Without one it is ``'lattice'``, or an error where that would shift or skip rows.
        groups: Into how many independent runs the input and output channels are cut.
        extent: The input's cells along each axis, counted from 0, as spconv's ``spatial_shape``.
            Only rows that a dense layer's result would have are then made.
    """
    spec = kernel_spec(
        weight, kernel_size, stride, padding, dilation, dimension=sparse(x).dimension
    )
    operator = Operator("conv", Form.forward(spec, convention).within(extent), weight, bias, groups)
    return operator(x, coordinates)


def subm_conv(
    x: SparseTensor,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    kernel_size: AxesLike = _THREE,
    dilation: AxesLike = 1,
    coordinates: Target | None = None,
    groups: int = 1,
) -> SparseTensor:
    """A centred convolution with an odd kernel, on the input's own rows, with O channels.

    Args:
        x: A tensor of one to four dimensions, with ``I * groups`` channels.
        weight: ``(O, k1, ..., kD, I)`` or a ``QuantizedWeight``.
        bias: ``(O,)``.
        kernel_size: By default the weight's own. This and the other sizes are an int or D ints.
        dilation: The distance between taps.
        coordinates: Other output rows of the same stride.
        groups: Into how many independent runs the input and output channels are cut.
    """
    spec = kernel_spec(
        weight, kernel_size, dilation=dilation, dimension=sparse(x).dimension
    ).require_submanifold()
    operator = Operator("subm_conv", Form("submanifold", spec), weight, bias, groups)
    return operator(x, coordinates)


def conv_transpose(
    x: SparseTensor,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    kernel_size: AxesLike = _TWO,
    stride: AxesLike = 2,
    padding: AxesLike = 0,
    dilation: AxesLike = 1,
    coordinates: Target | None = None,
    groups: int = 1,
    extent: AxesLike | None = None,
) -> SparseTensor:
    """Adds ``W_j x[c]`` at ``c * stride + j * dilation - padding``, with O channels.

    The rows are every site reached, or ``coordinates``, such as a skip connection's tensor.

    Args:
        x: A tensor of one to four dimensions, with ``I * groups`` channels.
        weight: ``(O, k1, ..., kD, I)`` or a ``QuantizedWeight``.
        bias: ``(O,)``.
        kernel_size: By default the weight's own. This and the other sizes are an int or D ints.
        stride: How many output cells one input cell spans. It must divide the stride of ``x``.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        coordinates: The output rows, as a tensor, a coordinate set or an array.
        groups: Into how many independent runs the input and output channels are cut.
        extent: The input's cells along each axis, counted from 0, as spconv's ``spatial_shape``.
            Only rows that a dense layer's result would have are then made.
    """
    spec = kernel_spec(
        weight, kernel_size, stride, padding, dilation, dimension=sparse(x).dimension
    )
    operator = Operator(
        "conv_transpose", Form("transposed", spec).within(extent), weight, bias, groups
    )
    return operator(x, coordinates)


def conv3d(
    x: SparseTensor,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    kernel_size: AxesLike = _THREE,
    stride: AxesLike = 1,
    padding: AxesLike = 0,
    dilation: AxesLike = 1,
    coordinates: Target | None = None,
    convention: str | None = None,
    groups: int = 1,
    extent: AxesLike | None = None,
) -> SparseTensor:
    """A convolution in three dimensions: each output row sums ``W[tap] @ x[row]`` over the rows in
    its window.

    The result has O channels.

    Args:
        x: A three-dimensional tensor of ``I * groups`` channels.
        weight: ``(O, kx, ky, kz, I)``, ``(taps, I, O)`` or a ``QuantizedWeight``.
        bias: ``(O,)``.
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        coordinates: The output rows, as a tensor, a coordinate set or an array.
        convention: ``'lattice'`` centres odd kernels and gives the rows ``floor(c / stride)``.
            ``'torch'`` has the window and the rows of dense PyTorch and spconv.
            Without one it is ``'lattice'``, or an error where that would shift or skip rows.
        groups: Into how many independent runs the channels are cut.
        extent: The input's cells along each axis, from 0. Only rows that a dense result would have
            are then made.
    """
    spec = kernel_spec(weight, kernel_size, stride, padding, dilation)
    operator = Operator(
        "conv3d", Form.forward(spec, convention).within(extent), weight, bias, groups
    )
    return operator(x, coordinates)


def subm_conv3d(
    x: SparseTensor,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    kernel_size: AxesLike = _THREE,
    dilation: AxesLike = 1,
    coordinates: Target | None = None,
    groups: int = 1,
) -> SparseTensor:
    """A centred convolution whose output rows are its input's, so the tensor stays as sparse.

    The result has O channels.

    Args:
        x: A three-dimensional tensor of ``I * groups`` channels.
        weight: ``(O, kx, ky, kz, I)``, ``(taps, I, O)`` or a ``QuantizedWeight``.
        bias: ``(O,)``.
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        dilation: The distance between taps.
        coordinates: The output rows, as a tensor, a coordinate set or an array.
        groups: Into how many independent runs the channels are cut.
    """
    spec = kernel_spec(weight, kernel_size, dilation=dilation).require_submanifold()
    operator = Operator("subm_conv3d", Form("submanifold", spec), weight, bias, groups)
    return operator(x, coordinates)


def conv_transpose3d(
    x: SparseTensor,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    kernel_size: AxesLike = _TWO,
    stride: AxesLike = 2,
    padding: AxesLike = 0,
    dilation: AxesLike = 1,
    coordinates: Target | None = None,
    groups: int = 1,
    extent: AxesLike | None = None,
) -> SparseTensor:
    """A transposed convolution: each row spreads over its window on the finer grid.

    The result has every site that is reached, and O channels.

    Args:
        x: A three-dimensional tensor of ``I * groups`` channels.
        weight: ``(O, kx, ky, kz, I)``, ``(taps, I, O)`` or a ``QuantizedWeight``.
        bias: ``(O,)``.
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        coordinates: The output rows, as a tensor, a coordinate set or an array.
        groups: Into how many independent runs the channels are cut.
        extent: The input's cells along each axis, from 0. Only rows that a dense result would have
            are then made.
    """
    spec = kernel_spec(weight, kernel_size, stride, padding, dilation)
    operator = Operator(
        "conv_transpose3d", Form("transposed", spec).within(extent), weight, bias, groups
    )
    return operator(x, coordinates)


def generative_conv_transpose3d(
    x: SparseTensor,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    kernel_size: AxesLike = _TWO,
    stride: AxesLike = 2,
    coordinates: Target | None = None,
    groups: int = 1,
) -> SparseTensor:
    """A transposed convolution without padding or dilation, which makes every site that it reaches.

    The result has O channels.

    Args:
        x: A three-dimensional tensor of ``I * groups`` channels.
        weight: ``(O, kx, ky, kz, I)``, ``(taps, I, O)`` or a ``QuantizedWeight``.
        bias: ``(O,)``.
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        coordinates: The output rows, as a tensor, a coordinate set or an array.
        groups: Into how many independent runs the channels are cut.
    """
    spec = kernel_spec(weight, kernel_size, stride)
    operator = Operator(
        "generative_conv_transpose3d", Form("generative", spec), weight, bias, groups
    )
    return operator(x, coordinates)


def normalized_subm_conv3d(
    x: SparseTensor,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    kernel_size: AxesLike = _THREE,
    dilation: AxesLike = 1,
    eps: float = 1e-8,
    coordinates: Target | None = None,
    groups: int = 1,
) -> SparseTensor:
    """``subm_conv3d`` divided by ``sqrt(Q + eps)`` before the bias.

    Q is each output channel's sum of squared weights over the taps that meet a row. A pointwise
    kernel is not normalized.

    Args:
        x: A three-dimensional tensor of ``I * groups`` channels.
        weight: ``(O, kx, ky, kz, I)``, ``(taps, I, O)`` or a ``QuantizedWeight``.
        bias: ``(O,)``.
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        dilation: The distance between taps.
        eps: Keeps the divisor from 0.
        coordinates: The output rows, as a tensor, a coordinate set or an array.
        groups: Into how many independent runs the channels are cut.
    """
    spec = kernel_spec(weight, kernel_size, dilation=dilation).require_submanifold()
    operator = Operator(
        "normalized_subm_conv3d",
        Form("submanifold", spec),
        weight,
        bias,
        groups,
        positive(eps, "eps"),
    )
    return operator(x, coordinates)


def normalized_conv_transpose3d(
    x: SparseTensor,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    kernel_size: AxesLike = _TWO,
    stride: AxesLike = 2,
    padding: AxesLike = 0,
    dilation: AxesLike = 1,
    eps: float = 1e-8,
    coordinates: Target | None = None,
    groups: int = 1,
) -> SparseTensor:
    """A transposed convolution, divided by ``sqrt(Q + eps)`` before the bias.

    Q is each output channel's sum of squared weights over the taps that meet a row.

    Args:
        x: A three-dimensional tensor of ``I * groups`` channels.
        weight: ``(O, kx, ky, kz, I)``, ``(taps, I, O)`` or a ``QuantizedWeight``.
        bias: ``(O,)``.
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        eps: Keeps the divisor from 0.
        coordinates: The output rows, as a tensor, a coordinate set or an array.
        groups: Into how many independent runs the channels are cut.
    """
    spec = kernel_spec(weight, kernel_size, stride, padding, dilation)
    operator = Operator(
        "normalized_conv_transpose3d",
        Form("transposed", spec),
        weight,
        bias,
        groups,
        positive(eps, "eps"),
    )
    return operator(x, coordinates)


def normalized_generative_conv_transpose3d(
    x: SparseTensor,
    weight: Weight,
    bias: ArrayLike | None = None,
    *,
    kernel_size: AxesLike = _TWO,
    stride: AxesLike = 2,
    eps: float = 1e-8,
    coordinates: Target | None = None,
    groups: int = 1,
) -> SparseTensor:
    """A transposed convolution without padding or dilation, divided by ``sqrt(Q + eps)`` before the
    bias.

    Q is each output channel's sum of squared weights over the taps that meet a row.

    Args:
        x: A three-dimensional tensor of ``I * groups`` channels.
        weight: ``(O, kx, ky, kz, I)``, ``(taps, I, O)`` or a ``QuantizedWeight``.
        bias: ``(O,)``.
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        eps: Keeps the divisor from 0.
        coordinates: The output rows, as a tensor, a coordinate set or an array.
        groups: Into how many independent runs the channels are cut.
    """
    spec = kernel_spec(weight, kernel_size, stride)
    operator = Operator(
        "normalized_generative_conv_transpose3d",
        Form("generative", spec),
        weight,
        bias,
        groups,
        positive(eps, "eps"),
    )
    return operator(x, coordinates)
