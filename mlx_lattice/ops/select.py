"""Keeping some of a tensor's rows."""

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ..core.compat.padding import active_mask
from ..core.tensor import SparseTensor, sparse
from ..core.types import COUNTED, ArrayLike, AxesLike, host, host_integers
from ..extend import RowMap, gather_rows, primitive
from ..kernels import Array, int32


def _keep(x: SparseTensor, rows: Array, distinct: bool = True) -> SparseTensor:
    feats = gather_rows(x.values, RowMap.trusted(int32(rows), len(x.coordinates), distinct))
    return x.moved_to(x.coordinates.subset(rows), feats)


@primitive
def prune(x: SparseTensor, rows: ArrayLike) -> SparseTensor:
    """The listed rows, in the order given.

    Args:
        x: A sparse tensor.
        rows: ``(M,)`` row numbers.
    """
    kept = host_integers(rows, "rows", 0, len(sparse(x).coordinates) - 1)
    return _keep(x, kept, distinct=int(np.bincount(kept).max(initial=0)) <= 1)


@primitive
def prune_mask(x: SparseTensor, mask: ArrayLike) -> SparseTensor:
    """The rows where ``mask``, a boolean per row, is true.

    Args:
        x: A sparse tensor.
        mask: ``(N,)`` booleans.
    """
    return _keep(x, np.flatnonzero(active_mask(mask, sparse(x).coordinates)))


def _corner(value: Any, name: str, dimension: int) -> Array:
    corner = host(value, name)
    if corner.shape not in ((), (dimension,)) or corner.dtype.kind not in "iu":
        raise ValueError(f"{name} must be an int or {COUNTED[dimension]} ints, got {value!r}")
    return corner


@primitive
def crop(x: SparseTensor, *, min_coord: AxesLike, max_coord: AxesLike) -> SparseTensor:
    """The rows inside a box of logical coordinates, both ends included.

    Args:
        x: A sparse tensor.
        min_coord: The lower corner, without the batch.
        max_coord: The upper corner.
    """
    xyz = sparse(x).coordinates.rows[:, 1:]
    inside = (xyz >= _corner(min_coord, "min_coord", x.dimension)) & (
        xyz <= _corner(max_coord, "max_coord", x.dimension)
    )
    return _keep(x, np.flatnonzero(inside.all(axis=1)))


def topk_rows(x: SparseTensor, counts: Sequence[int] | ArrayLike, *, rho: float = 1.0) -> mx.array:
    """Row numbers of each batch's ``int(counts[b] * rho)`` largest values of channel 0.

    They come batch by batch, in rising order of value. Of equal values the later row ranks higher,
    and NaN ranks highest.

    Args:
        x: A sparse tensor.
        counts: ``(B,)``: how many to take of each batch.
        rho: A factor on the counts.
    """
    wanted = host_integers(counts, "counts", 0, 2**31 - 1)
    if len(wanted) < sparse(x).batch_size:
        raise ValueError(
            f"counts needs one entry for each of {x.batch_size} batches, got {len(wanted)}"
        )
    if not 0 <= rho < math.inf:
        raise ValueError(f"rho must be finite and not negative, got {rho!r}")
    if x.channels == 0:
        raise ValueError("topk_rows ranks by channel 0, but x has no channels")
    batches = x.coordinates.rows[:, 0]
    order = np.lexsort((host(x.values[:, 0], "the features that topk_rows ranks"), batches))
    ends = np.cumsum(np.bincount(batches, minlength=len(wanted)))
    from_top = ends[batches[order]] - np.arange(len(order))
    return int32(order[from_top <= np.floor(wanted * float(rho))[batches[order]]])
