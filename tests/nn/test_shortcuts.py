"""What blocks do to be quick must not show in their results."""

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from mlx.utils import tree_map

from mlx_lattice import models, nn, ops, use_backend

from support import assert_close, randn, random_tensor


@pytest.mark.parametrize("width", [5, 16, 80])
def test_a_block_that_is_called_again_sees_every_change(width):
    rng = np.random.default_rng(0)
    block, x = nn.ConvBlock(nn.SubmConv3d(19, width)).eval(), random_tensor(rng, 99, 19, extent=4)
    changes = [
        lambda: None,
        lambda: block.conv.weight.__setitem__(0, 1.0),
        lambda: block.norm.update({"running_var": mx.abs(randn(rng, width)) + 1}),
        lambda: setattr(block, "relu", False),
        lambda: setattr(block.norm, "eps", 3.0),
    ]
    for change in changes:
        change()
        y = block.norm(block.conv(x))
        for _ in range(3):
            assert_close(block(x).values, (ops.relu(y) if block.relu else y).values)
    assert_close(block(x, residual=y).values, 2 * y.values)
    with pytest.raises(ValueError, match="channels"):
        block(y)


@pytest.mark.native
def test_the_gradients_of_skip_connections_are_added():
    x, results = random_tensor(np.random.default_rng(0), 6000, 2, extent=12), []
    assert len(x.coordinates) > 4096
    model = models.MinkUNet(2, 2, (3, 3))
    for name in ("native", "portable"):
        with use_backend(name):
            results.append(mlx.nn.value_and_grad(model, lambda: mx.sin(model(x).values).sum())()[1])
    tree_map(lambda a, b: np.testing.assert_allclose(a, b, 2e-3, 2e-2), *results)
