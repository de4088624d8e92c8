"""Between a cell and its children: copies of its features, or moves between space and channels."""

import numpy as np

from ..core.tensor import SparseTensor, sparse
from ..core.types import ArrayLike, AxesLike, host
from ..extend import KernelSpec, RowMap, gather_rows, link_down, link_up, primitive
from ..kernels import Array, int32


def _spec(x: SparseTensor, factor: AxesLike) -> KernelSpec:
    return KernelSpec(factor, factor, dimension=sparse(x).dimension)


def _spread(
    x: SparseTensor, spec: KernelSpec, keep: ArrayLike | SparseTensor | None, parts: int
) -> SparseTensor:
    """Each child gets one of the ``parts`` into which its parent's channels are cut."""
    if isinstance(keep, SparseTensor):
        children, table = link_up(x.coordinates, spec, keep.coordinates)
        parents, taps = table.host().max(axis=0), table.host().argmax(axis=0)
    else:
        children = x.coordinates.reach(spec.window("torch"), to_fine=True)
        kept: Array = np.arange(len(children))
        if keep is not None:
            mask, shape = host(keep, "keep"), (len(x.coordinates), spec.volume)
            if mask.shape != shape or mask.dtype != bool:
                raise ValueError(
                    f"keep must be bools of shape {shape}, got {mask.dtype} {mask.shape}"
                )
            kept = np.flatnonzero(mask)
            children = children.subset(kept)
        parents, taps = np.divmod(kept, spec.volume)
    pieces = x.values.reshape(len(x.coordinates) * parts, x.channels // parts)
    rows = np.where(parents < 0, -1, parents * parts + taps % parts)
    values = gather_rows(pieces, RowMap.trusted(int32(rows), len(pieces), parts == spec.volume))
    return x.moved_to(children, values, *([keep] if isinstance(keep, SparseTensor) else []))


@primitive
def subdivide(
    x: SparseTensor, factor: AxesLike = 2, *, keep: ArrayLike | SparseTensor | None = None
) -> SparseTensor:
    """Cuts each cell into children, which all get its features.

    Args:
        x: A sparse tensor, whose stride is divisible by the factor.
        factor: The children along each axis or all. They are in order, the last axis fastest.
        keep: The children to keep: ``(N, children)`` bools, or a finer tensor whose rows to give.
            A row of it that has no parent gets zeros. By default all are kept.
    """
    return _spread(x, _spec(x, factor), keep, 1)


@primitive
def channels_to_space(
    x: SparseTensor, factor: AxesLike = 2, *, keep: ArrayLike | SparseTensor | None = None
) -> SparseTensor:
    """The inverse of ``space_to_channels``: ``children * C`` channels become children of C each.

    Args:
        x: A sparse tensor, whose stride is divisible by the factor.
        factor: The children along each axis or all. They are in order, the last axis fastest.
        keep: The children to keep: ``(N, children)`` bools, or a finer tensor whose rows to give.
            A row of it that has no parent gets zeros. By default all are kept.
    """
    spec = _spec(x, factor)
    if x.channels % spec.volume:
        raise ValueError(f"{spec.volume} children cannot share {x.channels} channels equally")
    return _spread(x, spec, keep, spec.volume)


@primitive
def space_to_channels(x: SparseTensor, factor: AxesLike = 2) -> SparseTensor:
    """Gives each coarse cell the channels of its children, side by side; zeros where one is absent.

    Args:
        x: A sparse tensor of C channels. The result has ``children * C``.
        factor: The children along each axis or all. They are in order, the last axis fastest.
    """
    spec = _spec(x, factor)
    parents, table = link_down(x.coordinates, spec, convention="torch")
    rows = RowMap.trusted(int32(table.host().T.ravel()), table.sources, distinct=True)
    values = gather_rows(x.values, rows).reshape(len(parents), spec.volume * x.channels)
    return x.moved_to(parents, values)
