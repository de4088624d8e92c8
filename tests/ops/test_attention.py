from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest

import mlx_lattice
from mlx_lattice import ops
from mlx_lattice.extend import AttentionGroups, Segments

from support import assert_close, assert_gradient, f64, python, randn
from support.transformer import attention


def ranges(offsets, rows=None):
    return [np.arange(*ends) if rows is None else rows[slice(*ends)] for ends in pairwise(offsets)]


def check(rng, lengths, heads, size, dtype=mx.float32):
    offsets = np.cumsum([0, *lengths])
    arrays = [randn(rng, offsets[-1], heads, size, dtype=dtype) for _ in range(3)]
    assert_gradient(
        lambda *qkv: ops.segment_attention(*qkv, offsets),
        lambda *qkv: attention(*qkv, zip(ranges(offsets), ranges(offsets))),
        arrays,
        rng,
        dtype,
    )


def test_segments_of_any_length_match_the_oracle(backend, dtype):
    check(np.random.default_rng(0), [0, 1, 70, 0, 17, 33, 0], 2, 16, dtype)


@pytest.mark.parametrize("size", [1, 4, 13, 24, 40, 64, 90, 128, 136])
def test_every_head_size_matches_the_oracle(backend, size):
    check(np.random.default_rng(size), [19, 35], 2, size)


def test_a_long_segment_matches_the_oracle(lazy_backend):
    check(np.random.default_rng(0), [3, 1100], 1, 8)


@pytest.mark.parametrize(("lengths", "heads"), [([], 2), ([0, 0], 2), ([3], 0)])
def test_nothing_to_attend_to_gives_an_empty_result(backend, lengths, heads):
    check(np.random.default_rng(0), lengths, heads, 8)


def test_cross_attention_through_indices_with_a_position_bias(backend, dtype):
    rng = np.random.default_rng(1)
    rows, offsets = rng.permutation(60)[:50], [0, 37, 37, 40, 50]
    key_rows, key_offsets = rng.integers(0, 25, 80), [0, 70, 75, 75, 80]
    cells = rng.integers(-4, 4, (60, 3)) + 2**40, rng.integers(-4, 4, (30, 3)) + 2**40
    arrays = [randn(rng, n, 3, size, dtype=dtype) for n, size in ((60, 8), (30, 8), (30, 5))]
    groups = list(zip(ranges(offsets, rows), ranges(key_offsets, key_rows)))
    options = {"key_offsets": key_offsets, "rows": rows, "key_rows": key_rows, "cells": cells}
    assert_gradient(
        lambda q, k, v, table: ops.segment_attention(
            q, k, v, offsets, scale=0.4, position_bias=table, **options
        ),
        lambda q, k, v, table: attention(q, k, v, groups, 0.4, table, cells),
        [*arrays, randn(rng, 3, 5, 3)],
        rng,
        dtype,
    )


def test_views_are_read_through_their_strides(backend):
    rng = np.random.default_rng(0)
    q, k = randn(rng, 8, 2, 20).transpose(2, 1, 0), randn(rng, 20, 6, 8)[::-1, 2:4]
    v = mx.broadcast_to(randn(rng, 20, 1, 8), q.shape)
    want = attention(f64(q), f64(k), f64(v), [(np.arange(20),) * 2])
    assert_close(ops.segment_attention(q, k, v, [0, 20]), want)


def test_huge_scores_do_not_overflow(backend):
    rng = np.random.default_rng(0)
    q, v = 300 * mx.eye(16)[:, None], randn(rng, 16, 1, 16)
    (out,), (by_v,) = mx.vjp(lambda v: ops.segment_attention(q, q, v, [0, 16]), [v], [v])
    assert_close(out, v)
    assert_close(by_v, v)


def test_nan_stays_in_its_segment(backend):
    x = np.ones((12, 1, 4), np.float32)
    x[4] = np.nan
    (out,), (grad,) = mx.vjp(
        lambda x: ops.segment_attention(x, x, x, [0, 3, 6, 12]), [mx.array(x)], [mx.ones(x.shape)]
    )
    for result in (out, grad):
        assert np.isnan(f64(result)).any(axis=(1, 2)).tolist() == [3 <= i < 6 for i in range(12)]


def test_dropout_is_the_same_on_every_back_end_and_in_the_gradient(backend):
    rng = np.random.default_rng(0)
    q, k, cotangent = (randn(rng, 40, 2, 40) for _ in range(3))
    v = mx.broadcast_to(mx.eye(40)[:, None], q.shape)  # so that the result is the weights

    def run():
        mx.random.seed(3)
        return mx.vjp(
            lambda *x: ops.segment_attention(*x, [0, 40], dropout=0.25), [q, k, v], [cotangent]
        )

    (weights,), grads = run()
    kept = f64(weights) > 0
    assert abs(kept.mean() - 0.75) < 0.03

    def written_out(q, k, v):
        full = mx.softmax(mx.einsum("qhc,khc->qhk", q, k) / 40**0.5, axis=2)
        return mx.einsum("qhk,khc->qhc", full * mx.array(kept) / 0.75, v)

    (want,), wanted = mx.vjp(written_out, [q, k, v], [cotangent])
    with mlx_lattice.use_backend("portable"):
        other = run()[0][0]
    for pair in zip([weights, other, *grads], [want, want, *wanted]):
        assert_close(*pair)


def test_transforms_nest(lazy_backend):
    rng = np.random.default_rng(0)
    x, tangent = randn(rng, 9, 2, 4), randn(rng, 9, 2, 4)

    def ours(x):
        return ops.segment_attention(x, 2 * x, x * x, [0, 9])

    def written_out(x):
        return mx.einsum("qhk,khc->qhc", mx.softmax(mx.einsum("qhc,khc->qhk", x, x), axis=2), x * x)

    def slope(f):
        return mx.grad(lambda x: (f(x) ** 2).sum())

    for transform in (
        lambda f: mx.jvp(f, [x], [tangent])[1][0],
        lambda f: slope(slope(f))(x),
        lambda f: mx.jvp(slope(f), [x], [tangent])[1][0],
        lambda f: mx.vmap(slope(f))(mx.stack([x, tangent])),
        lambda f: mx.compile(slope(f))(x),
        lambda f: slope(mx.checkpoint(f))(x),
    ):
        assert_close(transform(ours), transform(written_out))


@pytest.mark.native
def test_results_repeat_bit_for_bit_at_any_thread_count():
    arrays, results = [randn(np.random.default_rng(i), 1300, 1, 16) for i in range(3)], []
    before = mlx_lattice.backend_info()["threads"]
    for threads in (1, 3, before):
        mlx_lattice.set_num_threads(threads)
        with mlx_lattice.use_backend("native"):
            out, grads = mx.vjp(lambda *x: ops.segment_attention(*x, [0, 1300]), arrays, arrays[:1])
        results.append(np.array(mx.stack([*out, *grads])))
    assert np.array_equal(results[0], results[1])


@pytest.mark.parametrize(
    ("name", "rows"), [pytest.param("native", 16000, marks=pytest.mark.native), ("portable", 7000)]
)
def test_no_matrix_of_rows_by_keys_is_stored(name, rows):
    result = python(f"""
import mlx.core as mx, mlx_lattice
x = mx.random.normal(({rows}, 1, 4))
with mlx_lattice.use_backend({name!r}):
    attend = lambda x: mlx_lattice.ops.segment_attention(x, x, x, [0, {rows}]).sum()
    mx.eval(mx.value_and_grad(attend)(x))
print(mx.get_peak_memory())""")
    assert int(result.stdout) < rows * rows, result.stderr  # a quarter of one such matrix


X = mx.ones((4, 2, 8))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X[0], X, X, [0, 4]), {}, r"q must be floats of shape \(rows, heads"),
        ((X, X[:, :1], X, [0, 4]), {}, "must agree in heads"),
        ((X, X, X, [0, 3]), {}, "must rise from 0 to the number of rows, 4"),
        ((X, X, X, [0, 3, 2, 4]), {}, "must rise"),
        ((X, X, X, [0.0, 4.0]), {}, "vector of integers"),
        ((X, X, X, [0, 4]), {"key_offsets": [0, 2, 4]}, "equally many segments"),
        ((X, X, X, [0, 2]), {"rows": [1, 1]}, "row 1 is a query twice"),
        ((X, X, X, [0, 2]), {"rows": [1, 4]}, "out of range"),
        ((X, X, X, [0, 4]), {"scale": float("nan")}, "finite"),
        ((X, X, X, [0, 4]), {"dropout": 1}, "below 1"),
        ((X, X, X, [0, 4]), {"position_bias": mx.ones((3, 5, 2))}, "needs cells"),
        ((X, X, X, AttentionGroups(Segments([0, 1], [0], 9))), {}, r"groups are of \(9, 9\) rows"),
    ],
)
def test_bad_arguments_are_named(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        ops.segment_attention(*arguments, **options)


def test_rotary_encoding_turns_pairs_and_keeps_only_differences(lazy_backend):
    rng = np.random.default_rng(0)
    x, cells = randn(rng, 7, 2, 14), rng.integers(-50, 50, (7, 3))
    angles = np.column_stack(
        [cells[:, axis] * rate for axis in range(3) for rate in (1, 0.01)] + [np.zeros(7)]
    )
    assert_gradient(
        lambda x: ops.rotary_encoding(x, cells),
        lambda x: (x.view(complex) * np.exp(1j * angles)[:, None]).view(float),
        [x],
        rng,
    )
    near, far = (f64(ops.rotary_encoding(x, cells + shift)) for shift in (0, 10**8))
    assert_close(*(np.einsum("qhc,khc->qhk", y, y) for y in (near, far)))
