import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, nn, ops

from support import assert_close, f64, randn, random_tensor, sites

X = SparseTensor([[0, 1, 0], [1, -1, 2]], mx.arange(16.0).reshape(2, 8), stride=2, dimension=2)


def test_children_get_copies_or_shares_of_the_channels(backend):
    keep = np.array([[True, False, False, True], [False, True, False, False]])
    copies, shares = ops.subdivide(X, keep=keep), ops.channels_to_space(X, keep=keep)
    assert sites(copies) == sites(shares) == [(0, 2, 0), (0, 3, 1), (1, -2, 5)]
    assert copies.values.tolist() == X.values[mx.array([0, 0, 1])].tolist()
    assert shares.values.tolist() == [[0, 1], [6, 7], [10, 11]]
    grad = mx.grad(lambda values: ops.subdivide(X.with_values(values)).values.sum())(X.values)
    assert (grad == 4).all()


@pytest.mark.parametrize("factor", [2, (3, 1, 2)])
def test_space_goes_to_channels_and_back(backend, factor):
    x = random_tensor(np.random.default_rng(0), 60, 3)
    coarse, sizes = ops.space_to_channels(x, factor), np.broadcast_to(factor, 3)
    blocks = dict(zip(sites(coarse), f64(coarse.values).reshape(-1, *sizes, 3)))
    for (batch, *cell), value in zip(sites(x), f64(x.values)):
        assert (blocks[(batch, *(cell // sizes))][*(cell % sizes)] == value).all()
    assert np.count_nonzero(f64(coarse.values)) == x.values.size
    assert ops.channels_to_space(coarse, factor, keep=x).values.tolist() == x.values.tolist()


def test_what_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="keep must be bools"):
        ops.subdivide(X, keep=np.ones((2, 4)))
    with pytest.raises(ValueError, match="cannot share 3 channels"):
        ops.channels_to_space(X.with_values(mx.ones((2, 3))))


def test_voxels_list_their_first_points():
    x = [2.5, 0.1, 2.1, 2.9, -0.1, np.nan, 1.5, 0.2, 3.0]
    groups = ops.group_voxels(np.array(x)[:, None], [1], [0, 3.2], max_points=2, max_voxels=2)
    assert [array.tolist() for array in groups] == [
        [[2], [0]],
        [[0, 2], [1, 7]],
        [2, 2],
        [0, 1, 0, 0, -1, -1, -1, 1, -1],
    ]
    assert ops.group_voxels(np.zeros((0, 1)), [1], [0, 3], max_points=2).rows.shape == (0, 2)


def test_a_condition_scales_and_shifts_each_batch(backend):
    rng, layer = np.random.default_rng(0), nn.AdaptiveLayerNorm(8, 3)
    x, condition = f64(X.values), randn(rng, 2, 3)
    unit = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    assert_close(layer(X, condition).values, unit)
    layer.linear.weight = randn(rng, 16, 3)
    shift, scale = np.split(f64(condition * mx.sigmoid(condition) @ layer.linear.weight.T), 2, 1)
    assert_close(layer(X, condition).values, unit * (1 + scale) + shift)


def test_queries_and_keys_are_normalized_by_head(backend):
    rng, layer = np.random.default_rng(0), nn.CloudAttention(8, 2, qk_norm=True)
    layer.q_rms_norm.gamma, layer.k_rms_norm.gamma = randn(rng, 2, 2, 4)
    x = SparseTensor([[0, i, 0, 0] for i in range(5)], randn(rng, 5, 8))
    q, k, v = f64(layer.qkv(x.values)).reshape(5, 3, 2, 4).swapaxes(0, 1)
    q, k = (
        a / np.sqrt((a * a).mean(-1, keepdims=True)) * f64(norm.gamma)
        for a, norm in ((q, layer.q_rms_norm), (k, layer.k_rms_norm))
    )
    weights = np.exp(np.einsum("qhc,khc->qhk", q, k) / 2)
    want = np.einsum("qhk,khc->qhc", weights / weights.sum(-1, keepdims=True), v).reshape(5, 8)
    assert_close(layer(x).values, want @ f64(layer.proj.weight).T + f64(layer.proj.bias))


def test_a_grid_of_no_cells_is_refused():
    with pytest.raises(ValueError, match="must span from 1"):
        ops.group_voxels(np.zeros((1, 1)), [4], [0, 1], max_points=2)
