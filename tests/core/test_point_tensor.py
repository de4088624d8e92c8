import gc
import pickle
import weakref

import mlx.core as mx
import numpy as np
import pytest

import mlx_lattice
from mlx_lattice import PointTensor, nn, ops

from support import assert_close, assert_gradient, f64, randn


def cloud(dimension=3, count=80):
    rng, origin = np.random.default_rng(0), np.array([6.5e5, -6.9e6, 0.3, 1])[:dimension]
    positions, size = (
        rng.uniform(-1, 1, (count, dimension)) + origin,
        (0.3, 0.5, 0.4, 1)[:dimension],
    )
    return PointTensor(
        positions,
        randn(rng, count, 2),
        size,
        origin=origin,
        batch_indices=rng.choice([0, 2], count),
        batch_size=4,
    )


@pytest.mark.parametrize("interpolation", ["linear", "nearest"])
@pytest.mark.parametrize(("dimension", "stride"), [(3, 1), (3, (2, 3, 1)), (2, 2), (4, 1), (1, 2)])
def test_to_voxels_and_back_is_centred_at_any_stride(backend, dimension, stride, interpolation):
    points = cloud(dimension)
    voxels = points.to_voxels(stride).coordinates.rows
    apart = ((points.positions - points.origin) / points.voxel_size / stride)[:, None] - (
        voxels[:, 1:] + 0.5
    )
    together = points.batch_indices[:, None] == voxels[:, 0]
    holds = (np.abs(apart) < 0.5).all(2) & together
    weights = (
        holds if interpolation == "nearest" else np.maximum(1 - np.abs(apart), 0).prod(2) * together
    )
    assert holds.any(0).all()
    assert_gradient(
        lambda values: (
            points.from_voxels(
                points.with_values(values).to_voxels(stride), interpolation=interpolation
            ).values
        ),
        lambda values: weights / weights.sum(1, keepdims=True) @ (holds / holds.sum(0)).T @ values,
        [points.values],
        np.random.default_rng(1),
    )


def test_it_meets_a_networks_own_levels_and_keeps_none_alive():
    points = cloud()
    coarse = nn.Conv3d(2, 2, kernel_size=2, stride=2)(points.to_voxels())
    assert (coarse.same_coords(points.to_voxels(2)), coarse.batch_size) == (True, 4)
    half = ops.prune(coarse, np.arange(5))
    assert_close(
        points.to_voxels(half, reduction="max").values,
        points.to_voxels(2, reduction="max").values[:5],
    )
    assert not f64(points.from_voxels(half).values).all()
    assert points.geometry.corners(half.coordinates) is points.geometry.corners(half.coordinates)
    gone = weakref.ref(half.coordinates)
    del half
    gc.collect()
    assert gone() is None


def test_centres_give_their_own_voxels_back():
    x = cloud().to_voxels(2)
    centres = PointTensor.at_centres(x, 0.1, origin=7)
    assert_close(centres.from_voxels(x).values, x.values)
    assert centres.to_voxels(2).coords.tolist() == x.coords.tolist()


def test_it_passes_through_transforms_and_pickle(lazy_backend):
    points = cloud()

    def smooth(p):
        return p.from_voxels(p.to_voxels(2))

    want = smooth(points).values
    assert_close(mlx_lattice.compile(smooth)(points).values, want)
    assert_close(nn.checkpoint(smooth)(points).values, want)
    assert_close(smooth(pickle.loads(pickle.dumps(points))).values, want)


def test_no_points_give_no_voxels(backend):
    points = cloud(count=0)
    assert points.from_voxels(points.to_voxels(2)).values.shape == (0, 2)


def test_the_callers_arrays_are_copied_and_checked():
    positions, values = np.zeros((2, 3)), mx.ones((2, 1))
    points = PointTensor(positions, values)
    positions[0], values[0] = np.nan, 5
    assert (points.positions[0, 0], points.values[0].item()) == (0, 1)
    with pytest.raises(ValueError, match="point 0 is not finite"):
        PointTensor(positions, values)
    with pytest.raises(ValueError, match="2 rows"):
        points.with_values(mx.ones((3, 1)))


def test_set_abstraction_and_back_trains(lazy_backend):
    points, down, up = cloud(), nn.SetAbstraction(2, [8], 5, 0.8), nn.FeaturePropagation(8, 2, [3])
    assert down(points).batch_indices.tolist() == [0] * 5 + [2] * 5
    grad = mx.grad(lambda v: (up(down(points.with_values(v)), points).values ** 2).sum())(
        points.values
    )
    assert 0 < np.abs(f64(grad)).sum() < np.inf
