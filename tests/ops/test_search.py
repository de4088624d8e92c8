"""The ops on float points, each against brute force in float64."""

from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import PointTensor, SparseTensor, ops
from mlx_lattice.extend import Segments

from support import assert_close, assert_gradient, f64, randn

MAP = np.array([6.5e5, 6.9e6, 100, 0])


def scattered(rng, count, dimension=3, kind="map"):
    """Interleaved batches, of which one is empty and one is tiny."""
    points = rng.normal(size=(count, dimension))
    points = np.round(2 * points) / 4 if kind == "repeats" else points * 0.01 + MAP[:dimension]
    return points * (kind != "one"), rng.choice([0, 2, 3], count, p=[0.7, 0.29, 0.01])


def apart(points, batches, queries, query_batches):
    squares = sum((queries[:, None, a] - points[:, a]) ** 2 for a in range(points.shape[1]))
    return np.where(query_batches[:, None] == batches, squares, np.inf)


def ranked(squares, k, radius=np.inf):
    squares = np.pad(
        np.where(np.sqrt(squares) <= radius, squares, np.inf),
        [(0, 0), (0, k)],
        constant_values=np.inf,
    )
    rows = np.argsort(squares, axis=1, kind="stable")[:, :k]
    distances = np.sqrt(np.take_along_axis(squares, rows, axis=1))
    return np.where(np.isinf(distances), -1, rows), distances


def members(segments):
    return [segments.indices.tolist()[a:b] for a, b in pairwise(segments.offsets.tolist())]


@pytest.mark.parametrize("kind", ["map", "repeats", "one"])
@pytest.mark.parametrize(
    ("count", "dimension", "k"), [(900, 3, 16), (500, 2, 100), (300, 4, 1), (90, 1, 5), (0, 3, 2)]
)
def test_nearest_points_and_balls(kind, count, dimension, k):
    rng = np.random.default_rng(count)
    (points, batches), (queries, own) = (
        scattered(rng, count, dimension, kind),
        scattered(rng, 60, dimension, kind),
    )
    own[0], radius = 1, 0.5 if kind == "repeats" else 0.005
    options, squares = (
        {"batch_indices": batches, "query_batch_indices": own},
        apart(points, batches, queries, own),
    )
    widest = (np.sqrt(squares) <= radius).sum(1).max()
    for got, segments, want in (
        (
            ops.nearest_points(points, queries, k, **options),
            ops.nearest_segments(points, queries, k, **options),
            ranked(squares, k),
        ),
        (
            ops.ball_query(points, queries, radius, k, **options),
            ops.ball_segments(points, queries, radius, k, **options),
            ranked(squares, k, radius),
        ),
        (
            ops.ball_query(points, queries, radius, **options),
            ops.ball_segments(points, queries, radius, **options),
            ranked(squares, widest, radius),
        ),
    ):
        assert got.rows.tolist() == want[0].tolist()
        np.testing.assert_allclose(got.distances, want[1], rtol=1e-6)
        assert members(segments) == [rows[rows >= 0].tolist() for rows in want[0]]
    want = ranked(apart(points, batches, points, batches), k)[0]
    for same in (points, points.copy()):
        assert (
            ops.nearest_points(points, same, k, batch_indices=batches).rows.tolist()
            == want.tolist()
        )


@pytest.mark.parametrize("kind", ["map", "repeats", "one"])
@pytest.mark.parametrize(
    ("count", "dimension", "samples"),
    [(1500, 3, 400), (200, 2, 999), (300, 4, 1), (30000, 3, 30), (0, 3, 4)],
)
def test_farthest_points(kind, count, dimension, samples):
    (points, batches), want = scattered(np.random.default_rng(count), count, dimension, kind), []
    for batch in range(4):
        nearest = np.where(batches == batch, np.inf, -1)
        for _ in range(min(samples, (batches == batch).sum())):
            want.append(row := int(nearest.argmax()))
            nearest = np.minimum(nearest, apart(points, batches, points[[row]], batches[[row]])[0])
            nearest[row] = -1
    assert ops.farthest_points(points, samples, batch_indices=batches).tolist() == want


def test_each_batch_may_have_its_own_count():
    points = PointTensor([[0], [5], [1], [9], [3]], np.ones((5, 1)), batch_indices=[2, 0, 2, 0, 2])
    assert ops.farthest_points(points, [1, 7, 2]).tolist() == [1, 0, 4]


def test_a_million_equal_points_take_no_quadratic_time():
    points = np.ones((10**6, 3))
    assert ops.nearest_points(points, points, 2).rows[-1].tolist() == [0, 1]
    assert ops.farthest_points(points, 10**5)[-1].item() == 10**5 - 1


def test_normals_are_the_least_direction_of_the_neighbourhood():
    points, batches = scattered(np.random.default_rng(0), 400)
    batches[:2] = 5
    got = f64(ops.estimate_normals(points, 9, viewpoint=MAP[:3], batch_indices=batches))
    for point, normal, rows in zip(
        points, got, ranked(apart(points, batches, points, batches), 9)[0]
    ):
        near = points[rows[rows >= 0]] - point
        want = np.linalg.eigh(np.cov(near.T))[1][:, 0] if len(near) > 2 else np.eye(3)[2]
        np.testing.assert_allclose(normal, want * np.sign(want @ (MAP[:3] - point)), atol=1e-5)
    assert ops.estimate_normals(np.ones((5, 3))).tolist() == [[0, 0, 1]] * 5
    assert (f64(ops.estimate_normals(points))[:, 2] >= 0).all()


@pytest.mark.parametrize("squared", [True, False])
def test_chamfer_distance_and_both_gradients(backend, squared):
    rng = np.random.default_rng(0)
    first, second = rng.choice([0, 2], 30), rng.choice([0, 2], 20)

    def exact(a, b):
        distances = apart(b, second, a, first) ** (1 if squared else 0.5)
        ways = (distances.min(1), first), (distances.min(0), second)
        return np.array(
            [sum(d[own == n].mean() for d, own in ways) if n != 1 else 0 for n in range(3)]
        )

    def ours(a, b, reduction="none"):
        return ops.chamfer_distance(
            a,
            b,
            squared=squared,
            batch_indices=first,
            other_batch_indices=second,
            reduction=reduction,
        )

    a, b = randn(rng, 30, 3), randn(rng, 20, 3)
    assert_gradient(ours, exact, [a, b], rng)
    assert_close(ours(f64(a) + MAP[:3], f64(b) + MAP[:3], "mean"), exact(f64(a), f64(b)).sum() / 2)
    assert not mx.grad(lambda x: ops.chamfer_distance(x, a, squared=squared))(a).any()


@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "min", "softmax"])
def test_segment_reduce(backend, dtype, reduction):
    rng = np.random.default_rng(0)
    x, offsets = (
        mx.array(rng.permutation(72).reshape(12, 2, 3) / 8).astype(dtype),
        [0, 0, 5, 6, 12, 12],
    )

    def exact(x, rows):
        parts = [x[rows[a:b]] for a, b in pairwise(offsets)]
        if reduction == "softmax":
            return np.concatenate([np.exp(part) / np.exp(part).sum(0) for part in parts])
        return np.stack([getattr(part, reduction)(0) if len(part) else 0 * x[0] for part in parts])

    drawn = rng.integers(0, 12, 12)
    for segments, rows in ((offsets, np.arange(12)), (Segments(offsets, drawn, 12), drawn)):
        assert_gradient(
            lambda x, s=segments: ops.segment_reduce(x, s, reduction),
            lambda x, r=rows: exact(x, r),
            [x],
            rng,
            dtype,
        )


def test_grouping_gives_offsets_and_features_with_gradients(backend):
    rng = np.random.default_rng(0)
    arrays = randn(rng, 20, 3), randn(rng, 5, 3), randn(rng, 20, 2)
    segments = ops.ball_segments(*arrays[:2], 1.5)
    rows, owners = np.array(segments.indices), segments.owners()
    assert_gradient(
        lambda points, queries, values: ops.group_points(points, queries, segments, values),
        lambda points, queries, values: np.hstack([points[rows] - queries[owners], values[rows]]),
        arrays,
        rng,
    )


def test_interpolation_weighs_by_inverse_distance(backend):
    rng = np.random.default_rng(0)
    (points, batches), (queries, own) = scattered(rng, 40), scattered(rng, 20)
    queries[0], own[:2] = points[7], (batches[7], 1)
    rows, distances = ranked(apart(points, batches, queries, own), 3)
    weights = 1 / (distances**2 + 1e-100)
    weights /= weights.sum(1, keepdims=True) + 1e-100
    assert_gradient(
        lambda values: ops.interpolate_points(
            points, queries, values, batch_indices=batches, query_batch_indices=own
        ),
        lambda values: (values[rows] * weights[..., None]).sum(1),
        [randn(rng, 40, 4)],
        rng,
    )


@pytest.mark.parametrize(("count", "k"), [(3200, 1), (3200, 3), (60, 20), (0, 1)])
def test_nearest_features_and_mutual_matches(lazy_backend, count, k):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(n, 8)).astype("f4") + 100 for n in (count // 2 + 5, count))
    first, second = (rng.choice([0, 2], len(side), p=[0.8, 0.2]) for side in (a, b))
    b[-9:], second[-9:], first[0] = b[:1], second[:1], 1
    squares = apart(f64(b), second, f64(a), first)
    got, want = (
        ops.nearest_features(b, a, k, batch_indices=second, query_batch_indices=first),
        ranked(squares, k),
    )
    assert got.rows.tolist() == want[0].tolist()
    np.testing.assert_allclose(got.distances, want[1], rtol=1e-6)
    back = ranked(squares.T, 1)[0][:, 0]
    matches = ops.match_features(a, b, batch_indices=first, other_batch_indices=second)
    pairs = [(i, j) for i, j in enumerate(want[0][:, 0]) if j >= 0 and back[j] == i]
    assert list(zip(matches.rows.tolist(), matches.other_rows.tolist())) == pairs


GOOD = np.eye(4, 3)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1e200])
@pytest.mark.parametrize(
    "call",
    [
        lambda p: ops.nearest_points(p, GOOD, 2),
        lambda p: ops.ball_segments(GOOD, p, 1.0),
        lambda p: ops.farthest_points(p, 2),
        ops.estimate_normals,
        lambda p: ops.chamfer_distance(GOOD, p),
        lambda p: ops.interpolate_points(p, GOOD, GOOD),
        lambda p: ops.match_features(GOOD, p),
        lambda p: ops.scatter_pillars(p, GOOD, 1.0),
    ],
)
def test_a_point_that_is_not_finite_is_named(call, bad):
    points = GOOD.copy()
    points[2, 1] = bad
    with pytest.raises(ValueError, match=r"row 2 of \w+ is not finite"):
        call(points)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ops.nearest_points(GOOD, GOOD[:2], 1, batch_indices=[0, 0, 1, 1]),
            "need query_batch_indices",
        ),
        (lambda: ops.nearest_points(GOOD, GOOD[:, :2], 1), "3 axes, but queries 2"),
        (lambda: ops.nearest_points(GOOD, GOOD, 2**30), "over the limit"),
        (lambda: ops.ball_query(GOOD, GOOD, -1), "not negative"),
        (lambda: ops.farthest_points(GOOD, 1.5), "must be an integer"),
        (lambda: ops.chamfer_distance(GOOD, GOOD[:0]), "only one cloud"),
        (lambda: ops.segment_reduce(GOOD, [0, 0, 1, 1]), "Segments.grouping"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_bare_matrix_is_not_matched_with_the_first_of_several_batches():
    x = SparseTensor([[0, 0, 0, 0], [1, 0, 0, 0]], mx.array([[1.0], [2.0]]))
    for match in (ops.nearest_features, ops.match_features):
        with pytest.raises(ValueError, match="batch_indices"):
            match(x, x.values)


@pytest.mark.parametrize("seed", range(12))
def test_nearest_features_is_exact_at_any_scale_of_the_channels(lazy_backend, seed):
    rng = np.random.default_rng(seed)
    rows, channels, k = rng.choice([60, 2300]), rng.integers(1, 9), int(rng.choice([1, 6, 20]))
    steps = rng.integers(0, 4, (rows, channels)) * 10.0 ** rng.integers(-3, 9, channels)
    sources = ((rng.random((rows, channels)) + steps) * 10.0 ** rng.integers(-12, 12)).astype("f4")
    sources[rng.random(rows) < 0.05] = -9999
    squares = np.square(f64(sources[:50, None]) - f64(sources)).sum(axis=2)
    got = ops.nearest_features(sources, sources[:50], k)
    want = np.sort(squares, axis=1)[:, :k]
    np.testing.assert_allclose(np.take_along_axis(squares, np.array(got.rows), 1), want, rtol=1e-12)
    np.testing.assert_allclose(got.distances, np.sqrt(want), rtol=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_points_far_from_a_surface_find_their_nearest(seed):
    rng = np.random.default_rng(seed)
    sources = rng.normal(size=(6000, 3))
    if seed % 2:
        sources /= np.linalg.norm(sources, axis=1, keepdims=True)
    else:
        sources[:, 2] = sources[:, :2] @ rng.normal(size=2)
    queries = rng.normal(size=(200, 3)) * 10.0 ** rng.integers(-2, 3) + rng.normal(size=3) * (
        seed > 3
    )
    squares = np.square(queries[:, None] - sources).sum(axis=2)
    got = ops.nearest_points(sources, queries, 3)
    assert got.rows.tolist() == np.argsort(squares, axis=1, kind="stable")[:, :3].tolist()
