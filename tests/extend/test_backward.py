import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import extend, ops
from mlx_lattice.extend import AttentionGroups, Coordinates, RowMap, Segments, Table

from support import assert_close, f64, randn

RNG = np.random.default_rng(0)
X, B, G, W = randn(RNG, 5, 4), randn(RNG, 3, 4), randn(RNG, 3, 4), randn(RNG, 4, 2, 4)
TABLE, ROWS = Table([[0, -1, 4], [2, 1, 0]], 5), RowMap([4, -1, 4], 5)
SEGMENTS, FACTORS = Segments([0, 3, 3, 5], [0, 4, 2, 2, 1], 5), randn(RNG, 5)


def taken(x, rows):
    return mx.concatenate([x, mx.zeros((1, 4))])[rows]


def summed(terms):
    return mx.stack([terms[:3].sum(0), mx.zeros(4), terms[3:].sum(0)])


def normalized(x, scale, shift):
    return (x - x.mean(0)) * mx.rsqrt(x.var(0) + 1e-5) * scale + shift


# A function in MLX's own ops, its operands, and its gradients for a result's gradient g.
CASES = {
    "gather_gemm": (
        lambda x, w, b: mx.einsum("kri,oki->ro", taken(x, TABLE.neighbours), w) + b,
        [X, W, B[0]],
        lambda g: extend.gather_gemm_backward(g, X, W, TABLE),
    ),
    "gather_rows": (
        lambda x: taken(x, ROWS.rows),
        [X],
        lambda g: [extend.gather_rows_backward(g, ROWS)],
    ),
    "join_rows": (
        lambda x, b: taken(x, ROWS.rows) * b,
        [X, B],
        lambda g: extend.join_rows_backward(g, X, B, "mul", (ROWS, None)),
    ),
    "segment_sum": (
        lambda x: summed(x[SEGMENTS.indices] * FACTORS[:, None]),
        [X],
        lambda g: [extend.segment_sum_backward(g, SEGMENTS, FACTORS)],
    ),
    "segment_mean": (
        lambda x: summed(x[SEGMENTS.indices]) / mx.array([[3], [1], [2]]),
        [X],
        lambda g: [extend.segment_mean_backward(g, SEGMENTS)],
    ),
    "segment_max": (
        lambda x: mx.stack([x[::2].max(0), mx.zeros(4), x[1:3].max(0)]),
        [X],
        lambda g: [
            extend.segment_max_backward(g, extend.segment_max_with_rows(X, SEGMENTS)[1], SEGMENTS)
        ],
    ),
    "sampled_dot": (
        lambda a, b: (a[mx.array([0, 0, 0, 2, 2])] * b[SEGMENTS.indices]).sum(1),
        [B, X],
        lambda g: extend.sampled_dot_backward(g, B, X, SEGMENTS),
    ),
    "affine": (
        lambda x, centre, scale, shift: mx.maximum((x - centre) * scale + shift, 0),
        [X, *B],
        lambda g: extend.affine_backward(g, X, B[0], B[1], (X - B[0]) * B[1] + B[2]),
    ),
    "normalize": (
        normalized,
        [X, B[0], B[1]],
        lambda g: extend.normalize_backward(g, X, B[0], extend.normalize(X, B[0], B[1])[1]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_backward_gives_the_gradients_of_mlx_s_own_ops(backend, name):
    function, operands, backward = CASES[name]
    grad = randn(np.random.default_rng(1), *function(*operands).shape)
    for got, want in zip(backward(grad), mx.vjp(function, operands, [grad])[1], strict=True):
        assert_close(got, f64(want))
    with pytest.raises(ValueError, match="grad must have shape"):
        backward(grad[1:])


def test_the_rows_of_a_maximum_are_the_first_of_equal_ones(backend):
    x = mx.array([[1.0, 7], [5, 0], [5, 2], [9, 9], [3, 7]])
    values, rows = extend.segment_max_with_rows(x, SEGMENTS)
    assert (values.tolist(), rows.tolist()) == (
        [[5, 7], [0, 0], [5, 2]],
        [[2, 0], [-1, -1], [2, 2]],
    )


def test_a_seed_fixes_attentions_dropout_for_its_backward(backend):
    q, k, v, grad = randn(np.random.default_rng(0), 4, 9, 2, 8)
    groups, options = AttentionGroups(Segments([0, 4, 9], range(9), 9)), {"dropout": 0.5, "seed": 7}
    results = extend.attention(q, k, v, groups, **options)
    (want,), wanted = mx.vjp(
        lambda *a: ops.segment_attention(*a, groups, **options), [q, k, v], [grad]
    )
    got = extend.attention_backward(grad, q, k, v, results, groups, **options)
    for own, theirs in zip((results[0], *got), (want, *wanted), strict=True):
        assert_close(own, f64(theirs))
    assert not mx.allclose(want, extend.attention(q, k, v, groups, dropout=0.5, seed=8)[0])
    with pytest.raises(ValueError, match="same seed"):
        extend.attention_backward(grad, q, k, v, results, groups, dropout=0.5)


def test_repeated_rows_merge_in_first_seen_order():
    distinct, places = Coordinates.merged([[0, 5], [0, -1], [0, 5], [1, 5]], dimension=1)
    assert (distinct.rows.tolist(), places.rows.tolist()) == (
        [[0, 5], [0, -1], [1, 5]],
        [0, 1, 0, 2],
    )
