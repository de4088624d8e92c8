"""Layers without parameters: pooling, upsampling and pruning."""

from typing import Any

import mlx.core as mx
from mlx import nn

from .. import ops
from ..core.conventions import window_convention
from ..core.records import Form
from ..core.tensor import SparseTensor, sparse
from ..core.types import ArrayLike, Axes, AxesLike, choice, positive
from ..core.window import KernelSpec
from ..ops.pool import POOLS
from ..ops.targets import Target


def _window(spec: KernelSpec) -> dict[str, Any]:
    return {
        "kernel_size": spec.size,
        "stride": spec.stride,
        "padding": spec.padding,
        "dilation": spec.dilation,
    }


class _Pool(nn.Module):
    mode: str

    def __init__(
        self,
        *,
        kernel_size: AxesLike = 2,
        stride: AxesLike = 2,
        padding: AxesLike = 0,
        dilation: AxesLike = 1,
        convention: str | None = None,
        extent: AxesLike | None = None,
    ) -> None:
        self._hold(KernelSpec(kernel_size, stride, padding, dilation), convention, extent)

    def _hold(self, spec: KernelSpec, convention: str | None, extent: AxesLike | None) -> None:
        nn.Module.__init__(self)
        self.spec, self.convention = spec, window_convention(spec, convention)
        self.extent = Form.forward(spec, self.convention).within(extent).extent

    @property
    def out_extent(self) -> Axes | None:
        """The result's cells along each axis, for the next layer; None without an ``extent``."""
        return Form("forward", self.spec, self.convention, self.extent).out_extent

    def _options(self) -> dict[str, Any]:
        options = {"mode": self.mode, "convention": self.convention, "extent": self.extent}
        return options | _window(self.spec)

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return ops.pool3d(x, **self._options())


class Pool3d(_Pool):
    """The sum, mean or maximum of the rows that exist in each window.

    Args:
        mode: ``'sum'``, ``'avg'`` or ``'max'``.
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        convention: ``'lattice'`` centres odd kernels and gives the rows ``floor(c / stride)``.
            ``'torch'`` has the window and the rows of dense PyTorch and spconv.
            Without one it is ``'lattice'``, or an error where that would shift or skip rows.
        extent: The input's cells along each axis, from 0. Only rows that a dense result would have
            are then made.
    """

    def __init__(
        self,
        *,
        mode: str = "sum",
        kernel_size: AxesLike = 2,
        stride: AxesLike = 2,
        padding: AxesLike = 0,
        dilation: AxesLike = 1,
        convention: str | None = None,
        extent: AxesLike | None = None,
    ) -> None:
        self._hold(KernelSpec(kernel_size, stride, padding, dilation), convention, extent)
        self.mode = choice(mode, POOLS, "mode")


class Pool(_Pool):
    """Reduces the rows in each window, by ``ops.pool``.

    Args:
        mode: ``'sum'``, ``'max'``, or ``'avg'``, which is over the rows that exist.
        kernel_size: The taps along each axis. Each size is an int, or one int for each axis.
        stride: How many input cells one output cell spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        convention: ``'lattice'`` or ``'torch'``, as for ``ops.conv``.
            Without one it is ``'lattice'``, or an error where that would shift or skip rows.
        dimension: The number of spatial axes, from 1 to 4.
        extent: The input's cells along each axis, counted from 0, as spconv's ``spatial_shape``.
            Only rows that a dense layer's result would have are then made.
    """

    def __init__(
        self,
        *,
        mode: str = "sum",
        kernel_size: AxesLike = 2,
        stride: AxesLike = 2,
        padding: AxesLike = 0,
        dilation: AxesLike = 1,
        convention: str | None = None,
        dimension: int = 3,
        extent: AxesLike | None = None,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation, dimension=dimension)
        self._hold(spec, convention, extent)
        self.mode = choice(mode, POOLS, "mode")

    def __call__(self, x: SparseTensor) -> SparseTensor:
        sparse(x).coordinates.check_dimension(self.spec.dimension, "the layer")
        return ops.pool(x, **self._options())


class SumPool3d(_Pool):
    """The sum of each window.

    Args:
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        convention: ``'lattice'`` centres odd kernels and gives the rows ``floor(c / stride)``.
            ``'torch'`` has the window and the rows of dense PyTorch and spconv.
            Without one it is ``'lattice'``, or an error where that would shift or skip rows.
        extent: The input's cells along each axis, from 0. Only rows that a dense result would have
            are then made.
    """

    mode = "sum"


class MaxPool3d(_Pool):
    """The maximum of each window.

    Args:
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        convention: ``'lattice'`` centres odd kernels and gives the rows ``floor(c / stride)``.
            ``'torch'`` has the window and the rows of dense PyTorch and spconv.
            Without one it is ``'lattice'``, or an error where that would shift or skip rows.
        extent: The input's cells along each axis, from 0. Only rows that a dense result would have
            are then made.
    """

    mode = "max"


class AvgPool3d(_Pool):
    """The mean of the rows that exist in each window.

    Args:
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        convention: ``'lattice'`` centres odd kernels and gives the rows ``floor(c / stride)``.
            ``'torch'`` has the window and the rows of dense PyTorch and spconv.
            Without one it is ``'lattice'``, or an error where that would shift or skip rows.
        extent: The input's cells along each axis, from 0. Only rows that a dense result would have
            are then made.
    """

    mode = "avg"


class PoolTranspose3d(nn.Module):
    """For each site of the finer grid, the mean of the rows whose window reaches it.

    A second argument names the output rows.

    Args:
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
    """

    def __init__(
        self,
        *,
        kernel_size: AxesLike = 2,
        stride: AxesLike = 2,
        padding: AxesLike = 0,
        dilation: AxesLike = 1,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.spec = KernelSpec(kernel_size, stride, padding, dilation)

    def __call__(self, x: SparseTensor, target: Target | None = None) -> SparseTensor:
        return ops.pool_transpose3d(x, target, **_window(self.spec))


class TrilinearUpsample3d(nn.Module):
    """``layer(x, target)`` interpolates between the rows of ``x``, onto a finer grid.

    Args:
        stride: Input ``c`` sits on output ``c * stride``.
    """

    def __init__(self, *, stride: AxesLike = 2) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.spec = KernelSpec(stride=stride)

    def __call__(self, x: SparseTensor, target: Target | None = None) -> SparseTensor:
        return ops.trilinear_upsample3d(x, target, stride=self.spec.stride)


class _GlobalPool(nn.Module):
    mode: str

    def __call__(self, x: SparseTensor) -> mx.array:
        return ops.global_pool(x, mode=self.mode)


class GlobalSumPool(_GlobalPool):
    """The sum of each batch, ``(B, C)``."""

    mode = "sum"


class GlobalAvgPool(_GlobalPool):
    """The mean of each batch, ``(B, C)``."""

    mode = "avg"


class GlobalMaxPool(_GlobalPool):
    """The maximum of each batch, ``(B, C)``."""

    mode = "max"


class Pruning(nn.Module):
    """``layer(x, mask)`` keeps the rows of a tensor where the ``(N,)`` mask is true."""

    def __call__(self, x: SparseTensor, mask: ArrayLike) -> SparseTensor:
        return ops.prune_mask(x, mask)


class GeneralizedMeanPool(nn.Module):
    """``ops.generalized_mean_pool`` with a learned exponent ``p``: a tensor to ``(B, C)``.

    Args:
        p: What the exponent starts as.
        eps: The least value that a feature counts as.
    """

    def __init__(self, p: float = 3.0, eps: float = 1e-6) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.p, self.eps = mx.array([positive(p, "p")]), positive(eps, "eps")

    def __call__(self, x: SparseTensor) -> mx.array:
        return ops.generalized_mean_pool(x, self.p, eps=self.eps)
