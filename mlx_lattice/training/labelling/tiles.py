"""Overlapping tiles of voxels, for a scan that is too large for the network at once."""

import math
from collections.abc import Callable, Iterator

import mlx.core as mx
import numpy as np

from ... import ops
from ...core.tensor import SparseTensor, sparse
from ...core.types import integer
from ...kernels import Array, to_numpy
from ...nn.inspection import in_evaluation_mode

type Model = Callable[[SparseTensor], SparseTensor]

_OWN_SHARE = 0.85  # of a tile's budget; the rest is left for its margin


def tiles(xyz: Array, wanted: Array, most: int, overlap: int) -> Iterator[tuple[Array, Array]]:
    """The rows of each tile, at most ``most`` with its margin, and a mask of those that it owns.

    Every ``wanted`` row has one owner. Margins are worked on twice, so tiles are cut to be few and
    equally full, and always across their longest side.
    """
    pending = [(np.arange(len(xyz), dtype=np.int32), wanted)] if wanted.any() else []
    while pending:
        rows, own = pending.pop()
        extents = []
        for axis in range(3):
            along = xyz[rows, axis]
            low, high = int(along[own].min()), int(along[own].max())
            near = (along >= low - overlap) & (along <= high + overlap)
            rows, own = (rows, own) if near.all() else (rows[near], own[near])
            extents.append(high - low)
        if len(rows) <= most:
            yield rows, own
            continue
        if max(extents) < max(overlap // 2, 1):
            raise ValueError(
                f"the smallest tile holds {len(rows)} voxels with its overlap, more than the "
                f"budget of {most}; allow more memory or less overlap"
            )
        along = xyz[rows, int(np.argmax(extents))]
        parts = max(2, math.ceil(own.sum() / (_OWN_SHARE * most)))
        cut = np.quantile(along[own], parts // 2 / parts, method="lower")
        before = along < max(int(cut), int(along[own].min()) + 1)
        pending += [(rows, own & before), (rows, own & ~before)]


def row_scores(model: Model, x: SparseTensor) -> Array:
    """The float32 features of ``model(x)``, which must keep its rows."""
    y = sparse(model(x), "the model's result")
    if not (
        x.coordinates is y.coordinates or np.array_equal(x.coordinates.rows, y.coordinates.rows)
    ):
        raise ValueError("the model must return its input's rows, in their order")
    return to_numpy(y.values.astype(mx.float32)).copy()


def tiled_scores(model: Model, x: SparseTensor, max_voxels: int, overlap: int) -> Array:
    """The float32 features of ``model(x)``, which must keep its rows, from tiles of ``max_voxels``.

    A tile sees ``overlap`` voxels beyond its own. Tiles keep their coordinates, so strided layers
    line up, and an overlap that covers the model's reach gives exactly the untiled result.

    Args:
        model: The network. It runs as in evaluation mode.
        x: A sparse tensor.
        max_voxels: In a tile, its margin included.
        overlap: The margin's width.
    """
    most, overlap = integer(max_voxels, "max_voxels", 1), integer(overlap, "overlap")
    model = in_evaluation_mode(model)
    xyz, scores = sparse(x).coordinates.rows[:, 1:], None
    for rows, own in tiles(xyz, np.ones(len(xyz), bool), most, overlap):
        tile = row_scores(model, ops.prune(x, rows))
        if scores is None:
            scores = np.zeros((len(xyz), tile.shape[1]), np.float32)
        scores[rows[own]] = tile[own]
    return row_scores(model, ops.prune(x, [])) if scores is None else scores
