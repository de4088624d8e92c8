"""The pieces of ``mlx-lattice train`` and ``predict``, each usable alone."""

from .adamw import FusedAdamW
from .batches import Augmentation, Batch, Sample, collate, crop, cross_entropy, prefetch
from .checkpoints import History
from .dataset import ScanDataset, Schema
from .inference import Prediction, network_input, predict, predict_with_confidence
from .labeller import Labeller
from .loop import fit
from .metrics import IGNORE, ConfusionMatrix, class_indices, class_weights
from .outputs import LabelledFiles, label_files
from .ranks import Ranks
from .run import Run, Settings, load_schema
from .segmentation import Segmentation
from .step import train_step
from .synthetic import synthetic_town
from .task import Task
from .tiling import tiled_scores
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
