import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, ops

from support import assert_close, f64, randn, random_tensor

RNG = np.random.default_rng(0)
X = random_tensor(RNG, 50, 4, extent=2)
OTHER = random_tensor(RNG, 30, 4, extent=2)
WEIGHT = randn(RNG, 4, 3, 1, 3, 4)
POINTS = RNG.uniform(-2, 2, (20, 3))

CHAINS = {
    "subm": lambda x, w: ops.subm_conv3d(x, w, w[:, 0, 0, 0, 0]).feats,
    "down_up": lambda x, w: (
        ops.conv_transpose3d(ops.conv3d(x, w, stride=2), w, coordinates=x).feats
    ),
    "norm": lambda x, w: (
        ops.batch_norm(ops.subm_conv3d(x, w), weight=w[0, 0, 0, 0], residual=x, relu=True).feats
    ),
    "join": lambda x, w: ops.relu(ops.cat([x * OTHER, ops.subm_conv3d(x, w)], join="outer")).feats,
    "pool": lambda x, w: (ops.max_pool3d(x) * ops.avg_pool3d(ops.subm_conv3d(x, w))).feats,
    "points": lambda x, w: ops.devoxelize(
        POINTS, ops.instance_norm(ops.subm_conv3d(x, w)), convention="centred"
    ),
}


@pytest.fixture(params=CHAINS)
def function(request):
    return lambda feats, weight: CHAINS[request.param](X.replace(feats=feats), weight)


def loss_of(function):
    return lambda feats, weight: mx.sin(function(feats, weight) / 4).sum()


def test_jvp_is_the_transpose_of_vjp(backend, function):
    rng = np.random.default_rng(1)
    primals = [X.feats, WEIGHT]
    tangents = [randn(rng, *p.shape) for p in primals]
    (y,), (pushed,) = mx.jvp(function, primals, tangents)
    cotangent = randn(rng, *y.shape)
    _, pulled = mx.vjp(function, primals, [cotangent])
    parts = [(f64(g) * f64(t)).sum() for g, t in zip(pulled, tangents)]
    np.testing.assert_allclose((f64(pushed) * f64(cotangent)).sum(), sum(parts), rtol=1e-3)
    _, (alone,) = mx.jvp(lambda w: function(X.feats, w), [WEIGHT], tangents[1:])
    np.testing.assert_allclose((f64(alone) * f64(cotangent)).sum(), parts[1], rtol=1e-3)


def test_second_derivatives_match_differences_of_the_first(lazy_backend, function):
    direction = randn(np.random.default_rng(2), *WEIGHT.shape)
    first = mx.grad(loss_of(function), (0, 1))
    got = mx.grad(lambda f, w: (first(f, w)[1] * direction).sum(), (0, 1))(X.feats, WEIGHT)
    up, down = (first(X.feats, WEIGHT + step * direction) for step in (2e-4, -2e-4))
    for second, a, b in zip(got, up, down):
        want = (f64(a) - f64(b)) / 4e-4
        assert np.abs(f64(second) - want).max() < 0.02 * np.abs(want).max()


def test_compile_and_checkpoint_change_nothing(lazy_backend, function):
    loss = loss_of(function)
    want = mx.grad(loss, (0, 1))(X.feats, WEIGHT)
    for gradient in (
        mx.compile(mx.grad(loss, (0, 1))),
        mx.grad(mx.compile(loss), (0, 1)),
        mx.grad(mx.checkpoint(loss), (0, 1)),
    ):
        gradient(2 * X.feats, WEIGHT)
        for got, expected in zip(gradient(X.feats, WEIGHT), want):
            assert_close(got, expected)


def test_vmap_equals_a_loop(lazy_backend, function):
    feats, weights = mx.stack([X.feats, -X.feats], axis=1), mx.stack([WEIGHT, WEIGHT / 2])
    for f in (function, mx.grad(loss_of(function), 1)):
        assert_close(
            mx.vmap(f, (1, None))(feats, WEIGHT), mx.stack([f(feats[:, i], WEIGHT) for i in (0, 1)])
        )
        assert_close(
            mx.vmap(f, (None, 0))(X.feats, weights), mx.stack([f(X.feats, w) for w in weights])
        )
    summed = mx.grad(lambda w: mx.vmap(loss_of(function), (None, 0))(X.feats, w).sum())(weights)
    assert_close(summed[1], mx.grad(loss_of(function), 1)(X.feats, weights[1]))


def test_traced_coordinates_say_so():
    with pytest.raises(ValueError, match="coords must be concrete"):
        mx.compile(lambda c: SparseTensor(c, X.feats).feats)(X.coords)


def test_vmap_over_a_tensor_without_rows(lazy_backend):
    empty = ops.prune(X, [])
    convolve = mx.vmap(lambda feats: ops.subm_conv3d(empty.replace(feats=feats), WEIGHT).feats)
    assert convolve(mx.zeros((3, 0, 4))).shape == (3, 0, 4)
