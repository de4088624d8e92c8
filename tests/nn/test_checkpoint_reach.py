"""However a checkpointed function reaches a layer, the layer learns."""

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest

from mlx_lattice import nn

X = mx.array([[1.0, 2], [3, 5]])


class Owner:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x)


WAYS = {
    "default": lambda layer: nn.checkpoint(lambda x, inner=layer: inner(x))(X),
    "callable object": lambda layer: nn.checkpoint(Owner(layer))(X),
    "bound method": lambda layer: nn.checkpoint(Owner(layer).__call__)(X),
    "argument": lambda layer: nn.checkpoint(lambda inner, x: inner(x))(layer, X),
}


@pytest.mark.parametrize("way", WAYS)
def test_gradients_and_running_statistics_are_those_of_a_plain_call(way):
    found = []
    for call in (lambda layer: layer(X), WAYS[way]):
        layer = mlx.nn.BatchNorm(2)
        grads = mlx.nn.value_and_grad(layer, lambda: (call(layer) * X).sum())(  # noqa: B023
        )[1]
        found.append([grads["weight"], grads["bias"], layer.running_mean])
    np.testing.assert_allclose(np.array(found[1]), np.array(found[0]), rtol=1e-5)
    assert np.all(np.array(found[0]))
