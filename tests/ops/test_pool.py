import mlx.core as mx
import numpy as np
import pytest
from hypothesis import strategies as st

from mlx_lattice import SparseTensor, ops

from support import (
    PADDING,
    ROWS,
    assert_close,
    assert_gradient,
    count,
    for_examples,
    line,
    on_line,
    oracle,
    randn,
    random_tensor,
    sites,
    triples,
)

REDUCE = {"sum": np.sum, "max": np.max, "avg": np.mean}


def untied(rng, x, dtype):
    size = count(x) * x.channels
    return mx.array(rng.permutation(size).reshape(-1, x.channels) / 16 - 4).astype(dtype)


def padded(x, feats):
    return x.replace(feats=mx.concatenate([feats, x.feats[count(x) :]]))


def reduce_edges(feats, edges, outputs, reduce):
    groups = [[(tap, i) for row, tap, i in edges if row == o] for o in range(outputs)]
    rows = [
        reduce(feats[[i for _, i in g]], [t for t, _ in g]) if g else np.zeros(feats.shape[1])
        for g in groups
    ]
    return np.array(rows).reshape(outputs, feats.shape[1])


@pytest.mark.parametrize("mode", REDUCE)
def test_local_pooling(backend, dtype, mode):
    def check(rng, rows, padding, k, s, p, d, convention):
        x = random_tensor(rng, rows, 2, dtype, padding=padding, extent=2)
        taps = oracle.offsets(k, p, d, convention == "lattice")
        want = (
            oracle.down_rows(sites(x), s)
            if convention == "lattice"
            else oracle.torch_rows(sites(x), s, taps)
        )
        edges = oracle.edges(sites(x), want, s, taps, up=False)

        def function(feats):
            options = {"kernel_size": k, "stride": s, "padding": p, "dilation": d}
            y = getattr(ops, f"{mode}_pool3d")(padded(x, feats), convention=convention, **options)
            assert sites(y) == want
            return y.feats[: len(want)]

        def reference(feats):
            return reduce_edges(feats, edges, len(want), lambda v, _: REDUCE[mode](v, axis=0))

        assert_gradient(function, reference, [untied(rng, x, dtype)], rng, dtype)

    for_examples(
        check, 8, rows=ROWS, padding=PADDING, k=triples(1, 3), s=triples(1, 3), p=triples(0, 1),
        d=triples(1, 2), convention=st.sampled_from(["lattice", "torch"]),
    )  # fmt: skip


@pytest.mark.parametrize("trilinear", [False, True])
def test_upsampling(backend, dtype, trilinear):
    def check(rng, rows, padding, k, s, p, targeted):
        x = random_tensor(rng, rows // 8, 2, dtype, s, padding, extent=1)
        target = random_tensor(rng, 30, 1, extent=2) if targeted else None
        if trilinear:
            k, p = [2 * n - 1 for n in s], [n - 1 for n in s]
        taps = oracle.offsets(k, p, 1, False)
        want = sites(target) if targeted else oracle.grow_rows(sites(x), s, taps)
        edges = oracle.edges(sites(x), want, s, taps, up=True)
        shares = np.prod(1 - np.abs(taps) / s, axis=1) if trilinear else np.ones(len(taps))

        def function(feats):
            if trilinear:
                y = ops.trilinear_upsample3d(padded(x, feats), target, stride=s)
            else:
                y = ops.pool_transpose3d(
                    padded(x, feats), target, kernel_size=k, stride=s, padding=p
                )
            assert (sites(y), y.stride) == (want, (1, 1, 1))
            return y.feats[: len(want)]

        def reference(feats):
            return reduce_edges(feats, edges, len(want), lambda v, t: np.average(v, 0, shares[t]))

        assert_gradient(function, reference, [untied(rng, x, dtype)], rng, dtype)

    window = {"k": triples(1, 3), "s": triples(1, 2), "p": triples(0, 1)}
    for_examples(check, 8, rows=ROWS, padding=PADDING, targeted=st.booleans(), **window)


@pytest.mark.parametrize("mode", REDUCE)
@pytest.mark.parametrize("rows", [9, 300, 30000])
def test_global_pooling_of_short_and_long_batches(backend, mode, rows):
    rng = np.random.default_rng(rows)
    x = random_tensor(rng, rows, 3, padding=2, extent=30, batches=(0, 1, 1))
    batches = np.array(sites(x))[:, 0]
    assert_gradient(
        lambda feats: ops.global_pool(padded(x, feats), mode=mode),
        lambda feats: np.array([REDUCE[mode](feats[batches == b], axis=0) for b in (0, 1)]),
        [x.feats[: count(x)]],
        rng,
    )


def test_global_pooling_keeps_empty_batches(backend):
    x = ops.sparse_collate(
        [np.eye(3, dtype=int), np.zeros((0, 3), int)], [np.ones((3, 1)), np.ones((0, 1))]
    )
    y = ops.prune(ops.pool3d(x, kernel_size=1, stride=1), [2, 0])
    assert ops.global_sum_pool(y).tolist() == [[2], [0]]
    assert ops.global_avg_pool(y, batch_size=3).tolist() == [[1], [0], [0]]
    with pytest.raises(ValueError, match="batch 1 is empty"):
        ops.global_max_pool(y)


def test_ten_thousand_halves_sum_in_float32(backend):
    x = line(dict.fromkeys(range(10000), 1)).astype(mx.float16)
    assert ops.global_sum_pool(x).item() == 10000


def test_max_keeps_nan_and_minus_inf_and_gives_ties_to_the_first(backend):
    x = line({0: 1, 1: np.nan, 2: -np.inf, 4: 3, 5: 3})
    np.testing.assert_equal(on_line(ops.max_pool3d(x)), {0: np.nan, 1: -np.inf, 2: 3})
    grad = mx.grad(lambda f: ops.max_pool3d(x.replace(feats=f)).feats.sum())(x.feats)
    assert grad[:, 0].tolist() == [0, 1, 1, 1, 0]
    assert on_line(ops.max_pool3d(line({1: -5}), kernel_size=1)) == {0: 0}
    long = SparseTensor(
        line(dict.fromkeys(range(200), 0)).coords,
        np.where(np.arange(200) == 150, np.nan, 1)[:, None],
    )
    assert np.isnan(ops.global_max_pool(long).item())


@pytest.mark.parametrize("op", ["add", "mul", "cat", "copy"])
def test_broadcast(backend, dtype, op):
    rng = np.random.default_rng(0)
    x = random_tensor(rng, 30, 2, dtype, padding=2)
    batches = np.array(sites(x))[:, 0]
    combine = {
        "add": np.add,
        "mul": np.multiply,
        "cat": lambda a, b: np.hstack([a, b]),
        "copy": lambda _, b: b,
    }
    assert_gradient(
        lambda feats, rows: ops.broadcast(padded(x, feats), rows, op=op).feats[: count(x)],
        lambda feats, rows: combine[op](feats, rows[batches]),
        [x.feats[: count(x)], randn(rng, 3, 2, dtype=dtype)],
        rng,
        dtype,
    )
    assert_close(ops.broadcast(x, mx.zeros((5, 2))).feats[: count(x)], x.feats[: count(x)])
    with pytest.raises(ValueError, match="a row for each of 3"):
        ops.broadcast(x, mx.ones((2, 2)))
