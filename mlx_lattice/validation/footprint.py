"""How much memory a model needs for a voxel, and how far it looks."""

import math
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..core.records import Record, recording
from ..core.tensor import SparseTensor, sparse
from ..kernels import Array

LEVELS = 5
"""Those of a network whose rows are counted: of stride 1, 2, 4, 8 and 16."""

_GEOMETRY = 300  # bytes for a row of any level: its coordinates, its index and its tables
_LAYERS_AT_WORK = 4  # of a level's widest, beside one skip connection for each level
_USUAL_REACH = 32  # voxels


class Footprint(NamedTuple):
    """A model's ``reach`` in voxels, and the most channels that it has at each of ``LEVELS``."""

    reach: int
    widths: Array

    @classmethod
    def of(
        cls, model: Callable[[SparseTensor], SparseTensor], inputs: int, classes: int
    ) -> "Footprint":
        """From the ops of one small run, which also shows a model that gives other scores."""
        widths, strides = np.zeros(LEVELS), [1]

        def note(record: Record) -> None:
            rows = record.result.coordinates
            strides.append(strides[-1] if rows is None else max(rows.stride))
            level = min(strides[-1].bit_length(), LEVELS) - 1
            widths[level] = max(widths[level], math.prod(record.result.array.shape[1:]))

        x = SparseTensor([[0, 2**i, 0, 0] for i in range(12)], mx.zeros((12, inputs)))
        with recording(note):
            found = sparse(model(x), "the model's result").channels
        if found != classes:
            raise ValueError(f"the model must give {classes} scores for each row, got {found}")
        widths[0] = max(widths[0], inputs, classes)
        return cls(getattr(model, "reach", max(_USUAL_REACH, 2 * max(strides))), widths)

    def bytes_per_voxel(self, level_rows: Array) -> float:
        """For a scan with these rows at each level. In a sparse one, they hardly get fewer."""
        shares = np.where(self.widths > 0, level_rows / max(level_rows[0], 1), 0)
        layers = 4 * self.widths * shares
        return float(layers.sum() + _LAYERS_AT_WORK * layers.max() + _GEOMETRY * shares.sum())
