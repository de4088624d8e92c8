import mlx.core as mx
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import sparse, stats

from mlx_lattice import backend_info, events, set_num_threads
from mlx_lattice.events import CSC, CSR, BinaryArray, JITCScalar

from support import assert_close, f64, for_examples, python, randn

SIZES = st.sampled_from([(37, 50), (1, 1), (0, 4), (3, 0), (5, 130)])


def structure(rng, shape):
    """With empty rows and repeated entries."""
    lengths = rng.choice([0, 1, 5, 80], shape[0]) * bool(shape[1])
    return rng.integers(0, max(shape[1], 1), lengths.sum()), np.concatenate(
        [[0], np.cumsum(lengths)]
    )


@pytest.mark.parametrize("kind", ["bool", "float events", "float values"])
@pytest.mark.parametrize("shared", [False, True], ids=["per entry", "shared"])
@pytest.mark.parametrize("batch", [(), (3,)], ids=["vector", "matrix"])
@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
def test_products_match_scipy_and_dense_autodiff(backend, left, batch, shared, kind):
    def check(rng, shape, firing):
        indices, indptr = structure(rng, shape)
        rows = np.repeat(np.arange(shape[0]), np.diff(indptr))
        data = randn(rng, 1 if shared else len(indices))
        extent = (shape[not left], *batch)
        x = randn(rng, *extent) * mx.array(rng.random(extent) < firing)
        x, as_event = (x != 0) if kind == "bool" else x, kind != "float values"
        reference = sparse.csr_array(
            (np.broadcast_to(f64(data), len(indices)), indices, indptr), shape
        )
        want = (reference.T if left else reference) @ (f64(x) != 0 if as_event else f64(x))
        functional = events.csr_matmat if batch else events.csr_matvec

        def by_operator(w, x):
            matrix = CSR((w, indices, indptr), shape=shape)
            wrap = BinaryArray if as_event else lambda v: v
            if not left:
                return matrix @ wrap(x)
            return (BinaryArray(x.T) @ matrix).T if as_event else matrix.T @ x

        def dense(w, x):
            matrix = (
                mx.zeros(shape).at[mx.array(rows), mx.array(indices)].add(w)
                if len(rows)
                else mx.zeros(shape)
            )
            x = x.astype(mx.float32)
            return (matrix.T if left else matrix) @ (
                x + mx.stop_gradient((x != 0) - x) if as_event else x
            )

        cotangent, moving = randn(rng, *want.shape), 1 if kind == "bool" else 2
        for product in (
            by_operator,
            lambda w, x: functional(
                w, indices, indptr, x, shape=shape, transpose=left, float_as_event=as_event
            ),
        ):
            ours, theirs = (
                mx.vjp(lambda w, v=x, f=f: f(w, v), [data, x][:moving], [cotangent])
                for f in (product, dense)
            )
            assert_close(ours[0][0], want)
            for got, expected in zip(ours[1], theirs[1]):
                assert_close(got, expected)

    for_examples(check, 10, shape=SIZES, firing=st.sampled_from([0.03, 1.0, 0.0]))


def test_the_worked_example(backend, dtype):
    matrix = CSR.fromdense(mx.array([[1, 0, 2], [0, 3, 0], [4, 0, 5]], dtype))
    s = BinaryArray([1, 0, 1])
    assert ((s @ matrix).tolist(), (matrix @ s).tolist(), (s @ matrix).dtype) == (
        [5, 0, 7],
        [3, 0, 9],
        dtype,
    )
    assert mx.grad(lambda w: (s @ matrix.with_data(w)).sum())(matrix.data).tolist() == [
        1,
        1,
        0,
        1,
        1,
    ]
    assert (np.array([2.0, 0, 1]) @ matrix).tolist() == [6, 0, 9]


@pytest.mark.parametrize("firing", [0.01, 0.2, 1.0])
@pytest.mark.parametrize("batch", [1, 2, 37])
def test_large_products_take_every_route(lazy_backend, firing, batch):
    rng = np.random.default_rng(0)
    reference = sparse.random_array(
        (900, 700), density=0.4 if lazy_backend == "native" else 0.02, rng=rng, format="csr"
    )
    matrix = CSR.from_scipy(reference)
    x = rng.random((batch, 900)) < firing
    y = rng.normal(size=(700, batch)) * (rng.random((700, batch)) < firing)
    assert_close(BinaryArray(x) @ matrix, x @ reference)
    assert_close(matrix @ y, reference @ y)


def test_a_silent_event_hides_an_infinite_weight(backend):
    matrix = CSC.fromdense([[np.inf, 1, 1], [np.nan, 2, 2]])
    assert (matrix @ BinaryArray([0, 1, 1])).tolist() == [2, 4]
    assert events.csr_matvec([np.inf, 1], [0, 1], [0, 2], [0.0, 3.0], shape=(1, 2)).tolist() == [1]


def test_weights_changed_in_place_reach_only_new_matrices():
    data, s = mx.array([1.0, 2.0]), BinaryArray([1, 0])
    matrix = CSR((data, [1, 0], [0, 1, 2]), shape=(2, 2))
    assert (matrix @ s).tolist() == [0, 2]
    data *= 2
    assert ((matrix @ s).tolist(), (matrix.with_data(data) @ s).tolist()) == ([0, 2], [0, 4])
    assert matrix.with_data(data)._segments.reversal is matrix.T._segments.reversal


@pytest.mark.parametrize("random", [False, True], ids=["stored", "random"])
def test_transforms(lazy_backend, random):
    rng = np.random.default_rng(0)
    matrix = JITCScalar(0.5, 0.4, 0, shape=(6, 9))
    matrix = matrix if random else matrix.tocsr() * rng.normal(size=(6, 9))
    dense, data = matrix.todense(), matrix.weight if random else matrix.data
    for ours, theirs, shape in (
        (lambda x: matrix @ x, lambda x: dense @ x, (9,)),
        (lambda x: matrix @ x, lambda x: dense @ x, (9, 2)),
        (lambda x: BinaryArray(x) @ matrix, lambda x: (x != 0) @ dense, (2, 6)),
        (lambda x: BinaryArray(x) @ matrix, lambda x: (x != 0) @ dense, (6,)),
    ):
        for axis in range(len(shape) + 1):
            x = mx.maximum(randn(rng, *shape[:axis], 4, *shape[axis:]), 0)
            assert_close(mx.vmap(ours, axis)(x), mx.vmap(theirs, axis)(x))
        assert_close(mx.compile(ours)(x[..., 0]), theirs(x[..., 0]))
    x, tangent = randn(rng, 9), randn(rng, 9)
    _, (pushed,) = mx.jvp(
        lambda w, x: matrix.with_data(w) @ BinaryArray(x), [data, x], [data, tangent]
    )
    assert_close(pushed, dense @ (tangent + 1))
    assert_close(
        mx.vmap(lambda w: matrix.with_data(w) @ x)(mx.stack([data, 2 * data]))[1], 2 * dense @ x
    )
    gradient = mx.grad(lambda w, x: ((matrix.with_data(w) @ x) ** 2).sum(), 1)
    assert_close(mx.compile(gradient)(data, x), 2 * dense.T @ dense @ x)


@pytest.mark.parametrize("corder", [True, False])
def test_a_random_matrix_is_one_matrix_everywhere(backend, corder):
    def check(rng, shape, prob, batch):
        matrix = JITCScalar(1.5, prob, int(rng.integers(2**40)), shape=shape, corder=corder)
        dense, stored = f64(matrix.todense()), matrix.tocsr().to_scipy()
        assert stored.has_sorted_indices
        assert (stored.toarray() == dense).all()
        assert (f64(matrix.T.todense()) == dense.T).all()
        assert prob not in (0, 1) or (dense == 1.5 * prob).all()
        x, y = randn(rng, shape[1], *batch), rng.random((*batch, shape[0])) < 0.3
        assert_close(matrix @ x, dense @ f64(x))
        assert_close(BinaryArray(y) @ matrix, y @ dense)
        by_weight, by_x = mx.grad(lambda w, x: (matrix.with_data(w) @ x).sum(), (0, 1))(
            mx.array(1.5), x
        )
        assert_close(by_weight, (dense @ f64(x)).sum() / 1.5)
        assert_close(by_x, dense.T @ np.ones((shape[0], *batch)))

    for_examples(
        check,
        shape=SIZES,
        prob=st.sampled_from([0.3, 0.02, 0, 1]),
        batch=st.sampled_from([(), (2,)]),
    )


def test_non_finite_events_reach_only_their_targets(backend):
    matrix, x = JITCScalar(1.0, 0.3, 0, shape=(4, 40)), np.array([np.inf, -np.inf, 2.0, 0])
    with np.errstate(invalid="ignore"):
        assert_close(x @ matrix, np.where(f64(matrix.todense()) > 0, x[:, None], 0).sum(0))


def test_a_seed_names_its_matrix_for_good():
    assert events.jits_to_csr(1.0, 0.2, 7, shape=(2, 20), corder=True).indices.tolist() == [
        3,
        4,
        7,
        8,
        2,
        14,
    ]


@pytest.mark.parametrize("prob", [0.5, 0.02, 0.001])
def test_density_and_degrees_are_binomial(prob):
    size = 3000
    matrix = JITCScalar(1.0, prob, 3, shape=(size, size)).tocsr().to_scipy()
    assert stats.binomtest(matrix.nnz, size * size, prob).pvalue > 1e-3
    for degrees in (matrix.sum(0), matrix.sum(1)):
        assert abs(degrees.var() / (size * prob * (1 - prob)) - 1) < 0.12
    overlap = matrix.multiply(JITCScalar(1.0, prob, 4, shape=(size, size)).tocsr().to_scipy()).nnz
    assert stats.binomtest(overlap, size * size, prob**2).pvalue > 1e-3


def test_products_repeat_at_any_thread_count():
    rng, usual = np.random.default_rng(0), backend_info()["threads"]
    random = JITCScalar(0.1, 0.05, 0, shape=(4000, 4000))
    x = randn(rng, 4000) * mx.array(rng.random(4000) < 0.3)
    results = set()
    for threads in (1, 5, usual):
        set_num_threads(threads)
        results.add(b"".join(np.array(m @ x).tobytes() for m in (random, random.T, random.tocsr())))
    assert len(results) == 1


@pytest.mark.native
def test_a_million_square_product_needs_under_100_mb():
    done = python("""
import numpy as np
from mlx_lattice.events import BinaryArray, JITCScalar
from support import peak_resident
spikes = BinaryArray(np.arange(10**6) % 100 == 0)
before = peak_resident()
y = spikes @ JITCScalar(1.0, 1e-3, 0, shape=(10**6, 10**6))
print(y.mean().item(), peak_resident() - before)
""")
    mean, grown = map(float, done.stdout.split())
    assert abs(mean - 10) < 0.02
    assert grown < 100e6
