"""Pooling and upsampling: a table from the geometry, then one segment reduction."""

import mlx.core as mx
import numpy as np

from ..core.observe import observed
from ..core.relation import link_down, link_up
from ..core.sites import MAX_BATCHES
from ..core.tensor import ARITHMETIC_OPS, SparseTensor, sparse
from ..core.types import (
    ArrayLike,
    TripleLike,
    as_floats,
    as_matrix,
    bounded_triple,
    choice,
    integer,
)
from ..core.window import KernelSpec
from ..kernels import gather_rows, join_rows, segment_max, segment_mean, segment_sum
from .targets import Target, on_link, target_sites

POOLS = {"sum": segment_sum, "max": segment_max, "avg": segment_mean}


@observed
def pool3d(
    x: SparseTensor,
    *,
    mode: str = "sum",
    kernel_size: TripleLike = 2,
    stride: TripleLike = 2,
    padding: TripleLike = 0,
    dilation: TripleLike = 1,
    convention: str = "lattice",
) -> SparseTensor:
    """The ``'sum'``, ``'max'`` or ``'avg'`` of the rows in each window of ``conv3d``.

    The average is over the rows that exist, and an empty window gives 0.
    """
    reduce = POOLS[choice(mode, POOLS, "mode")]
    spec = KernelSpec(kernel_size, stride, padding, dilation)
    link = link_down(sparse(x)._sites, spec, None, convention)
    return x._moved(link.out, reduce(as_floats(x._values), link.table.edges[0]))


class _Local:
    """``pool3d`` with its mode fixed."""

    def __init__(self, mode: str) -> None:
        self._mode, self.__name__ = mode, f"{mode}_pool3d"
        self.__doc__ = f"``pool3d`` with ``mode={mode!r}``."

    def __call__(
        self,
        x: SparseTensor,
        *,
        kernel_size: TripleLike = 2,
        stride: TripleLike = 2,
        padding: TripleLike = 0,
        dilation: TripleLike = 1,
        convention: str = "lattice",
    ) -> SparseTensor:
        return pool3d(
            x,
            mode=self._mode,
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            convention=convention,
        )


sum_pool3d, max_pool3d, avg_pool3d = _Local("sum"), _Local("max"), _Local("avg")


@observed
def pool_transpose3d(
    x: SparseTensor,
    target: Target | None = None,
    *,
    kernel_size: TripleLike = 2,
    stride: TripleLike = 2,
    padding: TripleLike = 0,
    dilation: TripleLike = 1,
) -> SparseTensor:
    """The mean of the rows that reach each site of ``conv_transpose3d``, or 0 if none does."""
    spec = KernelSpec(kernel_size, stride, padding, dilation)
    link = link_up(sparse(x)._sites, spec, target_sites(x, target, spec, up=True))
    return on_link(x, link, segment_mean(as_floats(x._values), link.table.edges[0]), target)


@observed
def trilinear_upsample3d(
    x: SparseTensor, target: Target | None = None, *, stride: TripleLike = 2
) -> SparseTensor:
    """Trilinear interpolation over the rows that exist.

    Input ``c`` sits on output ``c * stride``.
    """
    steps = bounded_triple(stride, "stride", 1)
    spec = KernelSpec([2 * s - 1 for s in steps], steps, [s - 1 for s in steps])
    link = link_up(sparse(x)._sites, spec, target_sites(x, target, spec, up=True))
    segments, taps = link.table.edges
    if "trilinear" not in link.table.plans:
        tents = [1 - np.abs(np.arange(1 - s, s)) / s for s in steps]
        weights, owners = np.einsum("i,j,k", *tents).ravel()[np.asarray(taps)], segments.owners()
        shares = weights / np.bincount(owners, weights)[owners]
        link.table.plans["trilinear"] = mx.array(shares.astype(np.float32))
    feats = segment_sum(as_floats(x._values), segments, link.table.plans["trilinear"])
    return on_link(x, link, feats, target)


@observed
def global_pool(x: SparseTensor, *, mode: str = "sum", batch_size: int | None = None) -> mx.array:
    """One row per batch, ``(B, C)``. B is ``batch_size`` if given, and later batches are left out.

    An empty batch gives 0, except for ``'max'``, where it is an error.
    """
    reduce, x = POOLS[choice(mode, POOLS, "mode")], sparse(x)
    size = x.batch_size if batch_size is None else integer(batch_size, "batch_size", 0, MAX_BATCHES)
    segments = x._sites.by_batch(size)
    if mode == "max" and not (size and np.asarray(segments.lengths).all()):
        empty = f"batch {int(np.argmin(np.asarray(segments.lengths)))}" if size else "the tensor"
        raise ValueError(f"global max pooling needs a row in every batch, but {empty} is empty")
    return reduce(as_floats(x._values), segments)


def global_sum_pool(x: SparseTensor, *, batch_size: int | None = None) -> mx.array:
    """``global_pool`` with ``mode='sum'``."""
    return global_pool(x, mode="sum", batch_size=batch_size)


def global_avg_pool(x: SparseTensor, *, batch_size: int | None = None) -> mx.array:
    """``global_pool`` with ``mode='avg'``."""
    return global_pool(x, mode="avg", batch_size=batch_size)


def global_max_pool(x: SparseTensor, *, batch_size: int | None = None) -> mx.array:
    """``global_pool`` with ``mode='max'``."""
    return global_pool(x, mode="max", batch_size=batch_size)


@observed
def broadcast(x: SparseTensor, values: ArrayLike, *, op: str = "add") -> SparseTensor:
    """Combine each row with its batch's row of ``values``, ``(B, C)``.

    ``op`` is one of ``sparse_binary``'s, ``'cat'`` to append the channels, or ``'copy'`` to replace
    the features.
    """
    choice(op, (*ARITHMETIC_OPS, "cat", "copy"), "op")
    rows = as_matrix(values, "values")
    if rows.shape[0] < sparse(x)._sites.batch_size():
        raise ValueError(f"values needs a row for each of {x.batch_size} batches, got {rows.shape}")
    batches = x._sites.batches(rows.shape[0])
    if op == "copy":
        return x._with(gather_rows(rows, batches))
    if op != "cat" and rows.shape[1] != x.channels:
        raise ValueError(f"values must have {x.channels} channels, got shape {rows.shape}")
    return x._with(join_rows(x._values, rows, op, (None, batches)))
