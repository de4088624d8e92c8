import runpy

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest

import mlx_lattice
from mlx_lattice import extend, nn
from mlx_lattice.extend import RowMap, Segments, Table

from support import ROOT, assert_close, assert_gradient, line, randn, random_tensor, sites

X = mx.ones((3, 2))
PAIRS = Segments([0, 2, 3], [0, 1, 1], 3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: RowMap([0, 3], 3), "rows holds 3"),
        (lambda: RowMap([0.5], 3), "rows must be integers"),
        (lambda: RowMap(mx.ones(2, mx.bfloat16), 3), "rows must be integers"),
        (lambda: RowMap([0, 2**32], 3), "out of range"),
        (lambda: RowMap([0], -1), "sources must be"),
        (lambda: RowMap([0, 0], 3).inverse, "no inverse"),
        (lambda: mx.compile(lambda rows: RowMap(rows, 3))(mx.array([0])), "must be concrete"),
        (lambda: Segments([0, 2, 1, 2], [0, 1], 3), "offsets must rise"),
        (lambda: Segments([0, 1], [0, 1], 3), "offsets must rise"),
        (lambda: Segments([], [], 3), "offsets must rise"),
        (lambda: Segments([0, 1], [-1], 3), "indices holds -1"),
        (lambda: Segments.grouping([0, 5], 2), "keys holds 5"),
        (lambda: Table([0, 1], 3), "2 axes"),
        (lambda: Table([[1, 1]], 3), "reads one row twice"),
        (lambda: Table(np.zeros((0, 2), int), 3), "at least one tap"),
        (lambda: extend.gather_rows(X, [0]), "rows must be a RowMap"),
        (lambda: extend.gather_rows(X, RowMap([0], 2)), "with 2 rows"),
        (lambda: extend.join_rows(X, X[:2], "add"), "one shape"),
        (lambda: extend.segment_sum(X, PAIRS, mx.ones(2)), r"weights must have shape \(3,\)"),
        (lambda: extend.segment_max(X.astype(mx.int32), PAIRS), "must be float32"),
        (lambda: extend.sampled_dot(X, X, PAIRS), "must have shapes"),
        (lambda: extend.gather_gemm(X, mx.ones((4, 2, 2)), Table([[0]], 3)), "1 taps"),
        (lambda: extend.gather_gemm(X, mx.ones((4, 2)), Table([[0]], 3)), r"\(O, K, I\)"),
        (lambda: extend.affine(X, scale=mx.ones(3)), "scale must have shape"),
    ],
)
def test_a_mistake_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_tables_are_copies():
    rows = np.array([2, -1], np.int32)
    row_map, rows[0] = RowMap(rows, 3), 99
    assert extend.gather_rows(mx.arange(3)[:, None], row_map, 7).tolist() == [[2], [7]]


def test_kernels_on_tables_of_a_user_s_own(backend):
    rng, neighbours = np.random.default_rng(0), np.array([[2, -1, 0, 1], [-1, -1, 1, 0]])
    table, twice = Table(neighbours, 3), RowMap([1, 1, -1], 3)

    def ours(x, weight, factors):
        y = extend.gather_gemm(x + extend.gather_rows(x, twice), weight, table)[:3]
        sums = extend.segment_sum(y, PAIRS, factors)
        return extend.sampled_dot(sums, y, PAIRS)

    def dense(x, weight, factors):
        x = np.pad(x + x[[1, 1, 0]] * [[1], [1], [0]], ((0, 1), (0, 0)))
        y = np.einsum("kri,oki->ro", x[neighbours], weight)
        sums = np.array([factors[0] * y[0] + factors[1] * y[1], factors[2] * y[1]])
        return (sums[[0, 0, 1]] * y[[0, 1, 1]]).sum(axis=1)

    assert_gradient(ours, dense, [randn(rng, 3, 2), randn(rng, 5, 2, 2), randn(rng, 3)], rng)


def test_derivative_rules_serve_every_transform():
    def on_the_host(a, b):
        return mx.array(np.array(a) ** 2 * np.array(b))

    function = extend.differentiable(on_the_host, vjp=lambda g, y, a, b: [2 * g * a * b, g * a * a])
    a, b = mx.array([2.0, 3]), mx.array([5.0, 7])
    slope = mx.grad(lambda a: function(a, b).sum())
    assert slope(a).tolist() == [20, 42]
    assert mx.grad(lambda a: slope(a).sum())(a).tolist() == [10, 14]
    assert mx.jvp(function, [a, b], [mx.ones(2), mx.array([1.0, 0])])[1][0].tolist() == [24, 42]
    blocked = extend.differentiable(mx.square, vjp=lambda g, y, a: None)
    assert mx.grad(blocked)(mx.array(3.0)).item() == 0
    rounded = extend.differentiable(mx.round, vjp=lambda g, y, a: g)
    assert mx.vmap(mx.grad(lambda a: (3 * rounded(a)).sum()))(mx.ones((2, 1))).tolist() == [
        [3],
        [3],
    ]
    with pytest.raises(ValueError, match="gradients of shapes"):
        mx.grad(extend.differentiable(mx.sum, vjp=lambda g, y, a: g))(a)


def test_the_example_op_on_every_back_end_and_in_a_summary(backend):
    path = ROOT / "examples/custom_op.py"
    example, rng = runpy.run_path(str(path)), np.random.default_rng(0)
    assert len(path.read_text().splitlines()) < 40
    x = random_tensor(rng, 40, 3, padding=2)
    coords = np.array(sites(x))
    near = (np.abs(coords[:, None] - coords).max(axis=2) <= 1) & (
        coords[:, None, 0] == coords[:, 0]
    )

    def dense(feats, logits):
        share = 1 / (1 + np.exp(-logits))
        return (1 - share) * feats + share * (near @ feats) / near.sum(axis=1, keepdims=True)

    def ours(feats, logits):
        return example["convex_blur"](x.with_values(feats), logits).values

    assert_gradient(ours, dense, [x.values, randn(rng, 3)], rng)
    model = mlx.nn.Sequential(nn.ReLU(), example["ConvexBlur"](3))
    blur = mlx_lattice.summary(model, x).layers[1]
    assert (blur.name, blur.op, blur.parameters) == ("layers.1 (ConvexBlur)", "convex_blur", 3)


def test_an_op_may_state_its_own_cost_and_a_summary_leaves_no_trace():
    class Mix(mlx.nn.Module):
        def __call__(self, x):
            y = x.with_values(x.values @ mx.ones((1, 4)))
            extend.emit(extend.Opaque("mix", extend.Value(y.values), pairs=2, in_channels=1))
            return y

    call, x = vars(Mix)["__call__"], line({0: 1, 1: 2})
    assert mlx_lattice.summary(Mix(), x).flops == 16
    assert vars(Mix)["__call__"] is call
    assert_close(Mix()(x).feats, [[1] * 4, [2] * 4])
