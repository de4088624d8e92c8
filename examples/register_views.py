"""Align two views of a landscape by matching learned features, as in FCGF."""

import mlx.core as mx
from mlx.nn import value_and_grad
from mlx.optimizers import Adam, cosine_decay

from mlx_lattice import PointTensor, models, ops

VOXEL, STEPS = 0.4, 150


def moved(points: mx.array, yaw: mx.array, shift: mx.array) -> mx.array:
    x, y, z = points.T
    turned = [mx.cos(yaw) * x - mx.sin(yaw) * y, mx.sin(yaw) * x + mx.cos(yaw) * y, z]
    return mx.stack(turned, axis=1) + shift


def views() -> tuple[mx.array, mx.array, mx.array]:
    """Two overlapping samples of one surface, and the second where another scanner saw it."""
    waves, phases = 0.7 * mx.random.normal((2, 12)), mx.random.uniform(0, 6.28, (12,))
    xy = mx.random.uniform(-8, 8, (2, 4000, 2)) + mx.array([[[0, 0]], [[3, 0]]])
    both = mx.concatenate([xy, 0.4 * mx.sin(xy @ waves + phases).sum(2, keepdims=True)], axis=2)
    return (
        both[0],
        both[1],
        moved(both[1], mx.random.uniform(-0.3, 0.3), 5 * mx.random.normal((3,))),
    )


def describe(cloud: mx.array) -> mx.array:
    """A unit vector for each point. The network sees only normals, never positions."""
    points = PointTensor(cloud, ops.estimate_normals(cloud), VOXEL)
    features: mx.array = points.from_voxels(model(points.to_voxels())).values
    result: mx.array = ops.rms_norm(features) / features.shape[1] ** 0.5
    return result


def loss_of(first: mx.array, second: mx.array, seen: mx.array) -> mx.array:
    """Each of some points must pick out its true partner from among the others' partners."""
    picked = ops.farthest_points(first, 256)
    rows, distances = ops.nearest_points(second, first[picked], 1)
    scores = ops.linear(describe(first)[picked], describe(seen)[rows[:, 0]])
    return ops.cross_entropy(15 * scores, mx.where(distances[:, 0] < VOXEL, mx.arange(256), -100))


def align(source: mx.array, target: mx.array) -> mx.array:
    """The source, moved by the yaw and shift on which most mutual matches agree."""
    matches = ops.match_features(describe(source), describe(target))
    a, b = source[matches.rows], target[matches.other_rows]
    lengths = [mx.linalg.norm(side[:, None] - side, axis=2) for side in (a, b)]
    weights = (mx.abs(lengths[0] - lengths[1]) < VOXEL).mean(axis=1, keepdims=True) ** 4
    for _ in range(10):
        middles = [(weights * side).sum(axis=0) / weights.sum() for side in (a, b)]
        spread = (weights * (a - middles[0])).T @ (b - middles[1])
        yaw = mx.arctan2(spread[0, 1] - spread[1, 0], spread[0, 0] + spread[1, 1])
        misses = moved(a - middles[0], yaw, middles[1]) - b
        weights = 1 / (VOXEL**2 + mx.square(misses).sum(axis=1, keepdims=True)) ** 2
    return moved(source - middles[0], yaw, middles[1])


def error() -> float:
    """The mean distance of the aligned points from where they belong."""
    trials = [views() for _ in range(5)]
    return sum(float(mx.linalg.norm(align(c, a) - b, axis=1).mean()) for a, b, c in trials) / 5


mx.random.seed(0)
model, optimizer = models.MinkUNet(3, 32, widths=(16, 32, 48)), Adam(cosine_decay(5e-3, STEPS))
history = []
for step in range(STEPS):
    loss, grads = value_and_grad(model, loss_of)(*views())
    optimizer.update(model, grads)
    mx.eval(model.parameters(), optimizer.state)  # type: ignore[no-untyped-call]
    history.append(float(loss))
    if step % 50 == 0:
        print(f"step {step}: loss {history[-1]:.3f}")

model.eval()
print(f"points end {(missed := error()):.3f} from their places, with voxels of {VOXEL}")
assert sum(history[-10:]) < 0.7 * sum(history[:10])
assert missed < VOXEL / 2
