"""A label for every point of a scan, in overlapping tiles if it is large."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import mlx.core as mx
import numpy as np

from .. import ops
from ..core.tensor import SparseTensor
from ..core.types import integer, positive
from ..io import PointCloud
from ..kernels import Array
from ..models import MinkUNet
from .dataset import Schema
from .features import point_features, standardize

_CACHE_BYTES = 2**28


@contextmanager
def bounded_cache() -> Iterator[None]:
    """MLX keeps freed buffers by size, and here sizes never repeat."""
    earlier = mx.set_cache_limit(_CACHE_BYTES)
    try:
        yield
    finally:
        mx.set_cache_limit(earlier)


def _tiles(xyz: Array, most: int, overlap: int) -> Iterator[tuple[Array, Array]]:
    """Rows of each tile with its margin, and which of them are its own. Tiles halve until they fit."""
    pending = [(np.arange(len(xyz)), np.ones(len(xyz), bool))]
    while pending:
        rows, own = pending.pop()
        if len(rows) <= most:
            yield rows, own
            continue
        extents = [np.ptp(xyz[rows[own], axis]) for axis in range(3)]
        if max(extents) < max(overlap // 2, 1):
            raise ValueError(
                f"the smallest tile holds {len(rows)} voxels with its overlap, more than the budget "
                f"of {most}; allow more memory or less overlap"
            )
        along = xyz[rows, int(np.argmax(extents))].astype(np.int64)
        middle = max(int(np.median(along[own])), int(along[own].min()) + 1)
        for near, mine in (
            (along < middle + overlap, along < middle),
            (along >= middle - overlap, along >= middle),
        ):
            pending.append((rows[near], (own & mine)[near]))


def tiled_argmax(
    model: Callable[[SparseTensor], SparseTensor], x: SparseTensor, max_voxels: int, overlap: int
) -> Array:
    """The best channel of ``model(x)`` for each row, from tiles of at most ``max_voxels`` rows.

    A tile sees ``overlap`` voxels beyond its own. Tiles keep their coordinates, so strided layers
    line up, and an overlap that covers the model's reach gives exactly the untiled result.
    """
    xyz = x._sites.rows[:, 1:]
    best = np.zeros(len(xyz), np.int32)
    for rows, own in _tiles(xyz, integer(max_voxels, "max_voxels", 1), integer(overlap, "overlap")):
        scores = np.asarray(model(ops.prune(x, rows)).feats.astype(mx.float32))[own]
        if np.isnan(scores).any():
            raise ValueError("the model's scores hold NaN; its weights or the features are damaged")
        best[rows[own]] = scores.argmax(axis=1)
    return best


def network_input(schema: Schema, cloud: PointCloud) -> tuple[SparseTensor, Array]:
    """The voxels that a run's network takes for a cloud of finite points, and each point's row."""
    features = standardize(
        point_features(cloud, schema.features, schema.voxel_size), schema.mean, schema.deviation
    )
    origin = cloud.xyz.min(axis=0).tolist() if len(cloud) else 0.0
    cells = ops.sparse_quantize(cloud.xyz, schema.voxel_size, origin=origin)
    x = ops.voxelize_with_quantization(cells, features)
    mx.eval(x.feats)
    return x, np.asarray(cells.inverse_rows)


def predict(
    model: MinkUNet,
    schema: Schema,
    cloud: PointCloud,
    *,
    memory: float = 1.0,
    overlap: int | None = None,
    missing: int = 0,
) -> Array:
    """One label per point, in order. A point without a finite position gets ``missing``.

    The network works within about ``memory`` GB. ``overlap`` is in voxels, and by default is four
    cells of the coarsest level.
    """
    finite, labels = cloud.finite, np.full(len(cloud), missing, np.int64)
    with bounded_cache():
        x, rows = network_input(schema, cloud if finite.all() else cloud.select(finite))
        # At its widest the U-Net holds about eight full-resolution layers, and the tables.
        per_voxel = 8 * 4 * model.head.weight.shape[1] + 400
        most = max(1, min(int(positive(memory, "memory") * 1e9 / per_voxel), 2**30))
        best = tiled_argmax(
            model, x, most, 4 * 2 ** len(model.encoder) if overlap is None else overlap
        )
    labels[finite] = np.array(schema.classes)[best][rows]
    return labels
