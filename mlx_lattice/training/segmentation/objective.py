"""Labelling the points of scans, as a task for the training loop."""

import math
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn import Module
from mlx.optimizers import Optimizer

from ...io.colour import RGB
from ...kernels import Array
from ..labelling.tiles import row_scores
from ..loop.ranks import Ranks
from ..loop.task import Task
from ..metrics import ConfusionMatrix, class_weights
from ..runs.settings import Settings
from ..scans import surfaces
from ..scans.fields import plain
from ..scans.intake import HEIGHT
from ..scans.presets import PRESETS, Preset
from ..scans.sensors import RETURNS
from .batches import Augmentation, Batch, Sample, collate
from .dataset import ScanDataset
from .losses import segmentation_share

_VALIDATION_CROPS = 32


def _disturbances(names: list[str], preset: Preset) -> list[tuple[Array, float, float]]:
    """Columns, how often a crop goes without them, and how far their gain and level stray."""
    surface = np.flatnonzero(np.equal(names, HEIGHT))[-surfaces.COLUMNS :]
    found = [
        (np.flatnonzero(np.isin(names, "intensity")), *preset.intensity),
        (np.flatnonzero(np.isin(names, RETURNS)), 0.1, 0.0),
        (np.flatnonzero(np.isin(names, (*RGB, "nir"))), 0.1, 0.2),
        (surface, *preset.surface),
    ]
    return [each for each in found if len(each[0])]


class Segmentation(Task[Batch]):
    """Random crops of labelled scans, with a loss of cross-entropy and soft IoU.

    Args:
        dataset: The scans to train on.
        settings: Gives the seed, the crops, and the steps and the peak of the learning rate, which
            follows a cosine after a short warm-up.
        validation: Scans that ``metrics`` scores, always on the same crops.
        prepare: Is called with each batch's tensor on the loader thread, as ``MinkUNet.prepare``.
    """

    def __init__(
        self,
        dataset: ScanDataset,
        settings: Settings,
        validation: ScanDataset | None = None,
        prepare: Any = None,
    ) -> None:
        if validation and validation.schema.classes != dataset.schema.classes:
            raise ValueError("the validation scans have other classes; pass like=dataset.schema")
        self._dataset, self._settings, self._validation = dataset, settings, validation
        self._prepare, schema = prepare, dataset.schema
        self._preset, names = PRESETS[schema.preset], list(map(plain, dataset.column_names))
        power = 0.3 if schema.version > 1 else 0.4
        self._weights = mx.array(class_weights(dataset.class_counts, power))
        self._augment = Augmentation(jitter=0.02 * schema.voxel_size[0])
        if schema.version > 1:
            self._augment = replace(self._augment, tilt=self._preset.tilt)
        self._sensors = _disturbances(names, self._preset) if schema.version > 1 else []

    def _crop(self, dataset: ScanDataset, rng: np.random.Generator) -> Sample:
        voxels, radius = self._settings.crop_voxels, dataset.radius_for(self._settings.crop_voxels)
        if self._preset.even and not dataset.schema.any_density:
            return dataset.sample(rng, radius)
        return dataset.sample(rng, 1.5 * radius, voxels=voxels)

    def _from_another_sensor(self, sample: Sample, rng: np.random.Generator) -> Sample:
        gain, shift = (
            np.ones(sample.features.shape[1], "f4"),
            np.zeros(sample.features.shape[1], "f4"),
        )
        for columns, chance, stray in self._sensors:
            if rng.random() < chance:
                gain[columns] = 0
            elif stray:
                gain[columns], shift[columns] = (
                    1 + stray * rng.uniform(-1, 1),
                    rng.normal(0, stray),
                )
        return replace(sample, features=sample.features * gain + shift) if self._sensors else sample

    def batch(self, step: int, rank: int) -> Batch:
        """Augmented crops as voxels.

        Each crop has its own generator, so a resumed or a distributed run draws the same.

        Args:
            step: The number of steps done before this one.
            rank: This process's number, from 0.
        """
        settings, schema, samples = self._settings, self._dataset.schema, []
        for crop in range(rank * settings.crops, (rank + 1) * settings.crops):
            rng = np.random.default_rng([settings.seed, step, crop])
            moved = self._augment(self._crop(self._dataset, rng), rng)
            samples.append(self._from_another_sensor(moved, rng))
        batch = collate(samples, schema.voxel_size, len(schema.classes))
        if self._prepare:
            self._prepare(batch.x)
        return batch

    def loss(self, model: Any, batch: Batch) -> mx.array:
        """The points' mean weighted cross-entropy, plus their soft IoU loss.

        Args:
            model: The network.
            batch: What ``batch`` gave.
        """
        return self.loss_share(model, batch, Ranks())

    def loss_share(self, model: Any, batch: Batch, ranks: Ranks) -> mx.array:
        """A rank counts by its labelled points, and the IoU is that of all ranks' points.

        Args:
            model: The network.
            batch: What ``batch`` gave.
            ranks: The processes of the run.
        """
        return segmentation_share(model, batch, self._weights, ranks)

    def before_step(self, step: int, model: Module, optimizer: Optimizer) -> None:
        """Sets the learning rate. Parameter groups keep their own.

        Args:
            step: The number of steps done before this one.
            model: The network.
            optimizer: The loop's.
        """
        steps, peak = self._settings.steps, self._settings.learning_rate
        if not hasattr(optimizer, "optimizers"):
            warmth = min(1, (step + 1) / (0.05 * steps))
            optimizer.learning_rate = peak * warmth * (1 + math.cos(math.pi * step / steps)) / 2

    def metrics(self, model: Any) -> dict[str, float]:
        """``miou`` and ``accuracy`` on the validation crops."""
        if not self._validation:
            return {}
        schema = self._validation.schema
        matrix = ConfusionMatrix(range(len(schema.classes)))
        for first in range(0, _VALIDATION_CROPS, 4):
            samples = [
                self._crop(self._validation, np.random.default_rng(first + i)) for i in range(4)
            ]
            batch = collate(samples, schema.voxel_size, len(schema.classes))
            predicted = row_scores(model, batch.x).argmax(axis=1)[np.asarray(batch.point_rows)]
            matrix.update(np.concatenate([sample.labels for sample in samples]), predicted)
        return {"miou": matrix.miou, "accuracy": matrix.accuracy}
