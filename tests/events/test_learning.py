from itertools import pairwise

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy as np
import pytest
from mlx.optimizers import Adam
from scipy import stats

from mlx_lattice import events, nn, training
from mlx_lattice.events import CSC, CSR, BinaryArray, JITCNormal, JITCScalar, JITCUniform
from mlx_lattice.events.surrogates import SURROGATES
from mlx_lattice.kernels import ReversedWeights

from support import assert_close, f64, randn

SHAPE = 23, 40


def stored(rng, kind=CSR, dtype=mx.float32):
    mask = rng.random(SHAPE) < 0.3
    matrix = kind.fromdense(mask)
    return matrix.with_data(randn(rng, matrix.nse, dtype=dtype)), mask


@pytest.mark.parametrize("kind", [CSR, CSC])
@pytest.mark.parametrize("bounds", [(None, None), (-0.5, 0.75)])
def test_updates_match_a_dense_oracle(backend, dtype, kind, bounds):
    rng = np.random.default_rng(0)
    matrix, mask = stored(rng, kind, dtype)
    before, (pre, post) = f64(matrix.todense()), (rng.random(n) < 0.3 for n in SHAPE)
    pre_trace, post_trace = (rng.normal(size=n) for n in SHAPE)
    post_trace[0] = np.inf if bounds[0] else 0
    for got, fired, trace in (
        (matrix.update_on_pre(pre, post_trace, *bounds), pre[:, None], post_trace),
        (
            matrix.update_on_post(pre_trace, BinaryArray(post * 3.0), *bounds),
            post,
            pre_trace[:, None],
        ),
    ):
        assert (type(got), got.dtype) == (kind, dtype)
        assert_close(
            got.todense(), np.where(fired & mask, np.clip(before + trace, *bounds), before), dtype
        )
    assert (f64(matrix.todense()) == before).all()


def test_updates_are_differentiable(backend):
    rng = np.random.default_rng(0)
    (matrix, mask), pre, cost = stored(rng), rng.random(23) < 0.5, randn(rng, *SHAPE)
    trace, at = randn(rng, 40), tuple(map(mx.array, np.nonzero(mask)))

    def ours(w, trace):
        return (matrix.with_data(w).update_on_pre(pre, trace, -1, 1).data * cost[at]).sum()

    def dense(w, trace):
        return (
            mx.where(mx.array(pre)[at[0]], mx.clip(w + trace[at[1]], -1, 1), w) * cost[at]
        ).sum()

    for got, want in zip(*(mx.grad(f, (0, 1))(matrix.data, trace) for f in (ours, dense))):
        assert_close(got, want)


def test_one_weight_for_all_becomes_one_for_each():
    matrix = events.FixedNumPerPre((1, [[0, 1], [1, 2]]), shape=(2, 3))
    assert matrix.update_on_post([5, 7], [0, 1, 0]).data.tolist() == [[1, 6], [8, 1]]
    for arguments, cause in ((([1], [0] * 3), "shape"), (([1, 1], [0] * 3, 2, 1), "w_min must")):
        with pytest.raises(ValueError, match=cause):
            matrix.update_on_pre(*arguments)


@pytest.mark.native
def test_a_plastic_step_reuses_the_weights_buffer_unless_they_are_held():
    rng, count = np.random.default_rng(0), 2000
    matrix = events.FixedNumPerPre(
        (mx.zeros((count, 1000)).flatten(), rng.integers(0, count, (count, 1000))),
        shape=(count, count),
    )
    spikes, trace, places = mx.arange(count) % 100 == 0, mx.ones(count), []
    for _ in range(12):
        current = BinaryArray(spikes) @ matrix
        matrix = matrix.update_on_pre(spikes, trace).update_on_post(trace, spikes)
        mx.eval(current, matrix.data)
        places.append(np.asarray(matrix.data).ctypes.data)
    assert sum(a == b for a, b in pairwise(places)) >= 6
    held, total = matrix, float(matrix.data.sum())
    assert float(matrix.update_on_pre(spikes, trace).data.sum()) == total + 20 * 1000
    assert float(held.data.sum()) == total


@pytest.mark.parametrize("firing", [0.05, 1])
def test_new_weights_serve_both_directions_before_and_after_they_are_reordered(backend, firing):
    rng = np.random.default_rng(0)
    matrix = stored(rng)[0]
    dense, pre, post = f64(matrix.todense()), *(rng.random(n) < firing for n in SHAPE)
    for reordered in (False, True):
        assert_close(BinaryArray(pre) @ matrix, pre @ dense)
        assert_close(matrix @ BinaryArray(post), dense @ post)
        assert (matrix._reversed._kept is not None) == reordered
        matrix @ mx.zeros((40, ReversedWeights.PATIENCE))


@pytest.mark.parametrize("columns", [(), (3,)])
def test_a_long_row_is_summed_accurately(backend, columns):
    count = 3_000_000 if backend == "native" else 300_000
    row = CSR((np.full(count, 0.1, "f"), np.arange(count), [0, count]), shape=(1, count))
    x = mx.ones((count, *columns))
    for got in (
        row @ x,
        events.csr_matmat(
            0.1,
            np.zeros(count, int),
            np.arange(count + 1),
            x.reshape(count, -1),
            shape=(count, 1),
            transpose=True,
        ),
    ):
        np.testing.assert_allclose(f64(got), count / 10, 2e-4)


@pytest.mark.parametrize("kind", [JITCNormal, JITCUniform])
@pytest.mark.parametrize("corder", [True, False])
def test_random_weights_are_one_matrix_with_gradients(backend, kind, corder):
    rng = np.random.default_rng(0)
    matrix = kind(0.5, 2.0, 0.3, 7, shape=SHAPE, corder=corder)
    dense, x, spikes = matrix.tocsr().to_scipy().toarray(), randn(rng, 40, 2), rng.random(23) < 0.3
    pattern = f64(JITCScalar(1.0, 0.3, 7, shape=SHAPE, corder=corder).todense())
    assert ((dense != 0) == pattern).all()
    assert_close(matrix @ x, dense @ f64(x))
    assert_close(BinaryArray(spikes) @ matrix, spikes @ dense)
    assert_close(matrix.T.todense(), dense.T)
    unit = (dense - 0.5 * pattern) / (2 if kind is JITCNormal else 1.5)
    by = pattern if kind is JITCNormal else pattern - unit, unit, None
    grads = mx.grad(lambda a, b, x: (matrix.with_data(a, b) @ x).sum(), (0, 1, 2))(
        mx.array(0.5), mx.array(2.0), x
    )
    for got, part in zip(grads, by):
        assert_close(got, dense.T @ np.ones((23, 2)) if part is None else (part @ f64(x)).sum())


@pytest.mark.parametrize(
    ("kind", "law"), [(JITCNormal, stats.norm(1, 3)), (JITCUniform, stats.uniform(1, 2))]
)
def test_random_weights_follow_their_law(kind, law):
    first, second = (f64(kind(1.0, 3.0, 1.0, seed, shape=(200, 200)).todense()) for seed in (0, 1))
    assert stats.kstest(first.ravel(), law.cdf).pvalue > 0.01
    for a, b in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02


def test_sums_and_dense_products(backend):
    rng = np.random.default_rng(0)
    for matrix in (stored(rng)[0], stored(rng, CSC)[0], JITCNormal(1.0, 1.0, 0.3, 0, shape=SHAPE)):
        for axis in (None, 0, 1, -1):
            assert_close(
                matrix.sum(axis, keepdims=True), f64(matrix.todense()).sum(axis, keepdims=True)
            )
    dense = randn(rng, *SHAPE)
    for batch in ((), (5,)):
        x = randn(rng, *batch, 23) * mx.array(rng.random((*batch, 23)) < 0.3)
        assert_close(BinaryArray(x) @ dense, (f64(x) != 0) @ f64(dense))
        assert_close(np.array(dense).T @ BinaryArray(x.T), f64(dense).T @ (f64(x.T) != 0))
        assert_close(
            mx.grad(lambda x: (BinaryArray(x) @ dense).sum())(x),
            np.broadcast_to(f64(dense).sum(1), x.shape),
        )
    by_dense = mx.grad(lambda w: (BinaryArray(x) @ w).sum())(dense)
    assert_close(by_dense, (f64(x) != 0).T @ np.ones((5, 40)))


@pytest.mark.parametrize("surrogate", SURROGATES)
def test_a_spike_is_a_step_whose_gradient_is_a_bump_of_area_one(surrogate):
    x = mx.linspace(-200, 200, 400_001)
    assert events.spike([-1, 0, np.inf], surrogate).tolist() == [0, 1, 1]
    slope = f64(mx.grad(lambda x: events.spike(x, surrogate, 0.5).sum())(x))
    assert (slope.sum() / 1000, slope.max()) == pytest.approx((1, 2), 0.005)


@pytest.mark.parametrize("reset", [0.0, None])
def test_a_cell_integrates_leaks_and_rests(reset):
    cell, state, v, resting = nn.LIF(5, 1, reset, refractory=2), None, 0, 0
    for current in np.random.default_rng(0).uniform(0, 0.8, 60):
        spikes, state = cell(mx.array([current]), state)
        v = v if resting else v * np.exp(-1 / 5) + current
        fired = v >= 1 and not resting
        v, resting = ((v - 1 if reset is None else 0), 2) if fired else (v, max(resting - 1, 0))
        assert (spikes.item(), state.potential.item()) == pytest.approx((float(fired), v), abs=1e-5)


@pytest.mark.parametrize("random", [False, True])
def test_a_layer_trains_freezes_and_saves(tmp_path, random):
    rng = np.random.default_rng(0)
    matrix = JITCNormal(0.0, 1.0, 0.3, 0, shape=SHAPE) if random else stored(rng)[0]
    layer, x, optimizer = (
        nn.EventLinear(matrix, bias=True),
        BinaryArray(rng.random((9, 23)) < 0.4),
        Adam(0.1),
    )
    want, losses = x @ (matrix * 2), []
    for _ in range(40):
        loss, grads = mlx.nn.value_and_grad(layer, lambda: mx.square(layer(x) - want).mean())()
        optimizer.update(layer, grads)
        losses.append(float(loss))
    assert losses[-1] < 0.05 * losses[0]
    layer.save_weights(path := str(tmp_path / "a.safetensors"))
    assert mx.array_equal(nn.EventLinear(matrix, True).load_weights(path)(x), layer(x))
    assert not layer.freeze().trainable_parameters()


def test_fit_refuses_a_bare_matrix_on_a_module():
    class Idle(training.Task):
        def batch(self, step):
            return None

        def loss(self, model, batch):
            return model.weight.sum()

    model = mlx.nn.Linear(40, 1)
    model._fixed = stored(np.random.default_rng(1))[0]
    model.synapses = [stored(np.random.default_rng(0))[0]]
    with pytest.raises(ValueError, match="'synapses' is not among"):
        training.fit(model, mlx.optimizers.SGD(0.1), Idle(), 1)


def test_a_small_current_in_half_precision_still_adds_up_to_a_spike():
    cell, state, count = nn.LIF(tau=20, threshold=5, dt=0.1), None, 0
    for _ in range(600):
        spikes, state = cell(mx.array([0.028], mx.bfloat16), state)
        count += int(spikes.item())
    assert count == 1 and spikes.dtype == mx.bfloat16


def test_swapped_spikes_and_trace_are_refused():
    matrix = CSR((mx.ones(1), mx.array([0]), mx.array([0, 1])), shape=(1, 1))
    with pytest.raises(ValueError, match="swapped"):
        matrix.update_on_post(mx.array([True]), mx.array([0.01]))
