"""A call whose published reading would surprise must name its convention."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import strategies as st

from mlx_lattice import SparseTensor, nn, ops

from support import assert_close, assert_gradient, f64, for_examples, line, sites

BOTH_CHOICES = "convention='(torch|centred)'.*convention='lattice'"


def test_an_unnamed_convention_neither_shifts_nor_skips_rows():
    def check(rng, size, stride, padding):
        shape = {"kernel_size": (size, 1, 1), "stride": (stride, 1, 1), "padding": (padding, 0, 0)}
        x, weight = line(dict.fromkeys(range(-30, 30), 1)), mx.ones((1, size, 1, 1, 1))
        named = ops.conv3d(x, weight, **shape, convention="lattice")
        read = ops.kernel_relation(x, **shape, convention="lattice").edges.in_rows.tolist()
        first = -(size // 2 if size % 2 else 0) - padding
        is_shifted = size % 2 and padding
        skips_its_own_cell = size >= stride and first + size < stride
        calls = [
            lambda: ops.conv3d(x, weight, **shape),
            lambda: ops.sum_pool3d(x, **shape),
            lambda: nn.SumPool3d(**shape)(x),
        ]
        if is_shifted or skips_its_own_cell:
            for call in [
                *calls,
                lambda: nn.Conv3d(1, 1, **shape),
                lambda: ops.kernel_relation(x, **shape),
            ]:
                with pytest.raises(ValueError, match=BOTH_CHOICES):
                    call()
            return
        assert size < stride or set(read) == set(range(60))
        for call in calls:
            assert (sites(call()), call().feats.tolist()) == (sites(named), named.feats.tolist())

    for_examples(
        check, 60, size=st.integers(1, 5), stride=st.integers(1, 5), padding=st.integers(0, 2)
    )


def test_the_environment_chooses_the_published_reading(monkeypatch):
    x, points = line({0: 1, 1: 2, 2: 4}), np.array([[1.0, 0, 0]])
    with pytest.raises(ValueError, match=BOTH_CHOICES):
        ops.devoxelize(points, x)
    monkeypatch.setenv("MLX_LATTICE_CONVENTION", "lattice")
    assert nn.SumPool3d(kernel_size=3, stride=3)(x).feats.tolist() == [[3]]
    assert ops.devoxelize(points, x).tolist() == [[2]]
    monkeypatch.setenv("MLX_LATTICE_CONVENTION", "yes")
    with pytest.raises(ValueError, match="MLX_LATTICE_CONVENTION"):
        ops.devoxelize(points, x)


def test_centred_sampling_restores_a_linear_field_at_any_stride(backend):
    def check(rng, stride):
        size, origin, slope = rng.uniform(0.2, 2, 3), rng.normal(size=3), rng.normal(size=(3, 2))
        cells = np.array(list(np.ndindex(4, 4, 4))) - 2
        centres = origin + (cells + 0.5) * stride * size
        x = SparseTensor(np.pad(cells, ((0, 0), (1, 0))), (centres @ slope).astype("f4"), stride)
        inside = origin + rng.uniform(-1.5, 1.5, (30, 3)) * stride * size
        grid = {"origin": origin, "convention": "centred"}
        assert_gradient(
            lambda points: ops.devoxelize(points, x, size, **grid),
            lambda points: points @ slope,
            [mx.array(inside.astype("f4"))],
            rng,
        )
        own = np.floor((inside - origin) / size / stride)
        nearest = ops.devoxelize(inside, x, size, interpolation="nearest", **grid)
        assert_close(nearest, (origin + (own + 0.5) * stride * size) @ slope)

    for_examples(check, 8, stride=st.integers(1, 3))


def test_centred_sampling_gives_no_zeros_at_the_edge_of_a_cloud():
    points = np.random.default_rng(0).normal(size=(300, 3))
    x = ops.voxelize(points, np.full((300, 1), 7.0), 0.2)
    np.testing.assert_allclose(f64(ops.devoxelize(points, x, 0.2, convention="centred")), 7, 1e-6)


def test_a_map_serves_only_its_own_voxels():
    x, points = line({0: 1, 1: 2}), np.zeros((1, 3))
    lookup = ops.build_point_voxel_map(points, x.coords, x.active_rows, convention="centred")
    with pytest.raises(ValueError, match="other voxels"):
        ops.devoxelize(points, line({1: 2, 0: 1}), point_voxel_map=lookup)
