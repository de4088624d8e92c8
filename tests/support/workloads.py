"""A call of each family of kernels on fresh input. Each takes a generator and a number of rows."""

import mlx.core as mx
import numpy as np

from mlx_lattice import SparseTensor, events, nn, ops, training

from . import randn


def _with_gradients(function, *arrays):
    def loss(*arrays):
        return function(*arrays).square().sum()

    value, grads = mx.value_and_grad(loss, range(len(arrays)))(*arrays)
    return value, *grads


def _voxels(rng, rows, channels):
    cells = np.unravel_index(rng.permutation(2 * 32**3)[:rows], (2, 32, 32, 32))
    return SparseTensor(np.column_stack(cells), randn(rng, rows, channels))


def attention(rng, rows):
    x = _voxels(rng, rows, 1)
    groups = ops.patch_groups(x, 100, "hilbert")
    options = {"cells": x.coords[:, 1:], "dropout": 0.1}
    return _with_gradients(
        lambda q, k, v, bias: ops.segment_attention(q, k, v, groups, position_bias=bias, **options),
        *(randn(rng, rows, 2, 8) for _ in "qkv"),
        randn(rng, 3, 9, 2),
    )


def rowwise(rng, rows):
    labels = rng.integers(0, 40, rows)

    def loss(x, weight, bias):
        x = ops.dropout(ops.gelu(ops.layer_norm(x, weight=weight, bias=bias)), p=0.2)
        return ops.cross_entropy(ops.softmax(ops.rms_norm(x)) + ops.silu(x), labels)

    return _with_gradients(loss, randn(rng, rows, 40), randn(rng, 40), randn(rng, 40))


def points(rng, rows):
    cloud = rng.normal(size=(rows, 3)).round(1)  # with many ties
    return (
        ops.farthest_points(cloud, 100),
        *ops.nearest_points(cloud, cloud, 8),
        *ops.ball_query(cloud, cloud, 0.25, 8),
        ops.estimate_normals(cloud),
    )


def boxes(rng, rows):
    found = rng.uniform(0, [30, 30, 1, 4, 4, 4, 7], (rows // 10, 7))
    return ops.box_iou(found, found), ops.non_maximum_suppression(found, found[:, 2], 0.2)


def plasticity(rng, rows):
    arrays = randn(rng, rows * 20), rng.integers(0, rows, rows * 20), np.arange(rows + 1) * 20
    matrix, fired, trace = (
        events.CSR(arrays, shape=(rows, rows)),
        rng.random(rows) < 0.5,
        randn(rng, rows),
    )
    matrix = matrix.update_on_pre(fired, trace, -1, 1).update_on_post(trace, fired, -1, 1)
    drawn = events.JITCNormal(0.0, 1.0, 20 / rows, int(rng.integers(999)), shape=(rows, rows))
    return matrix.data, events.BinaryArray(fired) @ matrix, events.BinaryArray(fired) @ drawn


def fused_step(rng, rows):
    block, x = nn.ConvBlock(nn.SubmConv3d(8, 8)), _voxels(rng, rows, 8)
    batch = training.Batch(x, mx.array(rng.random((rows, 8), np.float32)), None)
    training.train_step(block, training.FusedAdamW(0.01), batch, mx.ones(8))
    return (block.eval()(x).feats,)


WORKLOADS = {f.__name__: f for f in (attention, rowwise, points, boxes, plasticity, fused_step)}


def result_bytes(name, seed, rows):
    """Everything that a workload gives for a seed."""
    mx.random.seed(seed)
    arrays = WORKLOADS[name](np.random.default_rng(seed), rows)
    return b"".join(np.array(array).tobytes() for array in arrays)
