"""What users store on a layer does not change what it computes."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import nn

from support import assert_close, f64, random_tensor


@pytest.mark.parametrize("name", ["kind", "operator", "op_name"])
def test_an_attribute_of_a_convolution(name):
    x, conv = random_tensor(np.random.default_rng(0), 30, 2), nn.SubmConv3d(2, 2)
    want = f64(conv(x).values)
    setattr(conv, name, "encoder")
    assert_close(conv(x).values, want)


def test_running_statistics_may_be_numpy_arrays():
    norm = nn.BatchNorm(2, eps=1e-12).eval()
    norm.running_mean = np.ones(2, np.float32)
    assert_close(norm(mx.full((1, 2), 3.0)), np.full((1, 2), 2))
