"""From samples of labelled points to the batches that a network trains on."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from ... import kernels, ops
from ...core.compat.manager import register
from ...core.points import SparseQuantization, Vector
from ...core.tensor import SparseTensor
from ...kernels import Array, native, use_backend
from ..metrics import IGNORE


@dataclass(frozen=True)
class Sample:
    """Positions ``(N, 3)``, features ``(N, C)`` and class indices, which may be ``IGNORE``.

    Args:
        xyz: The positions.
        features: Standardized, as the network takes them.
        labels: ``(N,)``.
    """

    xyz: Array
    features: Array
    labels: Array


def crop(sample: Sample, centre: Sequence[float] | Array, radius: float) -> Sample:
    """The points in an upright cylinder, with its centre moved to the origin.

    Args:
        sample: The points to cut from.
        centre: x, y and z.
        radius: Of the cylinder.
    """
    xyz = sample.xyz - np.asarray(centre)
    rows = np.flatnonzero(xyz[:, 0] ** 2 + xyz[:, 1] ** 2 <= radius**2)
    return Sample(*(part.take(rows, axis=0) for part in (xyz, sample.features, sample.labels)))


@dataclass(frozen=True)
class Augmentation:
    """Moves a sample's points at random. Call it with the sample and a NumPy generator.

    Args:
        rotate: Whether to turn them about z.
        flip: Whether to mirror them, half of the time.
        scale: They are scaled by up to this share, either way.
        jitter: The deviation of the Gaussian noise on each position.
        tilt: The steepest slope that is added along x and along y.
    """

    rotate: bool = True
    flip: bool = True
    scale: float = 0.1
    jitter: float = 0.0
    tilt: float = 0.0

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        angle = rng.uniform(0, 2 * np.pi) if self.rotate else 0
        mirror = rng.choice([-1, 1]) if self.flip else 1
        cos, sin = np.cos(angle), np.sin(angle)
        x, y, z = sample.xyz.T * rng.uniform(1 - self.scale, 1 + self.scale)
        if self.tilt:
            slopes = rng.uniform(-self.tilt, self.tilt, 2) * rng.random()
            z = z + slopes[0] * x + slopes[1] * y
        xyz = np.stack([mirror * (cos * x - sin * y), sin * x + cos * y, z], axis=1)
        return replace(
            sample, xyz=xyz + rng.normal(0, self.jitter, xyz.shape) if self.jitter else xyz
        )


@dataclass(frozen=True)
class Batch:
    """Voxels, how many points of each class lie in each, and each point's voxel row.

    Args:
        x: The voxels, with mean features.
        label_counts: ``(voxels, classes)``: the points of each class in each voxel.
        point_rows: ``(points,)``.
    """

    x: SparseTensor
    label_counts: mx.array
    point_rows: mx.array


def _mean_features(cells: SparseQuantization, features: Array) -> SparseTensor:
    if native is not None:
        with use_backend("native"):
            return ops.voxelize_with_quantization(cells, features)
    # The portable path would run on the default device, which may be the GPU.
    voxels = register(None, cells.coords, (1, 1, 1), cells.active_rows)
    rows, sums = np.asarray(cells.inverse_rows), np.zeros((len(voxels), features.shape[1]))
    np.add.at(sums, rows, features)
    return SparseTensor.on(voxels, (sums / np.bincount(rows)[:, None]).astype(np.float32))


def collate(samples: Sequence[Sample], voxel_size: Vector, classes: int) -> Batch:
    """Voxelize samples into one batch, with mean features.

    It is made on the CPU and evaluated, so a loader thread can build it without touching the GPU.

    Args:
        samples: One for each batch index.
        voxel_size: A voxel's edge: a number, or one for each axis.
        classes: How many there are.
    """
    xyz, features, labels = (
        np.concatenate([getattr(s, part) for s in samples])
        for part in ("xyz", "features", "labels")
    )
    if len(labels) != len(xyz) or ((labels < IGNORE) | (labels >= classes)).any():
        raise ValueError(f"expected one label per point, from 0 to {classes - 1} or IGNORE")
    batches = np.repeat(np.arange(len(samples)), [len(sample.xyz) for sample in samples])
    cells = ops.sparse_quantize(xyz, voxel_size, batch_indices=batches)
    x = _mean_features(cells, features)
    slots = (np.asarray(cells.inverse_rows).astype(np.int64) * classes + labels)[labels != IGNORE]
    counts = np.bincount(slots, minlength=len(x.coordinates) * classes).reshape(-1, classes)
    mx.eval(x.feats)
    return Batch(x, mx.array(counts.astype(np.float32)), cells.inverse_rows)


def cross_entropy(logits: mx.array, label_counts: mx.array, weights: mx.array) -> mx.array:
    """The summed class-weighted cross-entropy of labelled points against their voxels' scores.

    Args:
        logits: ``(voxels, classes)``.
        label_counts: ``(voxels, classes)``: the points of each class in each voxel.
        weights: ``(classes,)``: how much a point of each class counts.
    """
    return -(
        kernels.softmax(logits.astype(mx.float32), logarithm=True) * (label_counts * weights)
    ).sum()


def prefetch[K, T](make: Callable[[K], T], keys: Iterable[K], ahead: int = 2) -> Iterator[T]:
    """``make(key)`` for each key in order, worked out up to ``ahead`` early on another thread.

    Args:
        make: Makes one item.
        keys: One for each item.
        ahead: The items that may be waiting.
    """
    pending: deque[Future[T]] = deque()
    worker = ThreadPoolExecutor(1)
    try:
        for key in keys:
            pending.append(worker.submit(copy_context().run, make, key))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for unwanted in pending:
            unwanted.cancel()
        # Evaluating gives a thread a stream on the default device, which would outlive it.
        with suppress(RuntimeError):  # the interpreter is ending
            worker.submit(mx.clear_streams)
        worker.shutdown()
