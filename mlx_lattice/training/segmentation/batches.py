"""From samples of labelled points to the batches that a network trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from ...core.points import Vector
from ...core.tensor import SparseTensor
from ...kernels import Array
from ...ops.build import mean_voxels
from ..metrics import IGNORE

_WAVELENGTH, _AMPLITUDE, _BENT_FROM = 20, 2.5, (3.6, 9.6)  # in voxel widths


@dataclass(frozen=True)
class Sample:
    """Positions ``(N, 3)``, features ``(N, C)`` and class indices, which may be ``IGNORE``.

    Args:
        xyz: The positions.
        features: The standardized features, as the network takes them.
        labels: The ``(N,)`` class indices.
    """

    xyz: Array
    features: Array
    labels: Array


def _rows_of(sample: Sample, rows: Array) -> Sample:
    return Sample(
        *(part.take(rows, axis=0) for part in (sample.xyz, sample.features, sample.labels))
    )


def crop(sample: Sample, centre: Sequence[float] | Array, radius: float) -> Sample:
    """The points in an upright cylinder, with its centre moved to the origin.

    Args:
        sample: The points to cut from.
        centre: x, y and z.
        radius: The cylinder's radius.
    """
    xyz = sample.xyz - np.asarray(centre)
    rows = np.flatnonzero(xyz[:, 0] ** 2 + xyz[:, 1] ** 2 <= radius**2)
    return _rows_of(replace(sample, xyz=xyz), rows)


def thinned(sample: Sample, rng: np.random.Generator) -> Sample:
    """As a survey with down to a third of the points would see it."""
    rows = np.flatnonzero(rng.random(len(sample.xyz)) < 0.3 ** rng.random())
    return _rows_of(sample, rows) if len(rows) else sample


def bent(sample: Sample, heights: Array, width: float, rng: np.random.Generator) -> Sample:
    """With waves in all that stands well above the terrain. ``width`` is that of a voxel."""
    directions = rng.normal(0, 2 * np.pi / (_WAVELENGTH * width), (2, 4))
    waves = np.sin(sample.xyz[:, :2] @ directions + rng.uniform(0, 2 * np.pi, 4)).sum(axis=1)
    amplitudes = _AMPLITUDE * width * rng.random() * np.interp(heights / width, _BENT_FROM, (0, 1))
    return replace(sample, xyz=sample.xyz + np.outer(waves * amplitudes, (0, 0, 1)))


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
        point_rows: The voxel of each point.
    """

    x: SparseTensor
    label_counts: mx.array
    point_rows: mx.array


def collate(samples: Sequence[Sample], voxel_size: Vector, classes: int) -> Batch:
    """Voxelize samples into one batch, with mean features.

    It is made on the CPU and evaluated, so a loader thread can build it without touching the GPU.

    Args:
        samples: One for each batch index.
        voxel_size: A voxel's edge: a number, or one for each axis.
        classes: The number of classes.
    """
    xyz, features, labels = (
        np.concatenate([getattr(s, part) for s in samples])
        for part in ("xyz", "features", "labels")
    )
    if len(labels) != len(xyz) or ((labels < IGNORE) | (labels >= classes)).any():
        raise ValueError(f"expected one label per point, from 0 to {classes - 1} or IGNORE")
    batches = np.repeat(np.arange(len(samples)), [len(sample.xyz) for sample in samples])
    x, rows = mean_voxels(xyz, features, voxel_size, batches)
    slots = (np.asarray(rows).astype(np.int64) * classes + labels)[labels != IGNORE]
    counts = np.bincount(slots, minlength=len(x.coordinates) * classes).reshape(-1, classes)
    return Batch(x, mx.array(counts.astype(np.float32)), rows)
