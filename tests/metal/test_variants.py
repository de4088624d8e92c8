"""Every variant of the convolution kernels against NumPy, under the bounds and race checks."""

from itertools import chain

import mlx.core as mx
import numpy as np
import pytest

import mlx_lattice
from mlx_lattice import SparseTensor, kernels, nn, ops, quantize_weight
from mlx_lattice.core.quantized import filters_of, weight_by_tap
from mlx_lattice.extend import KernelSpec, link_down
from mlx_lattice.kernels import Epilogue, Table, int32
from mlx_lattice.kernels.backends import plans
from mlx_lattice.kernels.backends.metal import pieces

import emulator
from support import assert_close, f64, randn, random_tensor
from support.metal import TILED

pytestmark = [
    pytest.mark.metal,
    pytest.mark.skipif(not (mx.metal.is_available() or emulator.clang()), reason="needs clang 19"),
]

# Inputs, outputs, groups, taps. 35 taps need two words of a mask.
SHAPES = [(3, 24, 1, 35), (24, 100, 1, 4), (100, 3, 1, 2), (24, 6, 2, 3), (48, 80, 2, 3)]


def random_table(rng, taps, rows=77, sources=90):
    present = rng.random((taps, rows)) < rng.random((taps, 1))
    present[:, 5], present[-1] = False, False
    picks = np.stack([rng.permutation(sources)[:rows] for _ in range(taps)])
    return Table(int32(np.where(present, picks, -1)), sources)


def gathered(x, table):
    return np.concatenate([f64(x), np.zeros((1, x.shape[1]))])[table.host()]


def full(weight, groups):
    """(O, K, I), with zeros between the groups."""
    own = np.repeat(np.eye(groups), len(weight) // groups, axis=0)
    return (own[:, None, :, None] * f64(weight)[:, :, None]).reshape(*weight.shape[:2], -1)


def run(name, kernel, *operands):
    (variant,) = (v for v in kernels.candidates(kernel, *operands) if v.name == name)
    return kernels.runner(variant)(*operands)


@pytest.mark.parametrize(
    ("name", "inputs", "outputs", "groups", "taps"),
    [(n, *s) for n in (*TILED, "gather_mm") for s in SHAPES if n != "gather_mm" or s[2] == 1],
)
def test_forward_and_input_gradient(name, dtype, inputs, outputs, groups, taps):
    rng = np.random.default_rng(0)
    table = random_table(rng, taps)
    x, skip = randn(rng, 90, inputs, dtype=dtype), randn(rng, 77, outputs, dtype=dtype)
    weight = randn(rng, outputs, taps, inputs // groups, dtype=dtype)
    bias, mean, scale, shift = randn(rng, 4, outputs)
    var = mx.array(rng.uniform(0.5, 2, outputs).astype(np.float32))
    sums = np.einsum("kri,oki->ro", gathered(x, table), full(weight, groups)) + f64(bias)
    if taps == 4:
        got = run(name, "gather_gemm", x, weight, table, groups, Epilogue(bias), False)
        assert_close(got, sums, dtype)
    else:
        after = Epilogue(bias, mean, var, scale, shift, skip, 0.1, True)
        want = (sums - f64(mean)) / np.sqrt(f64(var) + 0.1) * f64(scale) + f64(shift) + f64(skip)
        got = run(name, "gather_gemm", x, weight, table, groups, after, False)
        assert_close(got, np.maximum(want, 0), dtype)
    want = np.zeros((91, inputs))
    np.add.at(want, table.host(), np.einsum("ro,oki->kri", f64(skip), full(weight, groups)))
    got = run(name, "gather_gemm", skip, weight, table, groups, Epilogue(), True)
    assert_close(got, want[:90], dtype)


@pytest.mark.parametrize(
    ("name", "inputs", "outputs", "groups", "taps"),
    [
        (name, *shape)
        for name in ("direct", "staged", "segmented_mm")
        for shape in (*SHAPES, (5, 9, 1, 0), (40, 24, 1, 2))
        if name != "segmented_mm" or shape[2] == 1
    ],
)
def test_weight_gradient(name, dtype, inputs, outputs, groups, taps):
    rng = np.random.default_rng(0)
    table = random_table(rng, taps) if taps else random_table(rng, 4, 2100, 2200)
    assert (plans.gemm_parts(table).taps.size > table.taps) == (taps == 0)
    x = randn(rng, table.sources, inputs, dtype=dtype)
    grad = randn(rng, table.outputs, outputs, dtype=dtype)
    by_group = gathered(x, table).reshape(table.taps, -1, groups, inputs // groups)
    want = np.einsum("krgi,rgo->goki", by_group, f64(grad).reshape(len(grad), groups, -1))
    got = run(name, "gather_outer", x, grad, table, groups)
    assert_close(got, want.reshape(outputs, table.taps, -1))  # float32 whatever the features


@pytest.mark.parametrize("name", ["direct", "fine"])
@pytest.mark.parametrize(("inputs", "outputs", "bits"), [(100, 3, 4), (24, 24, 8), (40, 8, 4)])
def test_packed_weights_are_read_in_place(monkeypatch, name, dtype, inputs, outputs, bits):
    rng = np.random.default_rng(0)
    table, x = random_table(rng, 3), randn(rng, 90, inputs, dtype=dtype)
    packed = quantize_weight(randn(rng, 3, inputs, outputs), bits=bits)
    want = np.einsum("kri,oki->ro", gathered(x, table), f64(weight_by_tap(packed)))
    monkeypatch.delattr(kernels.PackedWeight, "unpacked")
    got = run(name, "gather_gemm", x, filters_of(packed), table, 1, Epilogue(), False)
    assert_close(got, want, dtype)


@pytest.mark.parametrize("name", TILED)
def test_sums_are_float32(name):
    x = mx.array([2048.0] + [1.0] * 62 + [-2048.0], mx.float16)[None]
    table, weight = Table(int32(np.zeros((2, 1))), 1), mx.ones((24, 2, 64), mx.float16)
    assert set(run(name, "gather_gemm", x, weight, table, 1, Epilogue(), False)[0].tolist()) == {
        124
    }


@pytest.mark.parametrize("name", ["fine", "staged", "gather_mm", "matmul"])
@pytest.mark.parametrize("is_symmetric", [False, True])
def test_a_product_in_pieces_is_the_whole(monkeypatch, name, is_symmetric):
    rng = np.random.default_rng(0)
    table = random_table(rng, 3)
    if is_symmetric:
        table = link_down(random_tensor(rng, 70, 1).coordinates, KernelSpec((3, 1, 1))).table
    table = Table.identity(77) if name == "matmul" else table
    x, grad = randn(rng, table.sources, 3), randn(rng, table.outputs, 24)
    weight, after = randn(rng, 24, table.taps, 3), Epilogue(grad[0], residual=grad, relu=True)
    outer = {"fine": "direct", "gather_mm": "segmented_mm"}.get(name, name)

    def products():
        return [
            run(name, "gather_gemm", x, weight, table, 1, after, False),
            run(name, "gather_gemm", grad, weight, table, 1, Epilogue(), True),
            run(outer, "gather_outer", x, grad, table, 1),
        ]

    wanted = products()
    monkeypatch.setattr(pieces, "MOST_MULTIPLY_ADDS", 33 * 3 * 24)
    assert len(pieces.by_pairs(table, pieces.most_pairs(3 * 24))) > 1
    for got, want in zip(products(), wanted):
        assert_close(got, f64(want))


def test_attention_in_pieces_is_the_whole(monkeypatch, launches):
    rng = np.random.default_rng(0)
    x = random_tensor(rng, 70, 1)
    groups, rows = ops.patch_groups(x, 40, "z"), len(x.coordinates)
    arrays = [*(randn(rng, rows, 2, 8) for _ in "qkv"), randn(rng, 3, 9, 2)]

    def attend(q, k, v, bias):
        mx.random.seed(0)
        options = {"cells": x.coords[:, 1:], "position_bias": bias, "dropout": 0.2}
        return ops.segment_attention(q, k, v, groups, **options)

    results = []
    work = lambda: results.append([*chain(*mx.vjp(attend, arrays, arrays[:1]))])  # noqa: E731
    whole = launches(work)
    monkeypatch.setattr(pieces, "MOST_MULTIPLY_ADDS", 50_000)
    assert len(launches(work)) >= len(whole) + 3
    for got, want in zip(results[-1], results[0]):
        assert_close(got, f64(want))


def test_a_wide_weight_gradient_has_one_part_a_tap():
    table = Table(np.tile(np.arange(20_000), (27, 1)), 20_000)
    assert plans.gemm_parts(table, 256).taps.size == 27
    assert plans.gemm_parts(table, 1).taps.size > 200


@pytest.fixture
def launches(monkeypatch):
    """The names of our launches, apart from those of first-use checks."""
    names, real = [], mx.fast.metal_kernel

    def watched(**definition):
        kernel = real(**definition)
        return lambda **options: (names.append(definition["name"]), kernel(**options))[1]

    def of(work):
        with mlx_lattice.use_backend("metal"):
            work()
            names.clear()
            work()
        return [name.removeprefix("lattice_").rstrip("_0123456789") for name in names]

    from mlx_lattice.kernels.backends.metal import launch

    monkeypatch.setattr(mx.fast, "metal_kernel", watched)
    launch.compiled.cache_clear()
    yield of
    launch.compiled.cache_clear()


def test_a_block_in_evaluation_mode_is_one_launch(launches):
    x, block = random_tensor(np.random.default_rng(0), 50, 8), nn.ResidualBlock(8, 8).eval()
    assert launches(lambda: block(x)) == ["gemm_direct"] * 2


def test_batch_norm_takes_two_launches_each_way(launches):
    x, norm = random_tensor(np.random.default_rng(0), 50, 8), nn.BatchNorm(8)
    step = mx.grad(lambda feats: norm(x.replace(feats=feats), relu=True).feats.sum())
    wanted = ["channel_sums", "normalize", "channel_sums", "normalize_gradient"]
    assert launches(lambda: step(x.feats)) == wanted


def test_linear_layers_use_mlx_s_products_with_no_table_or_unpacked_weight(launches, monkeypatch):
    x = random_tensor(np.random.default_rng(0), 50, 40)
    layers = [nn.Linear(40, 8, bias=False), nn.SubmConv3d(40, 8, kernel_size=1, bias=False)]
    packed = [layer.to_quantized() for layer in layers]
    wanted = [layer(x).feats for layer in packed]
    with mlx_lattice.use_backend("metal"):
        for layer, want in zip(packed, wanted):
            assert_close(layer(x).feats, want)
    monkeypatch.delattr(kernels.PackedWeight, "unpacked")
    monkeypatch.delattr(Table, "host")
    weight_gradient = mx.grad(lambda weight: ops.linear(x, weight).feats.sum())
    work = lambda: ([layer(x) for layer in layers + packed], weight_gradient(layers[0].weight))  # noqa: E731
    monkeypatch.setattr(kernels.backends.metal.checked, "compare", lambda *variants: None)
    monkeypatch.setattr(kernels.backends.metal.checked, "_passed", set())
    assert launches(work) == []


@pytest.mark.parametrize(
    ("rows", "channels", "name"),
    [
        (20000, 24, "direct"),
        (9000, 128, "staged"),
        (1500, 48, "tall"),
        (700, 48, "split"),
        (300, 64, "fine"),
    ],
)
def test_the_fixed_rule_fills_the_gpu(rows, channels, name):
    table = Table(np.tile(np.arange(rows), (27, 1)), rows)
    x, weight = mx.zeros((rows, channels)), mx.zeros((channels, 27, channels))
    assert kernels.candidates("gather_gemm", x, weight, table, 1, Epilogue(), False)[0].name == name


@pytest.mark.parametrize("rows", [0, 1, 700, 60_000])
def test_plans_equal_numpy_s(rows):
    table = random_table(np.random.default_rng(0), 35, rows + 6, rows + 9)
    table = Table(int32(table.host()[:, :rows]), rows + 9)
    present, (order, masks) = table.host() >= 0, map(np.asarray, plans.fragments(table))
    assert sorted(order[:rows]) == list(range(rows))
    assert (order[rows:] == -1).all()
    padded = np.concatenate([present, np.zeros((35, 1), bool)], axis=1)[:, order]
    bits = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")[:, :35]
    assert (bits == padded.reshape(35, -1, 8).any(axis=2).T).all()
    assert (np.asarray(plans.pair_rows(table)) == np.nonzero(present)[1]).all()


def test_statistics_survive_an_outlier_in_a_sampled_row():
    values = np.random.default_rng(0).normal(1000, 1, (7000, 1)).astype(np.float32)
    values[3500] = 1e6
    norm = nn.BatchNorm(1, momentum=1.0)
    with mlx_lattice.use_backend("metal"):
        norm(SparseTensor(np.argwhere(np.ones((1, 7000, 1, 1))), values))
    assert norm.running_var.item() == pytest.approx(values.astype(float).var(), rel=1e-5)


@pytest.mark.parametrize("quantized", [False, True])
def test_a_one_tap_block_sums_beyond_float16_before_its_norm(quantized):
    conv = nn.SubmConv3d(32, 2, kernel_size=1, bias=False)
    conv.weight = mx.full(conv.weight.shape, 50.0)
    block = nn.ConvBlock(conv.to_quantized() if quantized else conv).eval()
    block.norm.running_var = mx.full(2, 1e8)
    with mlx_lattice.use_backend("metal"):
        y = block(SparseTensor([[0, 0, 0, 0]], mx.full((1, 32), 200, mx.float16)))
    assert_close(y.values, np.full((1, 2), 32), mx.float16)
