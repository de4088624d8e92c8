"""Keeping some of a tensor's rows."""

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ..core.observe import observed
from ..core.tensor import SparseTensor, sparse
from ..core.types import ArrayLike, TripleLike, host, host_integers
from ..kernels import Array, RowMap, gather_rows, int32


def _keep(x: SparseTensor, rows: Array, distinct: bool = True) -> SparseTensor:
    feats = gather_rows(x._values, RowMap(int32(rows), x._sites.count, distinct))
    return x._moved(x._sites.subset(rows), feats)


@observed
def prune(x: SparseTensor, rows: ArrayLike) -> SparseTensor:
    """The listed rows, in the order given."""
    kept = host_integers(rows, "rows", 0, sparse(x)._sites.count - 1)
    return _keep(x, kept, distinct=int(np.bincount(kept).max(initial=0)) <= 1)


@observed
def prune_mask(x: SparseTensor, mask: ArrayLike) -> SparseTensor:
    """The rows where ``mask``, a boolean per row, is true."""
    keep = host(mask, "mask")
    if keep.shape != (sparse(x).capacity,) or (keep.size and keep.dtype != bool):
        raise ValueError(
            f"mask must be booleans of shape ({x.capacity},), got {keep.dtype} {keep.shape}"
        )
    if keep[x._sites.count :].any():
        raise ValueError("mask selects a padding row; it must be false past the active rows")
    return _keep(x, np.flatnonzero(keep))


def _corner(value: Any, name: str) -> Array:
    corner = host(value, name)
    if corner.shape not in ((), (3,)) or corner.dtype.kind not in "iu":
        raise ValueError(f"{name} must be an int or three ints, got {value!r}")
    return corner


@observed
def crop(x: SparseTensor, *, min_coord: TripleLike, max_coord: TripleLike) -> SparseTensor:
    """The rows inside a box of logical coordinates, both ends included."""
    xyz = sparse(x)._sites.rows[:, 1:]
    inside = (xyz >= _corner(min_coord, "min_coord")) & (xyz <= _corner(max_coord, "max_coord"))
    return _keep(x, np.flatnonzero(inside.all(axis=1)))


def topk_rows(x: SparseTensor, counts: Sequence[int] | ArrayLike, *, rho: float = 1.0) -> mx.array:
    """Row numbers of each batch's ``int(counts[b] * rho)`` largest values of channel 0.

    They come batch by batch, in rising order of value. Of equal values the later row ranks higher,
    and NaN ranks highest.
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
    batches = x._sites.rows[:, 0]
    order = np.lexsort((host(x._values[:, 0], "the features that topk_rows ranks"), batches))
    ends = np.cumsum(np.bincount(batches, minlength=len(wanted)))
    from_top = ends[batches[order]] - np.arange(len(order))
    return int32(order[from_top <= np.floor(wanted * float(rho))[batches[order]]])
