"""A four-dimensional network that learns to tell moving points from still ones.

All objects look alike in any one frame, so only the time axis can tell them apart.
"""

import mlx.core as mx
import numpy as np
from mlx import nn, optimizers

import mlx_lattice
from mlx_lattice import SparseTensor, models, ops

FRAMES, OBJECTS = 4, 12


def scene(rng: np.random.Generator) -> tuple[SparseTensor, mx.array]:
    """Voxels of (x, y, z, frame) with a constant feature, and whether each one moves."""
    moves = rng.random(OBJECTS) < 0.5
    heading = rng.uniform(0, 2 * np.pi, OBJECTS)
    velocity = np.stack([np.cos(heading), np.sin(heading), 0 * heading], axis=1) * moves[:, None]
    bodies = rng.uniform(0, 60, (OBJECTS, 1, 3)) + rng.uniform(0, 3, (OBJECTS, 25, 3))
    frames = [(bodies + 1.2 * t * velocity[:, None]).reshape(-1, 3) for t in range(FRAMES)]
    points = np.column_stack([np.concatenate(frames), np.repeat(range(FRAMES), len(frames[0]))])
    labels = np.tile(np.repeat(moves, 25), FRAMES)[:, None].astype(np.float32)
    voxels = ops.voxelize(points, labels, 1.0, reduction="max", dimension=4)
    return voxels.with_values(mx.ones_like(voxels.values)), voxels.values


def loss(x: SparseTensor, moving: mx.array) -> mx.array:
    return nn.losses.binary_cross_entropy(model(x).values, moving)


mx.random.seed(0)
rng = np.random.default_rng(0)
model, optimizer = models.MinkUNet(1, 1, widths=(8, 16), dimension=4), optimizers.Adam(1e-2)
for _ in range(80):
    _, grads = nn.value_and_grad(model, loss)(*scene(rng))
    optimizer.update(model, grads)
    mlx_lattice.eval(model, optimizer.state)

model.eval()
x, moving = scene(rng)
accuracy = mx.equal(model(x).values > 0, moving > 0).mean().item()
print(f"On a new scene, {accuracy:.1%} of the voxels are told right.")
assert float(accuracy) > 0.9  # type: ignore[arg-type]
