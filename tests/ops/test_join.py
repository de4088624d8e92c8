import mlx.core as mx
import numpy as np
import pytest
from hypothesis import strategies as st

from mlx_lattice import SparseTensor, ops

from support import (
    PADDING,
    ROWS,
    as_dict,
    assert_close,
    assert_gradient,
    count,
    f64,
    for_examples,
    line,
    on_line,
    oracle,
    random_tensor,
    sites,
    values,
)

JOINS = ["inner", "left", "right", "outer"]
OPS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "maximum": np.maximum,
    "minimum": np.minimum,
}  # fmt: skip


def side(x, feats, rows, fill):
    found = dict(zip(sites(x), feats))
    return np.array([found.get(c, np.full(x.channels, fill)) for c in rows]).reshape(-1, x.channels)


def refill(x, feats):
    return x.replace(feats=mx.concatenate([feats, x.feats[count(x) :]]))


@pytest.mark.parametrize("join", JOINS)
def test_binary_ops_match_the_dict_model(backend, dtype, join):
    def check(rng, left, right, padding, channels, op):
        a, b = (
            random_tensor(rng, n, channels, dtype, padding=padding, extent=2) for n in (left, right)
        )
        # Apart from each other and from zero, so that differences neither tie nor blow up.
        a = a.replace(feats=mx.round(a.feats * 4) + 0.25)
        b = b.replace(feats=mx.round(b.feats * 4) + 0.5)
        rows = oracle.join_rows(sites(a), sites(b), join)

        def function(p, q):
            y = ops.sparse_binary(
                refill(a, p), refill(b, q), op, join=join, lhs_fill=2.0, rhs_fill=-3.0
            )
            assert sites(y) == rows
            return y.feats[: len(rows)]

        def reference(p, q):
            return OPS[op](side(a, p, rows, 2.0), side(b, q, rows, -3.0))

        assert_gradient(function, reference, [x.feats[: count(x)] for x in (a, b)], rng, dtype)

    channels, op = st.sampled_from([3, 1, 21]), st.sampled_from(list(OPS))
    for_examples(check, left=ROWS, right=ROWS, padding=PADDING, channels=channels, op=op)


@pytest.mark.parametrize("op", OPS)
def test_nan_and_inf_stay_in_their_rows(backend, op):
    a = line({0: np.inf, 1: np.nan, 2: 1, 3: -np.inf, 4: 2})
    b = line({0: np.inf, 2: np.nan, 5: 4, 1: 1, 4: 8})
    rows = oracle.join_rows(sites(a), sites(b), "outer")
    with np.errstate(all="ignore"):
        want = OPS[op](side(a, values(a), rows, 0.0), side(b, values(b), rows, 0.0))
    assert_close(ops.sparse_binary(a, b, op).feats, want)


@pytest.mark.parametrize("join", JOINS)
def test_cat_of_any_number_matches_the_dict_model(backend, join):
    def check(rng, sizes, padding):
        parts = [
            random_tensor(rng, n, i + 1, padding=padding, extent=2) for i, n in enumerate(sizes)
        ]
        rows = sites(parts[0])
        for part in parts[1:]:
            rows = oracle.join_rows(rows, sites(part), join)

        def function(*feats):
            y = ops.cat([refill(*pair) for pair in zip(parts, feats)], join=join)
            assert sites(y) == rows
            return y.feats[: len(rows)]

        def reference(*feats):
            return np.hstack([side(part, f, rows, 0.0) for part, f in zip(parts, feats)])

        assert_gradient(function, reference, [x.feats[: count(x)] for x in parts], rng)

    for_examples(check, sizes=st.lists(ROWS, min_size=1, max_size=4), padding=PADDING)


def test_alignment_and_reindex_match_the_dict_model(backend):
    def check(rng, left, right, padding, join):
        a, b = (random_tensor(rng, n, 2, padding=padding, extent=2) for n in (left, right))
        rows = oracle.join_rows(sites(a), sites(b), join)
        bare = ops.build_sparse_alignment(
            a.coords, a.active_rows, b.coords, b.active_rows, join=join
        )
        for aligned in (ops.align_sparse(a, b, join=join), bare):
            assert (sites(aligned), aligned.capacity) == (rows, len(rows))
            for x, found in ((a, aligned.lhs_rows), (b, aligned.rhs_rows)):
                assert found.tolist() == [sites(x).index(c) if c in sites(x) else -1 for c in rows]
                assert_close(
                    ops.gather_aligned_features(x, found, fill=7), side(x, values(x), rows, 7.0)
                )
        moved = ops.reindex_sparse(a, b, fill=-np.inf)
        assert moved.same_coords(b)
        assert_close(values(moved), side(a, values(a), sites(b), -np.inf))

    for_examples(check, left=ROWS, right=ROWS, padding=PADDING, join=st.sampled_from(JOINS))


def test_a_row_gathered_twice_gets_both_gradients(backend):
    x = line({0: 1, 1: 2, 2: 3})
    grad = mx.grad(lambda f: ops.gather_aligned_features(x.replace(feats=f), [2, -1, 2, 0]).sum())(
        x.feats
    )
    assert grad[:, 0].tolist() == [1, 0, 2]


def test_operators():
    a, b = line({0: 1, 1: 2}), line({1: 10, 2: 20})
    assert on_line(a + b) == {0: 1, 1: 12, 2: 20}
    assert on_line(a - b) == {0: 1, 1: -8, 2: -20}
    assert on_line(a * b) == on_line(a & b) == {1: 20}
    assert on_line(b / a) == on_line(ops.sparse_div(b, a)) == {1: 5}
    assert on_line(ops.sparse_maximum(-a, b, join="left")) == {0: 0, 1: 10}
    assert on_line(1 - 2 * a / 4 + 4 / a) == {0: 4.5, 1: 2}
    wide = line({0: (1, 2)})
    assert (
        (wide * mx.array([2.0, 3])).feats.tolist()
        == (np.array([2.0, 3]) * wide).feats.tolist()
        == [[2, 6]]
    )
    assert (wide.astype(mx.float16) * np.float64(2)).dtype == mx.float16
    with pytest.raises(ValueError, match="one value per channel"):
        a + mx.ones((2, 1))


def test_shared_coordinates_need_no_join():
    a = SparseTensor([[0, 0, 0, 0]] * 2, [[1.0], [2.0]])  # a join would find the repeat
    for y in (a + a, a * a, ops.cat([a, a], join="outer")):
        assert y.same_coords(a)


def test_integer_ops_use_the_same_joins():
    a, b = line({0: 12, 1: 6}).astype(mx.int32), line({1: 2, 2: 5}).astype(mx.int32)
    assert on_line(ops.sparse_and(a, b)) == {1: 2}
    assert on_line(ops.sparse_or(a, b)) == {0: 12, 1: 6, 2: 5}
    assert on_line(ops.sparse_shl(a, b)) == {0: 12, 1: 24}
    assert on_line(ops.sparse_shr(a, b)) == {0: 12, 1: 1}
    big = a.replace(feats=np.array([[2**60 + 1], [3]]))
    assert (big + b).feats[:, 0].tolist() == [2**60 + 1, 5, 5]
    with pytest.raises(ValueError, match="integer features"):
        ops.sparse_and(line({0: 1}), b)
    with pytest.raises(ValueError, match="lhs_fill"):
        ops.sparse_binary(a, b, "add", lhs_fill=0.5)


def test_int32_and_int64_coordinates_join():
    far = SparseTensor(np.array([[0, 2**40, 0, 0], [0, 1, 0, 0]]), [[1.0], [2.0]])
    assert on_line(line({0: 5, 1: 5}) + far) == {0: 5, 1: 7, 2**40: 1}


def test_selections_match_the_dict_model(backend):
    def check(rng, rows, padding):
        x = random_tensor(rng, rows, 2, padding=padding)
        model, order = as_dict(x), rng.permutation(count(x))[: count(x) // 2]
        mask = np.pad(rng.random(count(x)) < 0.5, (0, padding))
        for select, kept in (
            (lambda x: ops.prune(x, order), [sites(x)[i] for i in order]),
            (lambda x: ops.prune_mask(x, mask), [c for c, keep in zip(model, mask) if keep]),
            (
                lambda x: ops.crop(x, min_coord=-1, max_coord=(1, 2, 0)),
                [c for c in model if min(c[1:]) >= -1 and c[1] <= 1 and c[3] <= 0],
            ),
        ):
            assert (sites(select(x)), select(x).batch_size) == (kept, x.batch_size)
            assert_gradient(
                lambda feats, select=select: select(refill(x, feats)).feats,
                lambda feats, kept=kept: side(x, feats, kept, 0.0),
                [x.feats[: count(x)]],
                rng,
            )

    for_examples(check, rows=ROWS, padding=PADDING)


def test_topk_matches_a_stable_sort_in_any_row_order():
    def check(rng, rows, padding, counts, rho):
        x = random_tensor(rng, rows, 2, padding=padding)
        x = x.replace(feats=mx.round(x.feats))  # many ties
        want = []
        for batch, wanted in enumerate(counts):
            ranked = sorted((values(x)[i, 0], i) for i, c in enumerate(sites(x)) if c[0] == batch)
            want += [row for _, row in ranked[len(ranked) - min(int(wanted * rho), len(ranked)) :]]
        assert ops.topk_rows(x, counts, rho=rho).tolist() == want

    counts = st.lists(st.integers(0, 30), min_size=3, max_size=4)
    for_examples(
        check, rows=ROWS, padding=PADDING, counts=counts, rho=st.sampled_from([1.0, 0.5, 1.7])
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "max"])
def test_duplicates_are_reduced_in_first_seen_order(backend, dtype, reduction):
    def check(rng, sizes):
        clouds = [rng.integers(-1, 1, (n, 3)) for n in sizes]
        keys = [(b, *c) for b, cloud in enumerate(clouds) for c in cloud.tolist()]
        rows = oracle.first_seen(keys)
        feats = mx.array(rng.permutation(2 * len(keys)).reshape(-1, 2) / 8 - 9).astype(dtype)

        def function(feats):
            parts = [feats[end - n : end] for n, end in zip(sizes, np.cumsum(sizes).tolist())]
            x = ops.sparse_collate(clouds, parts, duplicate_reduction=reduction)
            assert sites(x) == rows
            assert x.batch_counts == tuple(sum(c[0] == b for c in rows) for b in range(len(sizes)))
            return x.feats

        def reference(feats):
            groups = [feats[[key == c for key in keys]] for c in rows]
            return np.array([getattr(np, reduction)(g, axis=0) for g in groups]).reshape(-1, 2)

        assert_gradient(function, reference, [feats], rng, dtype)

    for_examples(check, 10, sizes=st.lists(st.sampled_from([20, 0, 1]), min_size=1, max_size=4))


def test_repeated_coordinates_are_named_at_the_first_lookup():
    coords, feats = [[0, 0, 0, 0], [0, 0, 0, 0], [0, 1, 0, 0]], [[1.0], [3.0], [5.0]]
    x = SparseTensor(coords, feats)
    for call in (lambda: x + line({0: 1}), lambda: line({0: 1}) * x, lambda: ops.pool3d(x)):
        with pytest.raises(ValueError, match=r"\(0, 0, 0, 0\) is repeated.*duplicate_reduction"):
            call()
    assert on_line(ops.sparse_from_coordinates(coords, feats, duplicate_reduction="mean")) == {
        0: 2,
        1: 5,
    }


def test_dense_round_trip(backend):
    x = random_tensor(np.random.default_rng(0), 30, 2, padding=2)
    dense = ops.to_dense(x, 6, origin=-3)
    want = np.zeros((3, 6, 6, 6, 2))
    for (b, *xyz), row in as_dict(x).items():
        want[(b, *np.add(xyz, 3))] = row
    assert_close(dense, want)
    back = ops.from_dense(dense, origin=-3)
    assert sites(back) == sorted(sites(x))
    assert_close(ops.reindex_sparse(back, x).feats[: count(x)], values(x))
    grad = mx.grad(
        lambda f: ops.from_dense(ops.to_dense(x.replace(feats=f), origin=-3)).feats.sum()
    )(x.feats)
    assert f64(grad).tolist() == [[1, 1]] * count(x) + [[0, 0]] * 2


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: x + line({0: 1}, stride=2), "one stride"),
        (lambda x: x + line({0: (1, 2)}), "equal channels"),
        (lambda x: ops.sparse_add(x, x, join="cross"), "join must be one of"),
        (lambda x: ops.prune(x, [2]), "out of range"),
        (lambda x: ops.prune(x, [0.5]), "integers"),
        (lambda x: ops.prune_mask(x, [True, False, True]), "padding row"),
        (lambda x: ops.prune_mask(x, [1, 0, 0]), "booleans"),
        (lambda x: ops.gather_aligned_features(x, [-2]), "out of range"),
        (lambda x: ops.topk_rows(x, []), "one entry for each"),
        (lambda x: ops.replace_feature(x, mx.ones((2, 1))), "one row per coordinate"),
        (lambda x: ops.cat([]), "at least one"),
        (lambda x: ops.to_dense(x, 1), "needs a grid"),
        (lambda x: ops.to_dense(x, origin=1), "reaches down"),
        (lambda x: ops.to_dense(x, 2000), "over the limit"),
    ],
)
def test_bad_arguments_name_their_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(SparseTensor(line({0: 1, 1: 2, 2: 3}).coords, mx.ones((3, 1)), active_rows=2))


def test_reindexing_keeps_the_empty_batches_of_its_input():
    x = SparseTensor([[0, 0, 0, 0]], mx.ones((1, 1)), batch_counts=[1, 0, 0])
    y = ops.reindex_sparse(x, SparseTensor([[0, 1, 0, 0]], mx.ones((1, 1))))
    assert ops.global_sum_pool(y).shape == (3, 1)
