"""A new differentiable op and its layer, from public names alone."""

import mlx.core as mx
import numpy as np
from mlx import nn

from mlx_lattice import SparseTensor, extend, ops, summary


@extend.primitive  # lists it in a summary; nothing else needs this
def convex_blur(x: SparseTensor, logits: mx.array) -> SparseTensor:
    """Moves each row towards the mean of its neighbourhood, by a share for each channel."""
    link = extend.link_down(x.coordinates, extend.KernelSpec(3, dimension=x.dimension))
    neighbourhoods, _taps = link.table.edges
    mean = extend.segment_mean(x.values, neighbourhoods)
    return x.with_values(x.values + mx.sigmoid(logits) * (mean - x.values))


class ConvexBlur(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.logits = mx.zeros(channels)

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return convex_blur(x, self.logits)


if __name__ == "__main__":
    points = np.random.default_rng(0).normal(size=(2000, 3))
    x, layer = ops.voxelize(points, points, 0.3), ConvexBlur(3)
    _, grads = nn.value_and_grad(layer, lambda: layer(x).values.square().mean())()
    print(summary(layer, x))
    print("gradient:", grads["logits"])
