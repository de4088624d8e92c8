"""The row-wise kernels, on widths that leave ragged vectors and over the whole range of floats."""

import mlx.core as mx
import numpy as np
import pytest
from scipy import special

from mlx_lattice import nn, ops

from support import assert_close, assert_gradient, f64, randn

CURVES = {
    "sigmoid": (ops.sigmoid, special.expit),
    "silu": (ops.silu, lambda x: x * special.expit(x)),
    "tanh": (ops.tanh, np.tanh),
    "gelu": (ops.gelu, lambda x: x * special.ndtr(x)),
    "softplus": (ops.softplus, lambda x: np.where(x > 20, x, np.logaddexp(x, 0))),
    "elu": (ops.elu, lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0)))),
}


@pytest.mark.parametrize("name", CURVES)
def test_activations_hold_from_tiny_to_huge(backend, name):
    ours, exact = CURVES[name]
    sizes = np.geomspace(1e-20, 1e12, 400, dtype=np.float32)
    x = np.concatenate([sizes, -sizes, np.linspace(-12, 12, 998, dtype=np.float32)])[:, None]
    (y,), (slope,) = mx.vjp(ours, [mx.array(x)], [mx.ones(x.shape)])
    x, floor = f64(x), 1e-30 if backend == "native" else 1e-6
    np.testing.assert_allclose(f64(y), exact(x), rtol=2e-5, atol=floor)
    step = 1e-6 * np.maximum(1, abs(x))
    np.testing.assert_allclose(
        f64(slope), (exact(x + step) - exact(x - step)) / (2 * step), atol=5e-6
    )
    assert mx.isnan(ours(mx.array([[np.nan]]))).item()


@pytest.mark.parametrize("shape", [(9, 1), (40, 19), (3, 1100), (1700, 20), (0, 5)])
def test_norms_and_softmax_match_the_oracle(backend, dtype, shape):
    rng = np.random.default_rng(0)
    x, (scale, shift) = randn(rng, *shape, dtype=dtype), randn(rng, 2, shape[1])

    def unit(x):
        return x / np.sqrt((x * x).mean(1, keepdims=True) + 0.01)

    for ours, exact, arrays in (
        (
            lambda x, w, b: ops.layer_norm(x, weight=w, bias=b, eps=0.01),
            lambda x, w, b: unit(x - x.mean(1, keepdims=True)) * w + b,
            [x, scale, shift],
        ),
        (lambda x: ops.rms_norm(x, eps=0.01), unit, [x]),
        (ops.softmax, lambda x: special.softmax(x, 1), [x]),
        (ops.log_softmax, lambda x: special.log_softmax(x, 1), [x]),
    ):
        assert_gradient(ours, exact, arrays, rng, dtype)


def test_a_bad_row_spoils_no_other(backend):
    x = np.ones((5, 3), np.float32)
    x[2] = np.nan
    for op in (ops.layer_norm, ops.rms_norm, ops.softmax, ops.log_softmax):
        (y,), (grad,) = mx.vjp(op, [mx.array(x)], [mx.ones(x.shape)])
        assert np.isnan(f64(y + grad)).any(1).tolist() == [False, False, True, False, False]


def test_layer_norm_is_accurate_far_from_zero(lazy_backend):
    x = f64(randn(np.random.default_rng(0), 4, 64) + 1000)
    want = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    np.testing.assert_allclose(f64(ops.layer_norm(mx.array(x))), want, atol=1e-3)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_cross_entropy_matches_the_oracle(backend, reduction, smoothing):
    rng = np.random.default_rng(0)
    logits, weights = 5 * randn(rng, 30, 19), mx.array(rng.uniform(0.5, 2, 19))
    labels, chances = rng.integers(-1, 19, 30), mx.array(rng.dirichlet(np.ones(19), 30))
    labels[0] = -1

    def ours(logits, weights, targets=labels):
        options = {"ignore_index": -1, "label_smoothing": smoothing, "reduction": reduction}
        return ops.cross_entropy(logits, targets, class_weights=weights, **options)

    def exact(logits, weights, targets=None):
        counted = np.ones(30) if targets is not None else labels >= 0
        total = 30 if targets is not None else weights[labels] @ counted
        spread = (np.eye(19)[labels] if targets is None else targets) * (
            1 - smoothing
        ) + smoothing / 19
        losses = -(spread * special.log_softmax(logits, 1)) @ weights * counted
        return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / total}[reduction]

    assert_gradient(ours, exact, [logits, weights], rng)
    assert_gradient(ours, exact, [logits, weights, chances], rng)


def test_cross_entropy_at_its_edges(lazy_backend, dtype):
    logits = mx.array([[0, -np.inf, 0], [np.nan] * 3], dtype)
    loss, grad = mx.value_and_grad(ops.cross_entropy)(logits, [0, -100])
    assert_close(loss, np.log(2))
    assert f64(grad).tolist() == [[-0.5, 0, 0.5], [0, 0, 0]]
    assert ops.cross_entropy(logits, [-100, -100]).item() == 0
    assert ops.cross_entropy(logits[:0], np.zeros(0, int)).item() == 0
    with pytest.raises(ValueError, match="label 3, which is neither a class"):
        ops.cross_entropy(logits, [0, 3])
    traced = mx.compile(ops.cross_entropy)
    assert_close(traced(logits, mx.array([2, -100])), np.log(2))
    assert mx.isnan(traced(logits, mx.array([3, -100]))).item()


@pytest.mark.parametrize("op", [ops.dropout, ops.drop_path])
def test_dropout_keeps_the_mean_and_its_mask_in_the_gradient(backend, op):
    x = mx.ones((4000, 21))
    (y,), (grad,) = mx.vjp(lambda x: op(x, p=0.25), [x], [x])
    kept = f64(y) > 0
    assert_close(y, kept / 0.75)
    assert_close(grad, y)
    assert np.abs(kept.mean(0) - 0.75).max() < 0.03
    assert (kept == kept[:, :1]).all() == (op is ops.drop_path)
    assert abs(np.corrcoef(kept[1:, 0], kept[:-1, 0])[0, 1]) < 0.06
    assert not mx.array_equal(y, op(x, p=0.25))
    assert op(x, p=0.25, training=False) is x


@pytest.mark.parametrize(
    "op",
    [
        ops.gelu,
        ops.layer_norm,
        ops.softmax,
        lambda x: ops.prelu(x, x.mean(0)),
        lambda x: ops.cross_entropy(x, [0, 4, 2]),
    ],
)
def test_higher_derivatives_match_differences(lazy_backend, op):
    rng = np.random.default_rng(0)
    x, direction = randn(rng, 3, 5), randn(rng, 3, 5)
    slope = mx.grad(lambda x: mx.sin(op(x)).sum())
    want = f64(slope(x + 1e-3 * direction) - slope(x - 1e-3 * direction)) / 2e-3
    np.testing.assert_allclose(f64(mx.jvp(slope, [x], [direction])[1][0]), want, atol=5e-3)
    np.testing.assert_allclose(f64(mx.vjp(slope, [x], [direction])[1][0]), want, atol=5e-3)
    assert_close(mx.vmap(slope)(mx.stack([direction, x]))[1], mx.compile(slope)(x))


@pytest.mark.parametrize("shape", [(6,), (2, 3, 6), (2, 0, 4, 6)])
def test_row_wise_layers_take_any_array(lazy_backend, shape):
    x = randn(np.random.default_rng(0), *shape)
    for layer in (
        nn.Linear(6, 6),
        nn.GELU(),
        nn.LayerNorm(6),
        nn.PReLU(6),
        nn.Dropout().eval(),
        nn.MLP(6, 9),
    ):
        assert_close(layer(x), f64(layer(x.reshape(x.size // 6, 6))).reshape(shape))
