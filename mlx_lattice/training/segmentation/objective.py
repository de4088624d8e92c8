"""Labelling the points of scans, as a task for the training loop."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn import Module
from mlx.optimizers import Optimizer

from ...clouds.roles import RGB, plain
from ...core.tensor import SparseTensor, sparse
from ...kernels import Array, backend_info, softmax, to_numpy
from ...ops import linear_features
from ..loop.ranks import Ranks
from ..loop.step import Step, descend
from ..loop.task import Task
from ..metrics import ConfusionMatrix, class_weights
from ..runs.networks import row_scores
from ..runs.settings import Settings
from ..scans.heights import ABOVE_TERRAIN, SHAPE_COLUMNS
from ..scans.intake import HEIGHT
from ..scans.presets import PRESETS, Preset
from ..scans.sensors import RETURNS
from .batches import Augmentation, Batch, Sample, bent, collate, thinned
from .dataset import ScanDataset

_OVERLAP_WEIGHT = 1.5
_MOST_LOADERS = 8
_BENT_SHARE, _THINNED_SHARE = 0.5, 0.4  # of the crops
_VALIDATION_CROPS = 32
_WARM_UP = 0.05  # of the steps


def cross_entropy(logits: mx.array, label_counts: mx.array, weights: mx.array) -> mx.array:
    """The summed class-weighted cross-entropy of labelled points against their voxels' scores.

    Args:
        logits: ``(voxels, classes)``.
        label_counts: ``(voxels, classes)``: the points of each class in each voxel.
        weights: ``(classes,)``: how much a point of each class counts.
    """
    return -(softmax(logits.astype(mx.float32), logarithm=True) * (label_counts * weights)).sum()


def _overlaps(logits: mx.array, label_counts: mx.array, sets: mx.array | None) -> mx.array:
    """Per class, the expected numbers of points that are hits, are predicted, and are true."""
    chances = softmax(logits.astype(mx.float32))
    exact = label_counts if sets is None else label_counts[:, : logits.shape[1]]
    judged = exact.sum(axis=1, keepdims=True)
    if sets is not None:  # such a point counts against the classes that it cannot be
        judged = judged + linear_features(label_counts[:, logits.shape[1] :], (1 - sets).T, None)
    return mx.stack([part.sum(axis=0) for part in (chances * exact, chances * judged, exact)])


def _with_sets(logits: mx.array, sets: mx.array) -> mx.array:
    """The logarithms of each class's probability, and then of each set's."""
    own = softmax(logits.astype(mx.float32), logarithm=True)
    together = linear_features(softmax(logits.astype(mx.float32)), sets, None)
    return mx.concatenate([own, mx.log(together + 1e-12)], axis=1)


def _loss_share(
    model: Any, batch: Batch, weights: mx.array, ranks: Ranks, sets: mx.array | None = None
) -> mx.array:
    """This rank's part of the mean weighted cross-entropy plus the soft IoU loss of all points.

    ``sets`` is ``(sets, classes)``, with 1 where a set of allowed classes holds a class.
    """
    mass = mx.maximum(ranks.total((batch.label_counts * weights).sum()), 1e-12)
    logits = sparse(model(batch.x), "the model's result").values
    rows, labels = batch.label_counts.shape
    if logits.shape != (shape := (rows, labels - (0 if sets is None else len(sets)))):
        raise ValueError(f"the model must give scores of shape {shape}, got {logits.shape}")
    if sets is None:
        entropy = cross_entropy(logits, batch.label_counts, weights) / mass
    else:
        entropy = -(_with_sets(logits, sets) * (batch.label_counts * weights)).sum() / mass
    own = _overlaps(logits, batch.label_counts, sets)
    fixed = mx.stop_gradient(own)
    hits, predicted, true = ranks.total(fixed) + (own - fixed)
    missed = mx.where(true > 0, 1 - hits / mx.maximum(predicted + true - hits, 1), 0)
    overlap = _OVERLAP_WEIGHT * missed.sum() / mx.maximum((true > 0).sum(), 1)
    # Every rank holds the whole of this term, but only its own share of the gradient.
    return entropy + overlap - (mx.stop_gradient(overlap) if ranks.rank else 0)


def train_step(
    model: Module,
    optimizer: Optimizer,
    batch: Batch,
    weights: mx.array,
    *,
    dtype: mx.Dtype = mx.float32,
    group: Any = None,
) -> float:
    """Descend the labelled points' mean weighted cross-entropy plus soft IoU loss, and return it.

    A loss or gradient that is not finite raises FloatingPointError. After any error, the weights,
    the running statistics and the optimizer are as they were.

    Args:
        model: Maps ``batch.x`` to a score for each class on the same rows.
        optimizer: Any of MLX's, with parameter groups too.
        batch: A batch from ``collate``.
        weights: ``(classes,)``, as from ``class_weights``.
        dtype: The type of the features.
        group: An ``mx.distributed`` group. The mean is then over every rank's points.
    """
    return build_step(model, optimizer, batch, weights, dtype, group).start().finish()


def build_step(
    model: Module,
    optimizer: Optimizer,
    batch: Batch,
    weights: mx.array,
    dtype: mx.Dtype = mx.float32,
    group: Any = None,
) -> Step:
    """The graph of ``train_step``, with nothing evaluated."""

    ranks, cast = Ranks(group), replace(batch, x=batch.x.astype(dtype))
    return descend(model, optimizer, lambda: _loss_share(model, cast, weights, ranks), dtype, ranks)


def _loader_threads() -> int:
    """A GPU leaves the cores to the loader. On the CPU, a batch is about a tenth of a step."""
    info = backend_info()
    wanted: int = info["threads"] - 1 if info["device"] == "gpu" else info["threads"] // 4
    return min(max(wanted, 1), _MOST_LOADERS)


def _disturbances(names: list[str], preset: Preset) -> list[tuple[Array, float, float]]:
    """Columns, how often a crop goes without them, and how far their gain and level stray."""
    surface = np.flatnonzero(np.equal(names, HEIGHT))[-SHAPE_COLUMNS:]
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
        prepare: What a loader thread calls with each batch's tensor, as ``MinkUNet.prepare``.
    """

    def __init__(
        self,
        dataset: ScanDataset,
        settings: Settings,
        validation: ScanDataset | None = None,
        prepare: Callable[[SparseTensor], object] | None = None,
    ) -> None:
        if validation and validation.schema.classes != dataset.schema.classes:
            raise ValueError("the validation scans have other classes; pass like=dataset.schema")
        self._dataset, self._settings, self._validation = dataset, settings, validation
        self._prepare, schema = prepare, dataset.schema
        self._preset, names = PRESETS[schema.preset], list(map(plain, dataset.column_names))
        weights = class_weights(dataset.class_counts, schema.recipe.weight_power)
        sets = [np.isin(schema.classes, allowed) for allowed in dataset.label_sets.values()]
        self._sets = mx.array(np.array(sets, np.float32)) if sets else None
        self._weights = mx.array(np.float32([*weights, *np.ones(len(sets))]))
        self._augment = Augmentation(jitter=0.02 * schema.voxel_size[0])
        self._sensors = []
        if schema.recipe.reads_meanings:
            self._augment = replace(self._augment, tilt=self._preset.tilt)
            self._sensors = _disturbances(names, self._preset)
        self._varies_shapes = schema.recipe.varies_shapes and self._preset.varies_shapes
        self._height = names.index(HEIGHT) + ABOVE_TERRAIN if HEIGHT in names else None
        self.loader_threads = _loader_threads()

    def _crop(self, dataset: ScanDataset, rng: np.random.Generator) -> Sample:
        voxels, radius = self._settings.crop_voxels, dataset.radius_for(self._settings.crop_voxels)
        share = 0 if dataset.schema.any_density else self._preset.even
        if share == 1 or (share > 0 and rng.random() < share):
            return dataset.sample(rng, radius)
        return dataset.sample(rng, 1.5 * radius, voxels=voxels)

    def _from_another_place(self, sample: Sample, rng: np.random.Generator) -> Sample:
        if not self._varies_shapes:
            return sample
        schema, column = self._dataset.schema, self._height
        if column and rng.random() < _BENT_SHARE:
            logarithms = sample.features[:, column] * schema.deviation[column] + schema.mean[column]
            heights = np.expm1(logarithms) * schema.voxel_size[2]
            sample = bent(sample, heights, schema.voxel_size[0], rng)
        return thinned(sample, rng) if rng.random() < _THINNED_SHARE else sample

    def _from_another_sensor(self, sample: Sample, rng: np.random.Generator) -> Sample:
        gain = np.ones(sample.features.shape[1], np.float32)
        shift = np.zeros_like(gain)
        for columns, chance, stray in self._sensors:
            if rng.random() < chance:
                gain[columns] = 0
            elif stray:
                gain[columns] = 1 + stray * rng.uniform(-1, 1)
                shift[columns] = rng.normal(0, stray)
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
            varied = self._from_another_place(self._crop(self._dataset, rng), rng)
            moved = self._augment(varied, rng)
            samples.append(self._from_another_sensor(moved, rng))
        batch = collate(samples, schema.voxel_size, len(self._weights))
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
        return _loss_share(model, batch, self._weights, ranks, self._sets)

    def before_step(self, step: int, model: Module, optimizer: Optimizer) -> None:
        """Sets the learning rate. Parameter groups keep their own.

        Args:
            step: The number of steps done before this one.
            model: The network.
            optimizer: The optimizer whose rate to set.
        """
        steps, peak = self._settings.steps, self._settings.learning_rate
        if not hasattr(optimizer, "optimizers"):
            warmth = min(1, (step + 1) / (_WARM_UP * steps))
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
            scores = to_numpy(row_scores(model, batch.x))
            predicted = scores.argmax(axis=1)[np.asarray(batch.point_rows)]
            matrix.update(np.concatenate([sample.labels for sample in samples]), predicted)
        return {"miou": matrix.miou, "accuracy": matrix.accuracy}
