"""A label for every point of a scan, in overlapping tiles if it is large."""

import math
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

VIEWS, MEMORY = 8, 0.75

_CACHE_BYTES = 2**27
_BLOCK = 2**16
_GOLDEN = (math.sqrt(5) - 1) / 2


@contextmanager
def bounded_cache() -> Iterator[None]:
    """MLX keeps freed buffers by size, and here sizes never repeat."""
    earlier = mx.set_cache_limit(_CACHE_BYTES)
    try:
        yield
    finally:
        mx.set_cache_limit(earlier)


def _tiles(xyz: Array, most: int, overlap: int) -> Iterator[tuple[Array, Array]]:
    """Rows of each tile with its margin, and which of them are its own.

    Tiles halve until they fit.
    """
    pending = [(np.arange(len(xyz)), np.ones(len(xyz), bool))]
    while pending:
        rows, own = pending.pop()
        if len(rows) <= most:
            yield rows, own
            continue
        extents = [np.ptp(xyz[rows[own], axis]) for axis in range(3)]
        if max(extents) < max(overlap // 2, 1):
            raise ValueError(
                f"the smallest tile holds {len(rows)} voxels with its overlap, more than the "
                f"budget of {most}; allow more memory or less overlap"
            )
        along = xyz[rows, int(np.argmax(extents))].astype(np.int64)
        middle = max(int(np.median(along[own])), int(along[own].min()) + 1)
        for near, mine in (
            (along < middle + overlap, along < middle),
            (along >= middle - overlap, along >= middle),
        ):
            pending.append((rows[near], (own & mine)[near]))


def tiled_scores(
    model: Callable[[SparseTensor], SparseTensor],
    x: SparseTensor,
    max_voxels: int,
    overlap: int,
    wanted: Array | None = None,
) -> Array:
    """The float32 features of ``model(x)``, which must keep its rows, from tiles of ``max_voxels``.

    A tile sees ``overlap`` voxels beyond its own. Tiles keep their coordinates, so strided layers
    line up, and an overlap that covers the model's reach gives exactly the untiled result. Rows
    outside the mask ``wanted`` may be left 0.
    """
    xyz, scores = x._sites.rows[:, 1:], None
    most, overlap = integer(max_voxels, "max_voxels", 1), integer(overlap, "overlap")
    near = np.arange(len(xyz))
    if wanted is not None and wanted.any():  # whole blocks, next to one that holds a wanted row
        step = max(overlap // 2, 1)
        blocks = x._sites.rows // np.array([1, step, step, 1]) * np.array([1, 1, 1, 0])
        seeds = np.asarray(ops.downsample_coords(blocks[wanted], 1).coords)
        around = np.concatenate(
            [seeds + np.array([0, i, j, 0]) for i in range(-2, 3) for j in range(-2, 3)]
        )
        near = np.flatnonzero(np.asarray(ops.contains_coords(around, blocks)))
    for local, own in _tiles(xyz[near] if len(near) < len(xyz) else xyz, most, overlap):
        rows = near[local]
        tile = np.asarray(model(ops.prune(x, rows)).feats.astype(mx.float32))
        if scores is None:
            scores = np.zeros((len(xyz), tile.shape[1]), np.float32)
        scores[rows[own]] = tile[own]
    assert scores is not None
    return scores


def _features(schema: Schema, cloud: PointCloud) -> mx.array:
    features = point_features(cloud, schema.features, schema.voxel_size)
    return mx.array(standardize(features, schema.mean, schema.deviation))


def _view(schema: Schema, xyz: Array, features: mx.array, view: int) -> tuple[SparseTensor, Array]:
    """The voxels of the cloud, turned and lifted by steps that never repeat a position."""
    cos, sin = math.cos(view * _GOLDEN * 2 * math.pi), math.sin(view * _GOLDEN * 2 * math.pi)
    moved = xyz - (xyz.min(axis=0) if len(xyz) else 0)
    for begin in range(0, len(moved), _BLOCK):
        x, y, z = moved[begin : begin + _BLOCK].T
        x[:], y[:] = cos * x - sin * y, sin * x + cos * y
        z += view * _GOLDEN % 1 * 8 * schema.voxel_size[2]
    cells = ops.sparse_quantize(moved, schema.voxel_size)
    del moved
    voxels = ops.voxelize_with_quantization(cells, features)
    mx.eval(voxels.feats)
    return voxels, np.asarray(cells.inverse_rows)


def network_input(schema: Schema, cloud: PointCloud) -> tuple[SparseTensor, Array]:
    """The voxels that a run's network takes for a cloud of finite points, and each point's row."""
    return _view(schema, cloud.xyz, _features(schema, cloud), 0)


def predict(
    model: MinkUNet,
    schema: Schema,
    cloud: PointCloud,
    *,
    views: int = VIEWS,
    memory: float = MEMORY,
    overlap: int | None = None,
    missing: int = 0,
    only: Array | None = None,
) -> Array:
    """One label per point, in order. A point without a finite position gets ``missing``.

    Probabilities are averaged over ``views`` rotations, whose differing grids also tell apart
    points that share a voxel. The network works within about ``memory`` GB. ``overlap`` is in
    voxels, and by default is two cells of the coarsest level. ``only``, a mask, spares the work for
    other points, which get ``missing`` too.
    """
    # At its widest the U-Net holds about eight full-resolution layers, and the tables.
    per_voxel = 8 * 4 * model.head.weight.shape[1] + 400
    most = max(1, min(int(positive(memory, "memory") * 1e9 / per_voxel), 2**30))
    overlap = 2 * 2 ** len(model.encoder) if overlap is None else overlap
    finite = cloud.finite
    placed = cloud if finite.all() else cloud.select(finite)
    with bounded_cache():
        features = _features(schema, placed)
        votes = np.zeros((len(placed), len(schema.classes)), np.float32)
        for view in range(integer(views, "views", 1)):
            x, rows = _view(schema, placed.xyz, features, view)
            wanted = (
                None if only is None else np.bincount(rows[only[finite]], minlength=x.capacity) > 0
            )
            scores = tiled_scores(model, x, most, overlap, wanted)
            if not np.isfinite(scores).all():
                raise ValueError("the model's scores are not finite; its weights are damaged")
            scores -= scores.max(axis=1, keepdims=True)
            np.exp(scores, out=scores)
            scores /= scores.sum(axis=1, keepdims=True)
            for begin in range(0, len(rows), _BLOCK):
                votes[begin : begin + _BLOCK] += scores.take(rows[begin : begin + _BLOCK], axis=0)
            del x, rows, scores
    labels = np.full(len(cloud), missing, np.int64)
    labels[finite] = np.array(schema.classes)[votes.argmax(axis=1)]
    return labels if only is None else np.where(only, labels, missing)
