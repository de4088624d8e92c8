"""The pieces of ``mlx-lattice train`` and ``predict``, each usable alone."""

from .labelling.labeller import Labeller, predict, predict_with_confidence
from .labelling.outputs import FailedScans, LabelledFiles, label_files
from .labelling.tiles import tiled_scores
from .labelling.votes import Prediction, network_input
from .loop.checkpoints import History
from .loop.fit import fit
from .loop.optimizer import FusedAdamW
from .loop.ranks import Ranks
from .loop.task import Task
from .metrics import IGNORE, ConfusionMatrix, class_indices, class_weights
from .runs.run import Run, load_schema
from .runs.settings import Settings
from .scans.schema import Schema
from .segmentation.batches import Augmentation, Batch, Sample, collate, crop
from .segmentation.dataset import ScanDataset
from .segmentation.objective import Segmentation, cross_entropy, train_step
from .stages import prefetch
from .synthetic import synthetic_town
from .trainer import train

__all__ = [
    "IGNORE",
    "Augmentation",
    "Batch",
    "ConfusionMatrix",
    "FailedScans",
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
