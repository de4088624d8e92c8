"""Tell spheres, cubes and cylinders apart with two levels of set abstraction, as in PointNet++."""

import mlx.core as mx
from mlx.nn import Module, Sequential, value_and_grad
from mlx.optimizers import Adam, cosine_decay

from mlx_lattice import PointTensor, nn, ops


def surface(kind: int) -> mx.array:
    """Noisy points on a shape of random size and heading."""
    p = mx.random.normal((256, 3))
    side = mx.maximum(mx.linalg.norm(p[:, :2], axis=1), mx.abs(p[:, 2]))
    reach = [mx.linalg.norm(p, axis=1), mx.abs(p).max(axis=1), side][kind]
    p = p / reach[:, None] + 0.02 * mx.random.normal(p.shape)
    p *= mx.random.uniform(0.8, 1.2) / mx.linalg.norm(p, axis=1).mean()
    yaw = mx.random.uniform(0, 6.28)
    x, y = (
        mx.cos(yaw) * p[:, 0] - mx.sin(yaw) * p[:, 1],
        mx.sin(yaw) * p[:, 0] + mx.cos(yaw) * p[:, 1],
    )
    return mx.stack([x, y, p[:, 2]], axis=1)


def batch(size: int) -> tuple[PointTensor, mx.array]:
    kinds = [i % 3 for i in range(size)]
    clouds = [surface(kind) for kind in kinds]
    points = PointTensor.collate(clouds, clouds)
    return points.with_values(ops.estimate_normals(points, viewpoint=[0, 0, 0])), mx.array(kinds)


class Classifier(Module):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.levels = Sequential(
            nn.SetAbstraction(3, [16, 32], centres=64, radius=0.5, max_neighbors=16),
            nn.SetAbstraction(32, [32, 64], centres=16, radius=1.0, max_neighbors=16),
        )
        self.head = nn.Linear(64, 3)

    def __call__(self, points: PointTensor) -> mx.array:
        centres = self.levels(points)
        return self.head(ops.segment_reduce(centres.values, centres.by_batch(), "mean"))


mx.random.seed(0)
model, optimizer = Classifier(), Adam(cosine_decay(1e-2, 100))
for step in range(100):
    loss, grads = value_and_grad(model, lambda x, y: ops.cross_entropy(model(x), y))(*batch(12))
    optimizer.update(model, grads)
    mx.eval(model.parameters(), optimizer.state)  # type: ignore[no-untyped-call]
    if step % 25 == 0:
        print(f"step {step}: loss {float(loss):.3f}")

points, kinds = batch(90)
accuracy = float(mx.equal(model.eval()(points).argmax(axis=1), kinds).mean())
print(f"accuracy on new shapes: {accuracy:.2f}")
assert accuracy > 0.9
