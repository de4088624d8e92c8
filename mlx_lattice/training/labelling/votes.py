"""Rotated views of some points, and the sum of what a network says of them."""

import math
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...core.tensor import SparseTensor
from ...core.types import ArrayLike
from ...io import PointCloud
from ...io.chunks import pieces
from ...kernels import Array, RowMap, gather_rows, join_rows, softmax
from ...ops.build import mean_voxels
from ..runs.networks import Model, row_scores
from ..scans.intake import Intake, grid_origin, standardize
from ..scans.overview import GOLDEN, Overview, usable_points
from ..scans.schema import Schema
from ..scans.sensors import Calibration

_BLOCK = 2**14  # points, which stay in the cache
_ALIGNED = 256  # voxels: tiles whose origins differ by a multiple of this share their coarse cells
_LIFT = 8  # voxels


class Prediction(NamedTuple):
    """The points' ``labels``, and the ``confidence`` in each: its probability, from 0 to 1."""

    labels: Array
    confidence: Array


def view_of(
    schema: Schema, xyz: Array, origin: Array, features: ArrayLike, number: int
) -> tuple[SparseTensor, mx.array]:
    """The voxels of points, turned and lifted by steps that never repeat, and each point's row."""
    cos, sin = math.cos(number * GOLDEN * 2 * math.pi), math.sin(number * GOLDEN * 2 * math.pi)
    moved, shift = np.empty((len(xyz), 3)), np.zeros(2)
    if schema.recipe.has_shared_grid and number:  # turned about the world's origin
        turned = cos * origin[0] - sin * origin[1], sin * origin[0] + cos * origin[1]
        shift = np.mod(turned, _ALIGNED * np.array(schema.voxel_size[:2]))
    lift = number * GOLDEN % 1 * _LIFT * schema.voxel_size[2]
    for begin in range(0, len(xyz), _BLOCK):
        block, out = xyz[begin : begin + _BLOCK], moved[begin : begin + _BLOCK]
        x, y, z = (along - start for along, start in zip(block.T, origin))
        out[:, 0] = cos * x - sin * y + shift[0]
        out[:, 1] = sin * x + cos * y + shift[1]
        out[:, 2] = z + lift
    return mean_voxels(moved, features, schema.voxel_size)


def with_votes(votes: mx.array | None, model: Model, x: SparseTensor, rows: mx.array) -> mx.array:
    """The sum so far, plus the probabilities of the points in these rows, on the device."""
    chances, points = softmax(row_scores(model, x)), RowMap.trusted(rows, len(x.coordinates))
    if votes is None:
        return gather_rows(chances, points)
    return join_rows(votes, chances, "add", (None, points))


def winners(votes: Array, views: int) -> Prediction:
    """The class indices that have the most of the ``(points, classes)`` votes."""
    best = votes.argmax(axis=1)
    confidence = np.take_along_axis(votes, best[:, None], axis=1)[:, 0] / views
    if not np.isfinite(confidence).all():
        raise ValueError("the model's scores are not finite; its weights are damaged")
    return Prediction(best.astype(np.int32), np.minimum(confidence, 1))


def network_input(
    schema: Schema, cloud: PointCloud, *, units: str | None = None
) -> tuple[SparseTensor, Array]:
    """The voxels that a run's network takes, and each point's row among them.

    Args:
        schema: The run's schema.
        cloud: Points that all have a finite position. One that is withheld gets the row -1.
        units: The unit of the positions, as for ``ScanDataset``.
    """
    if not cloud.finite.all():
        raise ValueError("every point needs a finite position; take cloud.select(cloud.finite)")
    kept = usable_points(cloud, schema.recipe, schema.preset)
    usable = cloud if kept.all() else cloud.select(kept)
    overview = Overview.of(None, pieces(usable), schema.recipe, units)
    intake = Intake.checked(schema, overview, Calibration(schema.features))
    xyz, features = intake.of_scan(usable, overview, schema)
    origin = grid_origin(overview.low, schema)
    x, found = view_of(schema, xyz, origin, standardize(features, schema), 0)
    rows = np.full(len(cloud), -1, np.int32)
    rows[kept] = np.asarray(found)
    return x, rows
