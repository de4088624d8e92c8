"""Pooling and upsampling: a table from the geometry, then one segment reduction."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from ..core.coordinates import MAX_BATCHES
from ..core.records import Form, GlobalPooling, Pooling, Value, emit
from ..core.tensor import ARITHMETIC_OPS, SparseTensor, sparse, value_of
from ..core.types import ArrayLike, AxesLike, as_matrix, choice, integer, per_axis, positive
from ..extend import (
    KernelSpec,
    gather_rows,
    join_rows,
    primitive,
    segment_max,
    segment_mean,
    segment_sum,
    values_of,
)
from .targets import Target, link_of, tensors_among

POOLS = {"sum": segment_sum, "max": segment_max, "avg": segment_mean}


def _pooled(
    name: str, x: SparseTensor, form: Form, mode: str, target: Target | None = None
) -> SparseTensor:
    reduce, (out, table) = POOLS[choice(mode, POOLS, "mode")], link_of(x, form, target)
    y = x.moved_to(out, reduce(values_of(x), table.edges[0]), *tensors_among(target))
    emit(Pooling(name, value_of(y), value_of(x), form, target is not None, mode))
    return y


def pool(
    x: SparseTensor,
    *,
    mode: str = "sum",
    kernel_size: AxesLike = 2,
    stride: AxesLike = 2,
    padding: AxesLike = 0,
    dilation: AxesLike = 1,
    convention: str | None = None,
    extent: AxesLike | None = None,
) -> SparseTensor:
    """Reduces the rows in each window of ``conv``, channel by channel. An empty window gives 0.

    Args:
        x: A tensor of one to four dimensions.
        mode: ``'sum'``, ``'max'``, or ``'avg'``, which is over the rows that exist.
        kernel_size: The taps along each axis. Each size is an int, or one int for each axis.
        stride: How many input cells one output cell spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        convention: ``'lattice'`` or ``'torch'``, as for ``conv``.
            Without one it is ``'lattice'``, or an error where that would shift or skip rows.
        extent: The input's cells along each axis, counted from 0, as spconv's ``spatial_shape``.
            Only rows that a dense layer's result would have are then made.
    """
    spec = KernelSpec(kernel_size, stride, padding, dilation, dimension=sparse(x).dimension)
    return _pooled("pool", x, Form.forward(spec, convention).within(extent), mode)


def pool3d(
    x: SparseTensor,
    *,
    mode: str = "sum",
    kernel_size: AxesLike = 2,
    stride: AxesLike = 2,
    padding: AxesLike = 0,
    dilation: AxesLike = 1,
    convention: str | None = None,
    extent: AxesLike | None = None,
) -> SparseTensor:
    """The sum, mean or maximum of the rows that exist in each window, in three dimensions.

    Args:
        x: A sparse tensor.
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
    spec = KernelSpec(kernel_size, stride, padding, dilation)
    return _pooled("pool3d", x, Form.forward(spec, convention).within(extent), mode)


def _local(mode: str, summary: str) -> Callable[..., SparseTensor]:
    """``pool3d`` with its mode fixed."""

    def local(
        x: SparseTensor,
        *,
        kernel_size: AxesLike = 2,
        stride: AxesLike = 2,
        padding: AxesLike = 0,
        dilation: AxesLike = 1,
        convention: str | None = None,
        extent: AxesLike | None = None,
    ) -> SparseTensor:
        """{summary} An empty window gives 0.

        Args:
            x: A tensor of three dimensions.
            kernel_size: The taps along each axis. Each size is an int, or one for each axis.
            stride: How many input cells one output cell spans.
            padding: How far the window is moved towards lower coordinates.
            dilation: The distance between taps.
            convention: ``'lattice'`` centres odd kernels and gives the rows ``floor(c / stride)``.
                ``'torch'`` has the window and the rows of dense PyTorch and spconv.
                Without one it is ``'lattice'``, or an error where that would shift or skip rows.
            extent: The input's cells along each axis, from 0. Only rows that a dense result would
                have are then made.
        """
        form = Form.forward(KernelSpec(kernel_size, stride, padding, dilation), convention)
        return _pooled("pool3d", x, form.within(extent), mode)

    local.__name__ = local.__qualname__ = f"{mode}_pool3d"
    local.__doc__ = local.__doc__ and local.__doc__.format(summary=summary)
    return local


sum_pool3d = _local("sum", "The sum of the rows in each window.")
max_pool3d = _local("max", "Each channel's maximum over the rows in each window.")
avg_pool3d = _local("avg", "The mean of the rows that exist in each window.")


def pool_transpose(
    x: SparseTensor,
    target: Target | None = None,
    *,
    kernel_size: AxesLike = 2,
    stride: AxesLike = 2,
    padding: AxesLike = 0,
    dilation: AxesLike = 1,
) -> SparseTensor:
    """The mean of the rows that reach each site of ``conv_transpose``, or 0 if none does.

    ``x`` has one to four dimensions, ``target`` names the output rows, and the sizes are those of
    ``conv_transpose``.

    Args:
        x: A sparse tensor.
        target: The output rows, as a tensor, a coordinate set or an array.
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
    """
    spec = KernelSpec(kernel_size, stride, padding, dilation, dimension=sparse(x).dimension)
    return _pooled("pool_transpose", x, Form("transposed", spec), "avg", target)


def pool_transpose3d(
    x: SparseTensor,
    target: Target | None = None,
    *,
    kernel_size: AxesLike = 2,
    stride: AxesLike = 2,
    padding: AxesLike = 0,
    dilation: AxesLike = 1,
) -> SparseTensor:
    """For each site of the finer grid, the mean of the rows whose window reaches it, or 0.

    ``x`` has three dimensions.

    Args:
        x: A sparse tensor.
        target: The output rows, as a tensor, a coordinate set or an array.
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        stride: How many cells of the finer side one cell of the coarser spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
    """
    spec = KernelSpec(kernel_size, stride, padding, dilation)
    return _pooled("pool_transpose3d", x, Form("transposed", spec), "avg", target)


def trilinear_upsample3d(
    x: SparseTensor, target: Target | None = None, *, stride: AxesLike = 2
) -> SparseTensor:
    """Trilinear interpolation over the rows that exist.

    Input ``c`` sits on output ``c * stride``.

    Args:
        x: A sparse tensor.
        target: The output rows, as a tensor, a coordinate set or an array.
        stride: How many cells of the finer side one cell of the coarser spans.
    """
    steps = per_axis(stride, "stride", 1, 3)
    spec = KernelSpec([2 * s - 1 for s in steps], steps, [s - 1 for s in steps])
    form = Form("trilinear", spec)
    link = link_of(x, form, target)
    segments, taps = link.table.edges
    if "trilinear" not in link.table.plans:
        tents = [1 - np.abs(np.arange(1 - s, s)) / s for s in steps]
        weights, owners = np.einsum("i,j,k", *tents).ravel()[np.asarray(taps)], segments.owners()
        shares = weights / np.bincount(owners, weights)[owners]
        link.table.plans["trilinear"] = mx.array(shares.astype(np.float32))
    values = segment_sum(values_of(x), segments, link.table.plans["trilinear"])
    y = x.moved_to(link.out, values, *tensors_among(target))
    emit(Pooling("trilinear_upsample3d", value_of(y), value_of(x), form, target is not None, None))
    return y


def global_pool(x: SparseTensor, *, mode: str = "sum", batch_size: int | None = None) -> mx.array:
    """One row per batch, ``(B, C)``. B is ``batch_size`` if given, and later batches are left out.

    An empty batch gives 0, except for ``'max'``, where it is an error.

    Args:
        x: A sparse tensor.
        mode: ``'sum'``, ``'avg'`` or ``'max'``.
        batch_size: The number of batches, B; by default the tensor's own.
    """
    reduce, x = POOLS[choice(mode, POOLS, "mode")], sparse(x)
    size = x.batch_size if batch_size is None else integer(batch_size, "batch_size", 0, MAX_BATCHES)
    segments = x.coordinates.by_batch(size)
    if mode == "max" and not (size and np.asarray(segments.lengths).all()):
        empty = f"batch {int(np.argmin(np.asarray(segments.lengths)))}" if size else "the tensor"
        raise ValueError(f"global max pooling needs a row in every batch, but {empty} is empty")
    y = reduce(values_of(x), segments)
    emit(GlobalPooling("global_pool", Value(y), value_of(x), mode, batch_size))
    return y


def global_sum_pool(x: SparseTensor, *, batch_size: int | None = None) -> mx.array:
    """The sum of each batch's rows, ``(B, C)``.

    Args:
        x: A sparse tensor.
        batch_size: The number of batches, B; by default the tensor's own.
    """
    return global_pool(x, mode="sum", batch_size=batch_size)


def global_avg_pool(x: SparseTensor, *, batch_size: int | None = None) -> mx.array:
    """The mean of each batch's rows, ``(B, C)``. An empty batch gives 0.

    Args:
        x: A sparse tensor.
        batch_size: The number of batches, B; by default the tensor's own.
    """
    return global_pool(x, mode="avg", batch_size=batch_size)


def global_max_pool(x: SparseTensor, *, batch_size: int | None = None) -> mx.array:
    """Each channel's maximum over each batch's rows, ``(B, C)``. An empty batch is a ValueError.

    Args:
        x: A sparse tensor.
        batch_size: The number of batches, B; by default the tensor's own.
    """
    return global_pool(x, mode="max", batch_size=batch_size)


@primitive
def generalized_mean_pool(
    x: SparseTensor, p: float | mx.array = 3.0, *, eps: float = 1e-6
) -> mx.array:
    """``mean(max(x, eps) ** p) ** (1 / p)`` over each batch's rows: ``(B, C)``; 0 if it has none.

    Args:
        x: A tensor of floats.
        p: The positive exponent: 1 gives the mean, and a large one nearly the maximum. An array of
            one value, or of one for each channel, gets a gradient.
        eps: The least value that a feature counts as.
    """
    batches = sparse(x).coordinates.batches(x.batch_size)
    power = p if isinstance(p, mx.array) else mx.array(positive(p, "p"))
    if power.shape not in ((), (1,), (x.channels,)):
        raise ValueError(f"p must be a number or have shape ({x.channels},), got {power.shape}")
    logs = mx.log(mx.maximum(values_of(x).astype(mx.float32), positive(eps, "eps")))
    most = segment_max(mx.stop_gradient(logs), batches.readers)  # so that no power overflows
    means = segment_mean(
        mx.exp(power * join_rows(logs, most, "sub", (None, batches))), batches.readers
    )
    filled = batches.readers.lengths[:, None] > 0
    return (filled * mx.exp(most + mx.log(mx.where(filled, means, 1)) / power)).astype(x.dtype)


@primitive
def broadcast(x: SparseTensor, values: ArrayLike, *, op: str = "add") -> SparseTensor:
    """Combine each row with its batch's row of ``values``, ``(B, C)``.

    ``op`` is arithmetic such as ``'add'`` or ``'mul'``, ``'cat'`` to append the channels, or
    ``'copy'`` to replace the features.

    Args:
        x: A sparse tensor.
        values: ``(B, C)``.
        op: How they are combined.
    """
    choice(op, (*ARITHMETIC_OPS, "cat", "copy"), "op")
    rows = as_matrix(values, "values")
    if rows.shape[0] < sparse(x).coordinates.batch_size():
        raise ValueError(f"values needs a row for each of {x.batch_size} batches, got {rows.shape}")
    batches = x.coordinates.batches(rows.shape[0])
    if op == "copy":
        return x.with_values(gather_rows(rows, batches))
    if op != "cat" and rows.shape[1] != x.channels:
        raise ValueError(f"values must have {x.channels} channels, got shape {rows.shape}")
    return x.with_values(join_rows(x.values, rows, op, (None, batches)))
