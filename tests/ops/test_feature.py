import mlx.core as mx
import numpy as np
import pytest
from scipy import special

from mlx_lattice import SparseTensor, kernels, ops

from support import assert_close, assert_gradient, count, f64, line, randn, random_tensor, sites


def unit(v, axis):
    return (v - v.mean(axis, keepdims=True)) / np.sqrt(v.var(axis, keepdims=True) + 1e-5)


def elu(v, alpha):
    return np.where(v > 0, v, alpha * np.expm1(v))


def per_sample(v, batches, groups):
    out = np.zeros_like(v)
    for b in set(batches):
        rows = v[batches == b]
        out[batches == b] = unit(rows.reshape(len(rows), groups, -1), (0, 2)).reshape(rows.shape)
    return out


# name: (op on the tensor and two per-channel parameters, reference on features, those and batches)
CASES = {
    "relu": (lambda x, w, b: ops.relu(x), lambda v, *_: np.maximum(v, 0)),
    "sigmoid": (lambda x, w, b: ops.sigmoid(x), lambda v, *_: special.expit(v)),
    "silu": (lambda x, w, b: ops.silu(x), lambda v, *_: v * special.expit(v)),
    "tanh": (lambda x, w, b: ops.tanh(x), lambda v, *_: np.tanh(v)),
    "gelu": (lambda x, w, b: ops.gelu(x, approximate="precise"), lambda v, *_: v * special.ndtr(v)),
    "gelu_fast": (
        lambda x, w, b: ops.gelu(x, approximate="fast"),
        lambda v, *_: v * special.expit(1.702 * v),
    ),
    "gelu_tanh": (
        lambda x, w, b: ops.gelu(x, approximate="tanh"),
        lambda v, *_: v / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (v + 0.044715 * v**3))),
    ),
    "leaky": (
        lambda x, w, b: ops.leaky_relu(x, negative_slope=0.2),
        lambda v, *_: np.maximum(v, 0.2 * v),
    ),
    "softplus": (
        lambda x, w, b: ops.softplus(x, beta=2.0),
        lambda v, *_: np.logaddexp(2 * v, 0) / 2,
    ),
    "elu": (lambda x, w, b: ops.elu(x, alpha=0.5), lambda v, *_: elu(v, 0.5)),
    "selu": (lambda x, w, b: ops.selu(x), lambda v, *_: 1.05070098 * elu(v, 1.67326324)),
    "prelu": (lambda x, w, b: ops.prelu(x, w), lambda v, w, *_: np.where(v >= 0, v, w * v)),
    "step": (lambda x, w, b: ops.binary_step(x, threshold=0.3), lambda v, *_: 1.0 * (v > 0.3)),
    "scaled": (lambda x, w, b: x * w - b, lambda v, w, b, _: v * w - b),
    "linear": (
        lambda x, w, b: ops.linear(x, w[:, None] * mx.tri(6, dtype=w.dtype), b),
        lambda v, w, b, _: v @ (w[:, None] * np.tri(6)).T + b,
    ),
    "batch_norm": (
        lambda x, w, b: ops.batch_norm(x, weight=w, bias=b),
        lambda v, w, b, _: unit(v, 0) * w + b,
    ),
    "fused_batch_norm": (
        lambda x, w, b: ops.batch_norm(x, weight=w, bias=b, residual=x, relu=True),
        lambda v, w, b, _: np.maximum(unit(v, 0) * w + b + v, 0),
    ),
    "stored_batch_norm": (
        lambda x, w, b: ops.batch_norm(x, mean=b, var=mx.abs(w), residual=x, relu=True),
        lambda v, w, b, _: np.maximum((v - b) / np.sqrt(np.abs(w) + 1e-5) + v, 0),
    ),
    "half_stored_batch_norm": (
        lambda x, w, b: ops.batch_norm(x, mean=b),
        lambda v, w, b, _: (v - b) / np.sqrt(v.var(0) + 1e-5),
    ),
    "layer_norm": (
        lambda x, w, b: ops.layer_norm(x, weight=w, bias=b),
        lambda v, w, b, _: unit(v, 1) * w + b,
    ),
    "rms_norm": (
        lambda x, w, b: ops.rms_norm(x, weight=w),
        lambda v, w, *_: v / np.sqrt((v * v).mean(1, keepdims=True) + 1e-5) * w,
    ),
    "instance_norm": (
        lambda x, w, b: ops.instance_norm(x, weight=w, bias=b),
        lambda v, w, b, batches: per_sample(v, batches, 6) * w + b,
    ),
    "group_norm": (
        lambda x, w, b: ops.group_norm(x, 2, weight=w),
        lambda v, w, _, batches: per_sample(v, batches, 2) * w,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradients_ignore_padding(backend, dtype, name):
    op, reference = CASES[name]
    rng = np.random.default_rng(3)
    x = random_tensor(rng, 200, 6, dtype, padding=2)
    rows, batches = count(x), np.array(sites(x))[:, 0]

    def function(feats, w, b):
        y = op(x.replace(feats=mx.concatenate([feats, x.feats[rows:]])), w, b)
        assert y.same_coords(x)
        return y.feats[:rows]

    arrays = [x.feats[:rows], randn(rng, 6, dtype=dtype), randn(rng, 6, dtype=dtype)]
    assert_gradient(function, lambda *a: reference(*a, batches), arrays, rng, dtype)


@pytest.mark.parametrize("name", CASES)
def test_no_rows(backend, name):
    x = SparseTensor(np.zeros((0, 4), int), np.zeros((0, 6)))
    grad = mx.grad(lambda w: CASES[name][0](x, w, w).feats.sum())(mx.ones(6))
    assert grad.tolist() == [0] * 6


def test_feature_forms_equal_the_sparse_ones():
    rng = np.random.default_rng(0)
    x, w, b = random_tensor(rng, 9, 4), randn(rng, 4), randn(rng, 4)
    stored = ops.batch_norm(x, weight=w, bias=b, mean=b, var=w * w)
    assert_close(ops.batch_norm_features(x.feats, w, b, b, w * w), stored.feats)
    assert_close(
        ops.layer_norm_features(f64(x.feats), w, b), unit(f64(x.feats), 1) * f64(w) + f64(b)
    )
    assert_close(ops.softmax(x.feats), special.softmax(f64(x.feats), axis=1))
    assert ops.elementwise([[0.5, 1.5, -2.5]], kind="round").tolist() == [[0, 2, -2]]
    with pytest.raises(ValueError, match="out of range"):
        ops.embedding_lookup([9], mx.ones((9, 2)))


def test_statistics_survive_a_large_mean(backend):
    v = (1e4 + np.random.default_rng(0).standard_normal((5000, 1))).astype(np.float32)
    y = ops.batch_norm(line(dict(enumerate(v))))
    assert abs(f64(y.feats).std() - 1) < 1e-4


def test_extreme_inputs_stay_finite_and_nan_stays_nan(backend):
    x = line({0: -6e4, 1: 6e4}).astype(mx.float16)
    for op in (ops.softplus, ops.elu, ops.silu, ops.gelu):
        grad = mx.grad(lambda f, op=op: op(x.replace(feats=f)).feats.sum())(x.feats)
        assert np.isfinite(f64(op(x).feats)).all()
        assert f64(grad).tolist() == [[0], [1]]
    assert np.isnan(ops.relu(line({0: np.nan})).feats.item())


def test_dropout_scales_what_it_keeps():
    x = line(dict.fromkeys(range(4000), 3))
    kept = f64(ops.dropout(x, p=0.25).feats)
    assert set(kept.ravel()) == {0, 4}
    assert abs(kept.mean() - 3) < 0.15
    assert ops.dropout(x, training=False) is x


def test_a_fused_residual_keeps_its_empty_batches():
    x = line({0: 1, 1: 2, 2: 4})
    y = SparseTensor(
        x.coords,
        x.feats,
        coord_key=x.coord_key,
        coord_manager=x.coord_manager,
        batch_counts=[3, 0, 0],
    )
    assert ops.batch_norm(x, residual=y).batch_counts == (3, 0, 0)
    with pytest.raises(ValueError, match="residual must be a SparseTensor"):
        ops.batch_norm(x, residual=x.feats)


def test_sums_over_many_rows_do_not_drift(lazy_backend):
    rows = 500_000
    feats = np.stack([np.arange(rows) % 3 == 0, np.full(rows, 0.1)], axis=1).astype(np.float32)
    x, want = (
        SparseTensor(np.argwhere(np.ones((1, rows, 1, 1))), feats),
        f64(mx.array(feats)).mean(0),
    )
    np.testing.assert_allclose(f64(ops.global_avg_pool(x))[0], want, rtol=1e-4)
    by_weight = mx.grad(lambda w: ops.subm_conv3d(x, w).feats.sum())(mx.ones((1, 1, 1, 1, 2)))
    np.testing.assert_allclose(f64(by_weight).ravel(), want * rows, rtol=1e-4)
    for norm in (ops.batch_norm, ops.instance_norm):
        assert f64(norm(x, eps=1e-12).feats)[:, 0].var() == pytest.approx(1, abs=1e-4)


def test_the_variance_of_a_constant_channel_has_its_second_derivative(lazy_backend):
    tangent = mx.array([[1.0], [0.0]])

    def slope(x):
        return mx.jvp(lambda v: kernels.moments(v)[1], [x], [tangent])[1][0]

    assert mx.jvp(slope, [mx.ones((2, 1))], [tangent])[1][0].tolist() == [0.5]
