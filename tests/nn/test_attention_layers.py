import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_lattice
from mlx_lattice import artifact, nn, ops

from support import assert_close, f64, randn, random_tensor, values
from support.transformer import attention


def linear(layer, x):
    return x @ f64(layer.weight).T + f64(layer.bias)


def sharing(keys, others=None):
    others = keys if others is None else others
    return [
        [np.flatnonzero((side == key).all(1)) for side in (keys, others)]
        for key in np.unique(keys, axis=0)
    ]


@pytest.mark.parametrize("rotary", [False, True])
@pytest.mark.parametrize("windowed", [False, True])
def test_self_attention_matches_the_oracle(lazy_backend, windowed, rotary):
    x = random_tensor(np.random.default_rng(0), 60, 12, padding=2)
    rows = x.coordinates.rows
    layer = (
        nn.WindowAttention(12, 2, 4, 2, rotary=rotary)
        if windowed
        else nn.CloudAttention(12, 2, rotary=rotary)
    )
    q, k, v = linear(layer.qkv, values(x)).reshape(-1, 3, 2, 6).swapaxes(0, 1)
    q, k = (f64(ops.rotary_encoding(side, rows[:, 1:])) if rotary else side for side in (q, k))
    groups = sharing((rows + np.array([0, 2, 2, 2])) // (1, 4, 4, 4) if windowed else rows[:, :1])
    assert_close(values(layer(x)), linear(layer.proj, attention(q, k, v, groups).reshape(-1, 12)))


@pytest.mark.parametrize("dense", [False, True])
def test_cross_attention_meets_the_same_batch(lazy_backend, dense):
    rng, layer = np.random.default_rng(0), nn.CrossAttention(8, 2, 5)
    x = random_tensor(rng, 30, 8)
    context = randn(rng, 3, 4, 5) if dense else random_tensor(rng, 20, 5, batches=(1, 2))
    tokens = f64(context).reshape(12, 5) if dense else values(context)
    batches = np.arange(12)[:, None] // 4 if dense else context.coordinates.rows[:, :1]
    k, v = linear(layer.kv, tokens).reshape(-1, 2, 2, 4).swapaxes(0, 1)
    q, groups = (
        linear(layer.q, values(x)).reshape(-1, 2, 4),
        sharing(x.coordinates.rows[:, :1], batches),
    )
    assert_close(
        values(layer(x, context)), linear(layer.proj, attention(q, k, v, groups).reshape(-1, 8))
    )


def test_unpooling_returns_to_the_rows_of_the_skip(lazy_backend):
    x = random_tensor(np.random.default_rng(0), 50, 4, padding=2)
    coarse = nn.SerializedPooling(4, 6, (3, 2, 1))(x)
    assert (coarse.stride, coarse.batch_size) == ((3, 2, 1), 3)
    assert nn.SerializedUnpooling(6, 4, 5)(coarse, x).same_coords(x)
    with pytest.raises(ValueError, match="not a multiple"):
        nn.SerializedUnpooling(4, 6, 5)(x, coarse)


def test_a_checkpointed_block_keeps_its_random_masks(lazy_backend):
    x = random_tensor(np.random.default_rng(0), 50, 8)
    layer = nn.PatchAttention(8, 2, 16, attention_dropout=0.3, dropout=0.3, position_bias=True)
    block, grads = nn.TransformerBlock(layer, drop_path=0.3, layer_scale=0.5), []
    for run in (block, nn.checkpoint(block)):
        mx.random.seed(1)
        grads.append(mlx.nn.value_and_grad(block, lambda run=run: (run(x).values ** 2).sum())()[1])
    for (_, plain), (_, again) in zip(*map(tree_flatten, grads)):
        assert np.abs(f64(plain)).max() > 0
        assert_close(again, plain)


def test_summary_lists_attention_and_export_refuses_it(tmp_path):
    x, block = (
        random_tensor(np.random.default_rng(0), 50, 8),
        nn.TransformerBlock(nn.CloudAttention(8, 2)),
    )
    assert "segment_attention" in str(mlx_lattice.summary(block, x))
    with pytest.raises(ValueError, match="attention"):
        artifact.export_lattice_artifact(block, x, tmp_path / "bundle")
