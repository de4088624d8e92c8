from itertools import product

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import strategies as st

from mlx_lattice import ops

from support import (
    PADDING,
    ROWS,
    assert_close,
    assert_gradient,
    count,
    f64,
    for_examples,
    line,
    oracle,
    randn,
    random_tensor,
    sites,
)

SIZE, ORIGIN = np.float32([0.7, 1, 1.3]), np.float32([0.1, -0.2, 0])


def cloud(rng, rows, padding):
    points = np.concatenate([rng.uniform(-2, 2, (rows, 3)), np.full((padding, 3), np.nan)]).astype(
        np.float32
    )
    return points, rng.integers(0, 2, rows + padding) * 2


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_voxelize_and_the_way_back(backend, dtype, reduction):
    def check(rng, rows, padding):
        points, batches = cloud(rng, rows, padding)
        cells = np.floor((points[:rows] - ORIGIN) / SIZE).astype(int)
        keys = [(b, *c) for b, c in zip(batches.tolist(), cells.tolist())]
        want = oracle.first_seen(keys)
        grid = {"batch_indices": batches, "origin": ORIGIN, "active_rows": rows}
        q = ops.sparse_quantize(points, SIZE, **grid)
        assert q.inverse_rows.tolist() == [want.index(key) for key in keys] + [-1] * padding
        assert (sites(q), q.counts.tolist()) == (want, [keys.count(c) for c in want])

        def function(feats):
            x = ops.voxelize(points, feats, SIZE, reduction=reduction, stride=2, **grid)
            again = ops.voxelize_with_quantization(q, feats, reduction=reduction, template=x)
            assert (sites(x), x.stride, again.same_coords(x)) == (want, (2, 2, 2), True)
            return ops.voxels_to_points(x + again, q)

        def reference(feats):
            merged = [
                getattr(np, reduction)(feats[:rows][[k == key for k in keys]], 0) for key in keys
            ]
            return 2 * np.array(merged + [np.zeros(3)] * padding).reshape(-1, 3)

        assert_gradient(
            function, reference, [randn(rng, rows + padding, 3, dtype=dtype)], rng, dtype
        )

    for_examples(check, 8, rows=ROWS, padding=PADDING)


def sample(x, feats, points, batches, linear):
    table, out = dict(zip(sites(x), feats)), np.zeros((len(points), feats.shape[1]))
    for i, u in enumerate((points - ORIGIN) / SIZE):
        if np.isnan(u).any():
            continue
        base = np.floor(u if linear else u + 0.5)
        for corner in product((0, 1), repeat=3) if linear else [(0, 0, 0)]:
            weight = np.prod(np.where(corner, u - base, 1 - (u - base))) if linear else 1
            out[i] += weight * table.get((batches[i], *(base + corner).astype(int).tolist()), 0)
    return out


def test_devoxelize(backend, dtype):
    def check(rng, rows, padding, interpolation):
        x = random_tensor(rng, 60, 2, dtype, extent=2)
        points, batches = cloud(rng, rows, padding)
        grid = {
            "batch_indices": batches,
            "origin": ORIGIN,
            "point_active_rows": rows,
            "interpolation": interpolation,
            "convention": "lattice",
        }
        assert_gradient(
            lambda feats: ops.devoxelize(points, x.replace(feats=feats), SIZE, **grid),
            lambda feats: sample(x, feats, points, batches, interpolation == "linear"),
            [x.feats],
            rng,
            dtype,
        )
        lookup = ops.build_point_voxel_map(points, x.coords, x.active_rows, SIZE, **grid)
        assert_close(
            ops.devoxelize(points, x, point_voxel_map=lookup),
            ops.devoxelize(points, x, SIZE, **grid),
        )

    for_examples(
        check, 8, rows=ROWS, padding=PADDING, interpolation=st.sampled_from(["linear", "nearest"])
    )


def test_devoxelize_is_differentiable_in_the_points(backend):
    rng = np.random.default_rng(0)
    x, (points, batches) = random_tensor(rng, 90, 2, extent=2), cloud(rng, 20, 0)
    assert_gradient(
        lambda p: ops.devoxelize(
            p, x, SIZE, batch_indices=batches, origin=ORIGIN, convention="lattice"
        ),
        lambda p: sample(x, f64(x.feats), p, batches, True),
        [mx.array(points)],
        rng,
    )


def test_float64_points_keep_their_decimetres():
    points = np.array([[0, 6277500.12, 0], [0, 6277500.22, 0]])
    assert count(ops.voxelize(points, np.ones((2, 1)), 0.05)) == 2


def test_float32_points_are_divided_in_float32():
    points = (np.arange(3000, dtype=np.float32) * np.float32(0.1)).reshape(-1, 3)
    q = ops.sparse_quantize(mx.array(points), 0.1)
    assert (
        np.array(q.coords)[np.array(q.inverse_rows), 1:] == np.floor(points / np.float32(0.1))
    ).all()


@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "not finite"), (np.inf, "not finite"), (1e30, "range")]
)
def test_a_point_with_no_cell_is_refused(value, cause):
    points = np.array([[0, 0, 0], [value, 0, 0]])
    with pytest.raises(ValueError, match=f"point 1 .*{cause}"):
        ops.voxelize(points, np.ones((2, 1)))
    with pytest.raises(ValueError, match="point 1"):
        ops.devoxelize(points, line({0: 1}), convention="centred")


def test_compile_works_from_a_prebuilt_map_and_otherwise_says_why():
    points = mx.array([[0.1, 0, 0], [0.2, 0, 0], [1.5, 0, 0]])
    q, feats = ops.sparse_quantize(points), mx.array([[1.0], [3.0], [5.0]])
    assert mx.compile(lambda f: ops.voxelize_with_quantization(q, f).feats)(feats).tolist() == [
        [2],
        [5],
    ]
    with pytest.raises(ValueError, match="points must be concrete"):
        mx.compile(lambda p: ops.voxelize(p, feats).feats)(points)


@pytest.mark.parametrize("seed", range(20))
def test_float32_positions_are_refused_once_any_of_them_has_merged_voxels(seed):
    rng = np.random.default_rng(seed)
    points, size = rng.uniform(0, 9, (50, 3)).astype("f4"), 10 ** rng.uniform(-2, 0)
    points[rng.integers(50), rng.integers(3)] = far = np.float32(
        rng.choice([-1, 1]) * size * 2 ** rng.uniform(22, 26)
    )
    if abs(np.spacing(far)) > size:
        with pytest.raises(ValueError, match="coarser than the voxels"):
            ops.sparse_quantize(mx.array(points), size)
    else:
        assert len(sites(ops.sparse_quantize(mx.array(points), size))) > 40
    cells = np.floor(f64(points) / size).astype(int).tolist()
    assert set(sites(ops.sparse_quantize(f64(points), size))) == {(0, *cell) for cell in cells}


@pytest.mark.parametrize("seed", range(10))
def test_an_origin_is_never_rounded(seed):
    rng = np.random.default_rng(seed)
    origin = rng.uniform(1e5, 2e5, 3)
    points = (origin + rng.uniform(0, 3, (200, 3))).astype("f4")
    cells = np.floor((f64(points) - origin) / 0.05).astype(int).tolist()
    got = ops.sparse_quantize(mx.array(points), 0.05, origin=origin)
    assert sites(got) == oracle.first_seen([(0, *cell) for cell in cells])
