"""Find turned boxes among clutter: a SECOND backbone, a sparse head, and suppression."""

import mlx.core as mx
from mlx.nn import Module, Sequential, losses, value_and_grad
from mlx.optimizers import Adam, cosine_decay

from mlx_lattice import PointTensor, SparseTensor, models, nn, ops

VOXEL, EXTENT, STEPS = 0.25, (64, 64, 8), 250
SPOTS = mx.array([[4.0, 4], [4, 12], [12, 4], [12, 12]])


def scene() -> tuple[mx.array, mx.array]:
    """Points on four boxes and on the ground, and the boxes as x, y, length, width and yaw."""
    centres = SPOTS + mx.random.uniform(-1.5, 1.5, (4, 2))
    sizes = mx.array([3.6, 1.7]) * mx.random.uniform(0.85, 1.15, (4, 2))
    yaws, unit = mx.random.uniform(-1.57, 1.57, (4, 1)), mx.random.uniform(-1, 1, (4, 200, 3))
    unit /= mx.abs(unit[..., :2]).max(axis=2, keepdims=True)
    u, v = unit[..., 0] * sizes[:, :1] / 2, unit[..., 1] * sizes[:, 1:] / 2
    x = centres[:, :1] + mx.cos(yaws) * u - mx.sin(yaws) * v
    y = centres[:, 1:] + mx.sin(yaws) * u + mx.cos(yaws) * v
    walls = mx.stack([x, y, mx.random.uniform(0, 1.5, x.shape)], axis=2).reshape(-1, 3)
    ground = mx.random.uniform(0, 1, (300, 3)) * mx.array([15.9, 15.9, 0.4])
    return mx.concatenate([walls, ground]), mx.concatenate([centres, sizes, yaws], axis=1)


def batch(size: int) -> tuple[SparseTensor, PointTensor]:
    """The voxels, and a point at the centre of each box that has the box as its features."""
    clouds, boxes = zip(*(scene() for _ in range(size)))
    points = PointTensor.collate(clouds, [cloud[:, 2:] for cloud in clouds], VOXEL)
    return points.to_voxels(), PointTensor.collate([own[:, :2] for own in boxes], boxes)


class Detector(Module):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.backbone = models.SECONDBackbone(1, EXTENT, widths=(8, 16, 32), depths=1)
        self.head = Sequential(
            nn.ResidualBlock(self.backbone.out_channels, 48, dimension=2), nn.Linear(48, 7)
        )

    def __call__(self, x: SparseTensor) -> PointTensor:
        """For each cell of the map: a score, the way to a centre, log sizes, and twice the yaw."""
        return PointTensor.at_centres(self.head(self.backbone.sparse_map(x)), VOXEL)


def loss_of(x: SparseTensor, truth: PointTensor) -> mx.array:
    cells = model(x)
    rows, distances = ops.nearest_points(truth, cells, 1)
    box, near = truth.values[rows[:, 0]], distances[:, 0] < 1
    turn = mx.stack([mx.sin(2 * box[:, 4]), mx.cos(2 * box[:, 4])], axis=1)
    wanted = mx.concatenate([box[:, :2] - mx.array(cells.positions), mx.log(box[:, 2:4]), turn], 1)
    errors = mx.abs(cells.values[:, 1:] - wanted).sum(axis=1)
    return (
        5 * losses.binary_cross_entropy(cells.values[:, 0], near)
        + (errors * near).sum() / near.sum()
    )


def detect(x: SparseTensor) -> mx.array:
    cells = model(x)
    cells = cells.select(cells.values[:, 0] > 0)
    out = cells.values
    centres, yaws = mx.array(cells.positions) + out[:, 1:3], mx.arctan2(out[:, 5:6], out[:, 6:]) / 2
    boxes = mx.concatenate([centres, mx.exp(out[:, 3:5]), yaws], axis=1)
    return boxes[ops.non_maximum_suppression(boxes, out[:, 0], 0.1)]


mx.random.seed(0)
model, optimizer = Detector(), Adam(cosine_decay(1e-2, STEPS))
for step in range(STEPS):
    loss, grads = value_and_grad(model, loss_of)(*batch(4))
    optimizer.update(model, grads)
    mx.eval(model.parameters(), optimizer.state)  # type: ignore[no-untyped-call]
    if step % 50 == 0:
        print(f"step {step}: loss {float(loss):.3f}")

model.eval()
found = proposed = 0
for x, truth in (batch(1) for _ in range(20)):
    boxes = detect(x)
    found += int((ops.box_iou(truth.values, boxes) > 0.5).any(axis=1).sum())
    proposed += len(boxes)
print(f"{found} of 80 boxes found at an IoU over 0.5, with {proposed} proposals")
assert found >= 0.9 * max(80, proposed)
