"""The pieces of ``mlx-lattice train`` and ``predict``, each usable alone."""

from .labelling.labeller import Labeller
from .labelling.outputs import LabelledFiles, label_files
from .labelling.tiles import tiled_scores
from .labelling.votes import Prediction, network_input, predict, predict_with_confidence
from .loop.adamw import FusedAdamW
from .loop.checkpoints import History
from .loop.fit import fit
from .loop.ranks import Ranks
from .loop.step import train_step
from .loop.task import Task
from .metrics import IGNORE, ConfusionMatrix, class_indices, class_weights
from .runs.run import Run, Settings, load_schema
from .segmentation.batches import (
    Augmentation,
    Batch,
    Sample,
    collate,
    crop,
    cross_entropy,
    prefetch,
)
from .segmentation.dataset import ScanDataset, Schema
from .segmentation.objective import Segmentation
from .synthetic import synthetic_town
from .trainer import train

__all__ = [
    "IGNORE",
    "Augmentation",
    "Batch",
    "ConfusionMatrix",
    "FusedAdamW",
    "History",
    "LabelledFiles",
    "Labeller",
    "Prediction",
    "Ranks",
    "Run",
    "Sample",
    "ScanDataset",
    "Schema",
    "Segmentation",
    "Settings",
    "Task",
    "class_indices",
    "class_weights",
    "collate",
    "crop",
    "cross_entropy",
    "fit",
    "label_files",
    "load_schema",
    "network_input",
    "predict",
    "predict_with_confidence",
    "prefetch",
    "synthetic_town",
    "tiled_scores",
    "train",
    "train_step",
]
