"""The pieces of ``mlx-lattice train`` and ``predict``, each usable alone."""

from .batches import Augmentation, Batch, Sample, collate, crop, cross_entropy, prefetch
from .dataset import ScanDataset, Schema
from .inference import network_input, predict
from .metrics import IGNORE, ConfusionMatrix, class_indices, class_weights
from .run import Run, Settings, load_schema
from .step import train_step
from .synthetic import synthetic_town
from .tiling import tiled_scores
from .trainer import train

__all__ = [
    "IGNORE",
    "Augmentation",
    "Batch",
    "ConfusionMatrix",
    "Run",
    "Sample",
    "ScanDataset",
    "Schema",
    "Settings",
    "class_indices",
    "class_weights",
    "collate",
    "crop",
    "cross_entropy",
    "load_schema",
    "network_input",
    "predict",
    "prefetch",
    "synthetic_town",
    "tiled_scores",
    "train",
    "train_step",
]
