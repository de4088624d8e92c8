"""Segments may list a row several times, as a ball that is padded by repetition does."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import extend, ops


@pytest.mark.parametrize("seed", range(3))
def test_a_maximum_passes_its_gradient_on_once(backend, seed):
    rng = np.random.default_rng(seed)
    x, indices = rng.normal(size=(7, 2)).astype("f"), rng.integers(1, 5, (6, 5))
    segments = extend.Segments(np.arange(7) * 5, indices.ravel(), 7)
    expected = np.zeros_like(x)
    for rows in indices:
        expected[rows[x[rows].argmax(axis=0)], [0, 1]] += 1
    gradient = mx.grad(lambda x: ops.segment_reduce(x, segments, "max").sum())(mx.array(x))
    np.testing.assert_array_equal(gradient, expected)
