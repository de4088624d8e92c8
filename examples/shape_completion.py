"""Complete spheres that have lost a cap: generative upsampling, then top-k pruning, twice."""

import mlx.core as mx
import numpy as np
from mlx.nn import Module, Sequential, losses, value_and_grad
from mlx.optimizers import Adam

from mlx_lattice import SparseTensor, nn, ops

WIDTH, BATCH = 24, 4
GRID = np.argwhere(np.ones((16, 16, 16)))


def spheres(rng: np.random.Generator) -> tuple[SparseTensor, SparseTensor]:
    """A batch of shells with a cap cut off, and the whole ones."""
    cut, whole = [], []
    for _ in range(BATCH):
        offsets, radius = GRID - rng.uniform(7, 8, 3), rng.uniform(4.5, 6.5)
        shell = np.abs(np.linalg.norm(offsets, axis=1) - radius) < 0.8
        direction = rng.normal(size=3)
        whole.append(GRID[shell])
        cut.append(GRID[shell & (offsets @ direction < 0.4 * radius * np.linalg.norm(direction))])
    partial, target = (
        ops.sparse_collate(s, [np.ones((len(c), 1)) for c in s]) for s in (cut, whole)
    )
    return partial, target


def down(inputs: int) -> Sequential:
    halve = nn.Conv3d(inputs, WIDTH, kernel_size=2, stride=2, bias=False)
    return Sequential(nn.ConvBlock(halve), nn.ResidualBlock(WIDTH, WIDTH))


class Up(Module):
    """Grows candidate voxels at twice the resolution, and scores each."""

    def __init__(self, kernel_size: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        grow = nn.ConvTranspose3d(
            WIDTH, WIDTH, kernel_size=kernel_size, padding=kernel_size // 2 - 1
        )
        self.grow = Sequential(nn.ConvBlock(grow), nn.ConvBlock(nn.SubmConv3d(WIDTH, WIDTH)))
        self.score = nn.Linear(WIDTH, 1)


class Completion(Module):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.encoder = Sequential(down(1), down(WIDTH))
        self.decoder = [Up(kernel_size=4), Up(kernel_size=2)]  # the first reaches into the hole

    def __call__(
        self, partial: SparseTensor, target: SparseTensor
    ) -> tuple[SparseTensor, mx.array]:
        """The completed shape and the loss.

        In evaluation, only the target's sizes shape the result.
        """
        x, loss = self.encoder(partial), mx.array(0.0)
        for up, wanted in zip(self.decoder, (ops.max_pool3d(target), target)):
            x = up.grow(x)
            scores, truth = up.score(x), ops.reindex_sparse(wanted, x).values
            loss += losses.binary_cross_entropy(scores.values, truth)
            keep = np.zeros(x.capacity, bool)
            keep[np.array(ops.topk_rows(scores, wanted.batch_counts))] = True
            x = ops.prune_mask(x, keep | (np.array(truth[:, 0]) > 0) if self.training else keep)
        return x, loss


def overlap(a: SparseTensor, b: SparseTensor) -> float:
    """Intersection over union."""
    return (
        ops.align_sparse(a, b, join="inner").capacity
        / ops.align_sparse(a, b, join="outer").capacity
    )


mx.random.seed(0)
rng, model, optimizer = np.random.default_rng(0), Completion(), Adam(5e-3)
for step in range(200):
    loss, grads = value_and_grad(model, lambda *batch: model(*batch)[1])(*spheres(rng))
    optimizer.update(model, grads)
    mx.eval(model.parameters(), optimizer.state)  # type: ignore[no-untyped-call]
    if step % 50 == 0:
        print(f"step {step}: loss {float(loss):.3f}")

model.eval()
partial, target = spheres(rng)
before, after = overlap(partial, target), overlap(model(partial, target)[0], target)
print(f"overlap with the whole shape: {before:.2f} for the input, {after:.2f} after completion")
assert after > before + 0.05
