"""The clouds and networks that are timed."""

import math

import mlx.core as mx
import numpy as np
from mlx import nn

from .. import ops
from ..core.points import Vector
from ..core.tensor import SparseTensor
from ..kernels import Array
from ..training import synthetic_town


def nearest_voxels(xyz: Array, voxel_size: Vector, count: int) -> Array:
    """The coordinates of the ``count`` voxels nearest to the middle of a cloud, in its order."""
    coords = np.asarray(ops.sparse_quantize(xyz, voxel_size).coords)
    distances = np.linalg.norm(coords - np.median(coords, axis=0), axis=1)
    kept: Array = coords[np.sort(np.argsort(distances, kind="stable")[:count])]
    return kept


def generated_voxels(count: int) -> Array:
    """At most ``count`` voxels of a generated town."""
    return nearest_voxels(synthetic_town(max(30, math.isqrt(count) // 2)).xyz, 0.5, count)


def random_tensor(coords: Array, channels: int, dtype: mx.Dtype = mx.float32) -> SparseTensor:
    values = np.random.default_rng(0).standard_normal((len(coords), channels), np.float32)
    feats = mx.array(values).astype(dtype)
    mx.eval(feats)
    return SparseTensor(coords, feats)


def gradients(model: nn.Module, x: SparseTensor) -> object:
    """The forward and backward pass of a training step, unevaluated."""
    return nn.value_and_grad(model, lambda: model(x).feats.astype(mx.float32).square().mean())()
