"""A block in evaluation mode is one kernel, which must equal its layers one after another."""

import mlx.core as mx
import numpy as np
import pytest
from mlx.nn import value_and_grad
from mlx.utils import tree_flatten

from mlx_lattice import nn, ops

from support import assert_close, f64, randn, random_tensor, values

CONVOLUTIONS = {
    "submanifold": lambda: nn.SubmConv3d(6, 6),
    "pointwise": lambda: nn.SubmConv3d(6, 6, kernel_size=1),
    "depthwise": lambda: nn.SubmConv3d(6, 6, groups=6),
    "strided": lambda: nn.Conv3d(6, 6, kernel_size=2, stride=2, groups=2),
    "packed": lambda: nn.QuantizedSubmConv3d(6, 6, bits=8),
    "packed pointwise": lambda: nn.QuantizedSubmConv3d(6, 6, kernel_size=1),
}


def trained_block(rng, conv):
    block = nn.ConvBlock(conv).eval()
    conv.bias, block.norm.weight, block.norm.bias, block.norm.running_mean = randn(rng, 4, 6)
    block.norm.running_var = 0.5 + mx.abs(randn(rng, 6))
    return block


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_the_epilogue(backend, dtype, kind):
    rng = np.random.default_rng(0)
    block, x = trained_block(rng, CONVOLUTIONS[kind]()), random_tensor(rng, 40, 6, dtype, padding=2)
    y, norm = block.conv(x), block.norm
    skip = y.replace(feats=randn(rng, *y.shape, dtype=dtype))
    unit = (values(y) - f64(norm.running_mean)) / np.sqrt(f64(norm.running_var) + norm.eps)
    want = np.maximum(unit * f64(norm.weight) + f64(norm.bias) + values(skip), 0)
    got = block(x, residual=skip)
    assert (got.dtype, got.same_coords(y)) == (dtype, True)
    assert_close(values(got), want, dtype)


@pytest.mark.parametrize("kind", ["submanifold", "pointwise", "packed"])
def test_the_gradients_of_the_epilogue(backend, kind):
    rng = np.random.default_rng(0)
    block, x = trained_block(rng, CONVOLUTIONS[kind]()), random_tensor(rng, 40, 6)
    block.feats, block.skip, cotangent = randn(rng, 3, *x.shape)

    def apart(x, residual):
        y, norm = block.conv(x).feats, block.norm
        y = (y - norm.running_mean) * mx.rsqrt(norm.running_var + norm.eps) * norm.weight
        return x.replace(feats=mx.maximum(y + norm.bias + residual.feats, 0))

    def gradients(call):
        def loss():
            y = call(x.replace(feats=block.feats), residual=x.replace(feats=block.skip))
            return (y.feats * cotangent).sum()

        return tree_flatten(value_and_grad(block, loss)()[1])

    for (_, got), (_, want) in zip(gradients(block), gradients(apart), strict=True):
        assert_close(got, want)


def test_a_subclass_or_a_residual_on_other_rows_keeps_its_meaning():
    class Doubled(nn.SubmConv3d):
        def __call__(self, x):
            return super().__call__(x) * 2

    rng = np.random.default_rng(0)
    x, skip = random_tensor(rng, 40, 6), random_tensor(rng, 40, 6)
    for conv, residual in ((Doubled(6, 6), x), (nn.SubmConv3d(6, 6), skip)):
        block = trained_block(rng, conv)
        want = ops.relu(block.norm(conv(x)) + residual)
        assert_close(block(x, residual=residual).feats, want.feats)
