from itertools import product

import mlx.core as mx
import numpy as np
import pytest
from scipy.spatial import ConvexHull

from mlx_lattice import PointTensor, SparseTensor, artifact, nn, ops

from support import as_dict, assert_close, assert_gradient, f64, randn, random_tensor


def inside(rng, extent, channels=2):
    mask = rng.random((3, *extent)) < 0.4
    mask[1:] = False
    return ops.from_dense(randn(rng, *mask.shape, channels), mask)


@pytest.mark.parametrize("mode", ["sum", "max", "mean", "stack"])
def test_collapsing_the_height_matches_the_dense_grid(backend, mode):
    rng = np.random.default_rng(0)
    x, height = inside(rng, (4, 3, 5)), 5 if mode == "stack" else None

    def exact(values):
        grid = np.ma.masked_all((3, 4, 3, 5, 2))
        grid[tuple(x.coordinates.rows.T)] = values
        return (
            grid.swapaxes(3, 4).reshape(3, 4, 3, 10) if height else getattr(grid, mode)(3)
        ).filled(0)[:, 1:3]

    assert_gradient(
        lambda values: ops.dense_map(
            ops.collapse_height(x.with_values(values), mode, height=height), (2, 3), origin=(1, 0)
        ),
        exact,
        [x.values],
        rng,
    )


def test_stacking_refuses_heights_that_do_not_fit():
    with pytest.raises(ValueError, match="heights from -3 to 2"):
        ops.collapse_height(random_tensor(np.random.default_rng(0), 40, 1), "stack", height=8)


def test_pillars_take_the_points_above_them():
    points = PointTensor(
        [[0.1, 0.6, 9], [0.4, 0.9, -9], [1.2, 0, 0], [-0.1, 0, 0]],
        [[1.0], [5], [2], [7]],
        0.5,
        batch_size=2,
    )
    pillars = ops.scatter_pillars(points, extent=(3, 2))
    assert ({k: v[0] for k, v in as_dict(pillars).items()}, pillars.batch_size) == (
        {(0, 0, 1): 5, (0, 2, 0): 2},
        2,
    )
    assert ops.scatter_pillars(
        points.positions, points.values, 2, reduction="sum"
    ).values.tolist() == [[8], [7]]


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(3, 2, 1), (2, 2, 0), (3, 1, 0), ((1, 1, 3), (1, 1, 2), 0)]
)
def test_a_layer_with_an_extent_is_the_dense_one(lazy_backend, size, stride, padding):
    x, options = (
        inside(np.random.default_rng(0), (5, 6, 7)),
        {"kernel_size": size, "stride": stride, "padding": padding},
    )
    down = nn.Conv3d(2, 3, bias=False, convention="torch", extent=(5, 6, 7), **options)
    want = mx.conv3d(ops.to_dense(x, (5, 6, 7)), down.weight, stride, padding)
    assert_close(ops.to_dense(y := down(x), down.out_extent), want)
    assert nn.Pool(convention="torch", extent=(5, 6, 7), **options)(x).same_coords(y)
    up = nn.ConvTranspose3d(3, 2, bias=False, extent=down.out_extent, **options)
    assert_close(
        ops.to_dense(up(y), up.out_extent), mx.conv_transpose3d(want, up.weight, stride, padding)
    )
    assert nn.ConvBlock(down).eval()(x).same_coords(down.to_quantized()(x))


def test_what_an_extent_cannot_do_is_refused(tmp_path):
    layer = nn.Conv3d(1, 1, stride=2, extent=4)
    with pytest.raises(ValueError, match="outside the layer's extent"):
        layer(SparseTensor([[0, 4, 0, 0]], [[1.0]]))
    with pytest.raises(ValueError, match="too small"):
        nn.Conv3d(1, 1, convention="torch", extent=2)
    with pytest.raises(ValueError, match="extent"):
        artifact.export_lattice_artifact(
            layer, SparseTensor([[0, 1, 0, 0]], [[1.0]]), tmp_path / "a"
        )


@pytest.mark.parametrize("mode", ["sum", "max", "avg"])
def test_every_form_of_pooling_takes_an_extent(mode, tmp_path):
    x = inside(np.random.default_rng(0), (5, 6, 7))
    window = {"kernel_size": 3, "stride": 2, "padding": 1, "convention": "torch"}
    free = as_dict(ops.pool(x, mode=mode, **window))
    want = {site: row.tolist() for site, row in free.items() if np.all(site[1:] < np.r_[3, 3, 4])}
    assert len(want) < len(free)
    window["extent"] = 5, 6, 7
    layers = [kind(mode=mode, **window) for kind in (nn.Pool, nn.Pool3d)]
    layers.append(getattr(nn, f"{mode.title()}Pool3d")(**window))
    for pool in (*layers, lambda x: getattr(ops, f"{mode}_pool3d")(x, **window)):
        assert {site: row.tolist() for site, row in as_dict(pool(x)).items()} == want
    assert [layer.out_extent for layer in layers] == [(3, 3, 4)] * 3
    with pytest.raises(ValueError, match="extent"):
        artifact.export_lattice_artifact(layers[-1], x, tmp_path / "a")
    with pytest.raises(ValueError, match="too small"):
        nn.Pool(kernel_size=3, convention="torch", extent=2)


def test_generalised_mean_pooling(backend):
    rng = np.random.default_rng(0)
    x = random_tensor(rng, 40, 3)

    def exact(values, p):
        parts = [np.maximum(values[x.coordinates.rows[:, 0] == b], 1e-6) for b in range(3)]
        return np.stack(
            [(part**p).mean(0) ** (1 / p) if len(part) else np.zeros(3) for part in parts]
        )

    assert_gradient(
        lambda values, p: ops.generalized_mean_pool(x.with_values(values), p),
        exact,
        [x.values, mx.array([2.5])],
        rng,
    )
    assert_close(nn.GeneralizedMeanPool(40)(x * 1000), exact(f64(x.values) * 1000, 40))


def overlap(a, b):
    """The shared footprint is the hull of those crossings of the eight sides that lie in both."""
    sides = [
        (
            normal := np.array([np.cos(turn := box[6] + i * np.pi / 2), np.sin(turn)]),
            normal @ box[:2] + box[3 + i % 2] / 2,
        )
        for box, i in product((a, b), range(4))
    ]
    normals, reaches = map(np.array, zip(*sides))
    pairs = [
        [i, j] for i in range(8) for j in range(i) if abs(np.linalg.det(normals[[i, j]])) > 1e-9
    ]
    corners = [
        c
        for c in (np.linalg.solve(normals[p], reaches[p]) for p in pairs)
        if (normals @ c <= reaches + 1e-9).all()
    ]
    area = ConvexHull(corners, qhull_options="QJ").volume if len(corners) > 2 else 0
    height = min(a[2] + a[5] / 2, b[2] + b[5] / 2) - max(a[2] - a[5] / 2, b[2] - b[5] / 2)
    shared = area * max(height, 0)
    return shared / (a[3:6].prod() + b[3:6].prod() - shared)


def random_boxes(count):
    rng = np.random.default_rng(0)
    boxes = np.column_stack(
        [rng.normal(size=(count, 3)), rng.uniform(0.5, 4, (count, 3)), rng.uniform(-7, 7, count)]
    )
    boxes[:8] = np.round(boxes[:8] + 0.5) * (
        1,
        1,
        1,
        1,
        1,
        1,
        np.pi / 2,
    )  # shared sides and corners
    boxes[8] = boxes[9]
    return boxes


def test_box_iou_matches_the_oracle_at_map_coordinates():
    boxes = random_boxes(24)
    want, far = (
        [[overlap(a, b) for b in boxes] for a in boxes],
        boxes + np.array([6e5, 7e6, 0, 0, 0, 0, 0]),
    )
    np.testing.assert_allclose(ops.box_iou(far, far), want, atol=1e-6)
    np.testing.assert_allclose(
        ops.box_iou(far, far[::-1], paired=True), np.fliplr(want).diagonal(), atol=1e-6
    )
    flat = boxes[:, [0, 1, 3, 4, 6]]
    assert mx.array_equal(ops.box_iou(flat, flat), ops.box_iou(boxes, boxes, from_above=True))
    assert ops.box_iou([[0, 0, 2, 2, 0]], [[1, 0, 2, 2, 0], [0, 0, 0, 0, 0]]).tolist() == [
        [np.float32(1 / 3), 0]
    ]
    assert ops.box_iou(flat[:0], flat).shape == (0, 24)


@pytest.mark.parametrize("most", [None, 3])
def test_suppression_is_greedy_within_each_group(most):
    boxes, rng, want = random_boxes(50), np.random.default_rng(1), []
    scores, groups = rng.integers(0, 9, 50), rng.choice([0, 3], 50)
    for i in sorted(range(50), key=lambda i: (groups[i], -scores[i])):
        rivals = [j for j in want if groups[j] == groups[i]]
        want += [i] * (
            len(rivals) != most and all(overlap(boxes[i], boxes[j]) <= 0.13 for j in rivals)
        )
    assert (
        ops.non_maximum_suppression(
            boxes, scores, 0.13, batch_indices=groups, max_boxes=most
        ).tolist()
        == want
    )


def test_bad_boxes_are_named():
    for box in ([0, 0, 1, -1, 0], [np.nan, 0, 1, 1, 0]):
        with pytest.raises(ValueError, match="box 0 of b"):
            ops.box_iou([[0, 0, 1, 1, 0]], [box])
    with pytest.raises(ValueError, match="NaN"):
        ops.non_maximum_suppression([[0, 0, 1, 1, 0]], [np.nan], 0.5)


@pytest.mark.parametrize("seed", range(8))
def test_suppression_of_boxes_of_any_size_equals_the_greedy_rule(seed):
    rng, count, want = np.random.default_rng(seed), 400, []
    sizes = 10 ** rng.uniform(-0.5, 1 + seed % 3, (count, 2))
    boxes = np.c_[rng.uniform(0, 60, (count, 2)), sizes, rng.uniform(0, 3, count)]
    scores, ious = rng.random(count), f64(ops.box_iou(boxes, boxes))
    for i in np.argsort(-scores):
        if (ious[i, want] <= 0.1).all():
            want.append(i)
    assert ops.non_maximum_suppression(boxes, scores, 0.1).tolist() == want
