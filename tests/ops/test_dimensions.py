"""One, two and four dimensions, against dense float64 grids."""

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest

from mlx_lattice import SparseTensor, interop, models, nn, ops

from support import as_dict, assert_close, assert_gradient, f64, oracle, randn, sites, values

pytestmark = pytest.mark.parametrize("dimension", [1, 2, 4])


def tensor(rng, dimension, channels=3, dtype=mx.float32, stride=1):
    extent = {1: 15, 2: 4, 4: 2}[dimension]
    drawn = np.column_stack(
        [rng.choice([0, 2], 45), rng.integers(-extent, extent, (45, dimension))]
    )
    coords = rng.permutation(np.unique(drawn, axis=0))
    feats = randn(rng, len(coords), channels, dtype=dtype)
    return SparseTensor(coords, feats, stride, dimension=dimension)


@pytest.mark.parametrize("kind", ["lattice", "torch", "subm", "transpose", "target"])
def test_convolution(backend, dtype, dimension, kind):
    rng = np.random.default_rng(0)
    x, up = tensor(rng, dimension, dtype=dtype, stride=2), kind in ("transpose", "target")
    k, s, p, d = (a[:dimension] for a in ((3, 2, 1, 3), (2, 1, 2, 1), (1, 0, 0, 1), (1, 2, 1, 1)))
    options = {"stride": s, "padding": p, "dilation": d}
    if kind == "subm":
        k, s, p, op, options = (3, 1, 3, 3)[:dimension], 1, 0, ops.subm_conv, {"dilation": d}
    elif up:
        op = ops.conv_transpose
    else:
        op, options["convention"] = ops.conv, kind
    taps, rows = oracle.offsets(k, p, d, kind in ("lattice", "subm")), sites(x)
    if kind == "target":
        options["coordinates"] = tensor(rng, dimension, stride=[2 // step for step in s])
        out = sites(options["coordinates"])
    elif kind in ("torch", "transpose"):
        out = (oracle.grow_rows if up else oracle.torch_rows)(rows, s, taps)
    else:
        out = oracle.down_rows(rows, s)
    weight, bias = randn(rng, 5, *k, 3, dtype=dtype), randn(rng, 5)
    assert sites(op(x, weight, **options)) == out
    assert_gradient(
        lambda feats, weight, bias: op(x.with_values(feats), weight, bias, **options).feats,
        lambda feats, weight, bias: oracle.dense_conv(rows, feats, out, weight, s, taps, up) + bias,
        [x.feats, weight, bias],
        rng,
        dtype,
    )


@pytest.mark.parametrize(("mode", "reduce"), [("sum", np.sum), ("max", np.max), ("avg", np.mean)])
def test_pooling(backend, dimension, mode, reduce):
    rng = np.random.default_rng(0)
    x, layer = tensor(rng, dimension), nn.Pool(mode=mode, kernel_size=3, dimension=dimension)
    out = oracle.down_rows(sites(x), 2)
    edges = oracle.edges(sites(x), out, 2, oracle.offsets((3,) * dimension, 0, 1, True), False)
    windows = [[source for row, _, source in edges if row == i] for i in range(len(out))]
    assert sites(layer(x)) == out
    assert_gradient(
        lambda feats: layer(x.with_values(feats)).feats,
        lambda feats: np.array([reduce(feats[rows], axis=0) for rows in windows]),
        [x.feats],
        rng,
    )


def test_points_and_dense_grids(backend, dimension):
    rng = np.random.default_rng(0)
    points, feats = rng.uniform(0, 2, (60, dimension)), rng.normal(size=(60, 2))
    size = [1, 0.5, 1, 0.7][:dimension]
    x, cells = (
        ops.voxelize(points, feats, size, reduction="sum", dimension=dimension),
        points // size,
    )
    want = np.zeros((1, *(cells.max(axis=0).astype(int) + 1), 2))
    np.add.at(want[0], tuple(cells.astype(int).T), feats)
    assert_close(ops.to_dense(x), want)
    assert sorted(sites(ops.from_dense(want, dimension=dimension))) == sorted(sites(x))
    assigned = ops.sparse_quantize(points, size, dimension=dimension)
    back = ops.voxels_to_points(
        ops.voxelize_with_quantization(assigned, feats, reduction="sum"), assigned
    )
    assert_close(back, want[0][tuple(cells.astype(int).T)])
    ramp = np.argwhere(np.ones((1, *[3] * dimension)))
    grid = SparseTensor(ramp, ramp[:, 1:].astype(np.float32), dimension=dimension)
    assert_close(ops.devoxelize(points, grid, convention="lattice"), points)


def test_joins_selection_search_and_norms(backend, dimension):
    rng = np.random.default_rng(0)
    a, b = tensor(rng, dimension), tensor(rng, dimension)
    left, right = as_dict(a), as_dict(b)
    rows = oracle.join_rows(left, right, "outer")
    assert sites(a + b) == rows
    assert_close(values(a + b), [left.get(c, 0) + right.get(c, 0) for c in rows])
    kept = ops.crop(a, min_coord=0, max_coord=[1] * dimension)
    assert sites(kept) == [c for c in left if set(c[1:]) <= {0, 1}]
    first = values(a)[[c[0] == 0 for c in left]]
    assert_close(
        ops.instance_norm(a).decomposed_features[0],
        (first - first.mean(0)) / np.sqrt(first.var(0) + 1e-5),
    )
    again = ops.sparse_collate(a.decomposed_coordinates, a.decomposed_features, dimension=dimension)
    assert sorted(sites(again)) == sorted(left)
    nearest = [
        min(sum((p - q) ** 2 for p, q in zip(c, o)) for o in left if o[0] == c[0]) for c in right
    ]
    assert ops.knn_relation(a, b, k=1).distances.tolist() == nearest


def test_a_unet_and_its_quantized_form(dimension):
    x = tensor(np.random.default_rng(0), dimension)
    model = models.MinkUNet(3, 2, (4, 6), dimension=dimension).eval()
    want = model(x)
    mlx.nn.quantize(model, bits=8)
    assert (want.same_coords(x), model.stem.conv.weight.dtype) == (True, mx.uint32)
    assert np.abs(values(model(x)) - values(want)).max() < 0.01


def test_minkowski_weights_run_the_first_axis_fastest(dimension):
    size = (3, 1, 5, 3)[:dimension]
    model = mlx.nn.Sequential(nn.SubmConv(1, 1, kernel_size=size, bias=False, dimension=dimension))
    taps = np.arange(np.prod(size), dtype=np.float32)
    interop.load_state_dict(model, {"0.kernel": taps[:, None, None]}, "minkowski")
    assert (f64(model.layers[0].weight).ravel("F") == taps).all()


def test_a_wrong_dimension_is_named(dimension):
    rng = np.random.default_rng(0)
    x, solid = tensor(rng, dimension), SparseTensor([[0, 0, 0, 0]], np.ones((1, 3)))
    for call, cause in (
        (lambda: SparseTensor(x.coords, x.feats), r"must have shape \(N, 4\)"),
        (lambda: SparseTensor(x.coords, x.feats, dimension=5), "dimension must be from 1 to 4"),
        (lambda: nn.SubmConv3d(3, 3)(x), f"dimension 3, but the coordinates have {dimension}"),
        (lambda: ops.max_pool3d(x), "dimension 3"),
        (lambda: ops.conv(x, mx.ones((1, 3, 3, 3, 3))), "weight must be floats of shape"),
        (lambda: ops.pool(x, stride=(2, 2, 2)), "stride must be an int or"),
        (lambda: ops.conv(x, mx.ones((1, 3)), coordinates=solid), "dimension"),
        (lambda: x + solid, "one dimension"),
    ):
        with pytest.raises(ValueError, match=cause):
            call()
