"""A label for every point of a scan, in overlapping tiles if it is large."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import mlx.core as mx
import numpy as np
from mlx.nn import Module

from .. import ops
from ..core.tensor import SparseTensor
from ..core.types import integer, positive
from ..io import PointCloud
from ..kernels import Array
from ..models import MinkUNet
from ..nn.inspection import evaluating
from .dataset import Schema
from .features import HEIGHT, column_names, point_features, standardize
from .tiling import Model, row_scores, tiles
from .units import VoxelSize, check_positions, check_values, lowest_corner, point_spacing

VIEWS, MEMORY = 8, 1.25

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


def _evaluating(model: Model) -> AbstractContextManager[None]:
    """In training mode a tile would be normalised by itself, and would change the statistics."""
    return evaluating(model) if isinstance(model, Module) else nullcontext()


def _features(schema: Schema, cloud: PointCloud) -> Array:
    check_positions(cloud.xyz, schema.voxel_size, point_spacing(cloud.xyz), schema.spacing)
    features = point_features(cloud, schema.features, schema.voxel_size)
    columns = zip(column_names(cloud, schema.features), features.T, schema.mean, schema.deviation)
    for name, values, mean, deviation in columns:
        if name != HEIGHT:
            check_values(name, values, mean, deviation)
    return standardize(features, schema.mean, schema.deviation)


def _view(schema: Schema, xyz: Array, features: mx.array, view: int) -> tuple[SparseTensor, Array]:
    """The voxels of points, turned and lifted by steps that never repeat, and each point's row."""
    cos, sin = math.cos(view * _GOLDEN * 2 * math.pi), math.sin(view * _GOLDEN * 2 * math.pi)
    moved = np.empty_like(xyz)
    for begin in range(0, len(xyz), _BLOCK):
        (x, y, z), out = xyz[begin : begin + _BLOCK].T, moved[begin : begin + _BLOCK]
        out[:, 0], out[:, 1] = cos * x - sin * y, sin * x + cos * y
        out[:, 2] = z + view * _GOLDEN % 1 * 8 * schema.voxel_size[2]
    cells = ops.sparse_quantize(moved, schema.voxel_size)
    del moved
    return ops.voxelize_with_quantization(cells, features), np.asarray(cells.inverse_rows)


def network_input(schema: Schema, cloud: PointCloud) -> tuple[SparseTensor, Array]:
    """The voxels that a run's network takes for a cloud of finite points, and each point's row."""
    xyz = cloud.xyz - lowest_corner(cloud.xyz)
    return _view(schema, xyz, mx.array(_features(schema, cloud)), 0)


def _vote(model: Model, schema: Schema, xyz: Array, features: mx.array, views: int) -> Array:
    """Each point's class index, by its probabilities summed over the views."""
    votes = np.zeros((len(xyz), len(schema.classes)), np.float32)
    for view in range(views):
        x, rows = _view(schema, xyz, features, view)
        # Classes first: NumPy is slow along a short last axis.
        scores = np.ascontiguousarray(row_scores(model, x).T)
        if len(scores) != len(schema.classes):
            raise ValueError(
                f"the model must give {len(schema.classes)} scores for each row, got {len(scores)}"
            )
        if not np.isfinite(scores).all():
            raise ValueError("the model's scores are not finite; its weights are damaged")
        scores -= scores.max(axis=0)
        np.exp(scores, out=scores)
        scores = np.ascontiguousarray((scores / scores.sum(axis=0)).T)
        for begin in range(0, len(rows), _BLOCK):
            votes[begin : begin + _BLOCK] += scores.take(rows[begin : begin + _BLOCK], axis=0)
        del x, rows, scores
    indices: Array = votes.argmax(axis=1)
    return indices


def _point_tiles(
    xyz: Array, origin: Array, size: VoxelSize, wanted: Array, most: int, overlap: int
) -> Iterator[tuple[Array, Array]]:
    """``tiles``, as rows of points. They serve every view, which has about as many voxels."""
    cells = ops.sparse_quantize(xyz, size, origin=origin.tolist())
    voxels, voxel_of = np.array(np.asarray(cells.coords)[:, 1:]), np.asarray(cells.inverse_rows)
    del cells
    holds_wanted = np.zeros(len(voxels), bool)
    holds_wanted[voxel_of[wanted]] = True
    for rows, own in tiles(voxels, holds_wanted, most, overlap):
        role = np.zeros(len(voxels), np.uint8)  # outside, in the margin, or owned
        role[rows] = 1 + own
        points = np.flatnonzero(role[voxel_of])
        yield points, (role[voxel_of[points]] == 2) & wanted[points]


def _footprint(model: Model) -> tuple[int, int]:
    """The model's bytes per voxel and its reach in voxels; estimates, unless it is our U-Net."""
    if isinstance(model, MinkUNet):
        channels, reach = model.head.weight.shape[1], 2 * 2 ** len(model.encoder)
    else:
        channels, reach = 64, 32
    # At its widest a U-Net holds about eight full-resolution layers, and the tables.
    return 8 * 4 * channels + 400, reach


def predict(
    model: Model,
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

    ``model`` is a module or a loaded artifact that keeps its input's rows. It runs in evaluation
    mode, and is then left as it was. Probabilities are averaged over ``views`` rotations, whose
    differing grids also tell apart points that share a voxel. The network works within about
    ``memory`` GB. ``overlap`` is in voxels: by default two cells of a ``MinkUNet``'s coarsest
    level, or else 32. ``only``, a mask, spares the work for other points, which get ``missing``.
    """
    per_voxel, reach = _footprint(model)
    most = max(1, min(int(positive(memory, "memory") * 1e9 / per_voxel), 2**30))
    overlap = reach if overlap is None else integer(overlap, "overlap")
    views, finite = integer(views, "views", 1), cloud.finite
    if only is not None and (np.shape(only) != finite.shape or np.asarray(only).dtype != bool):
        raise ValueError(f"only must be a mask with one bool for each of {len(cloud)} points")
    placed = cloud if finite.all() else cloud.select(finite)
    wanted = np.ones(len(placed), bool) if only is None else np.asarray(only)[finite]
    indices = np.full(len(placed), -1, np.int32)
    with bounded_cache(), _evaluating(model):
        features, origin = _features(schema, placed), lowest_corner(placed.xyz)
        for rows, own in _point_tiles(placed.xyz, origin, schema.voxel_size, wanted, most, overlap):
            xyz = placed.xyz.take(rows, axis=0)
            xyz -= origin
            found = _vote(model, schema, xyz, mx.array(features.take(rows, axis=0)), views)
            indices[rows[own]] = found[own]
    labels = np.full(len(cloud), missing, np.int64)
    labels[finite] = np.array([*schema.classes, missing])[indices]
    return labels
