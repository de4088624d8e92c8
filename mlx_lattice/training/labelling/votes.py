"""A label for every point of a scan in memory, in overlapping tiles if it is large."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ... import ops
from ...core.tensor import SparseTensor
from ...core.types import integer, positive
from ...io import PointCloud
from ...io.chunks import pieces
from ...kernels import Array
from ...nn.inspection import in_evaluation_mode
from ..scans.draws import GOLDEN
from ..scans.intake import column_names, feature_fields, grid_origin, point_features, standardize
from ..scans.overview import Calibration, Overview, overview_for, usable
from ..scans.schema import Schema
from ..scans.sensors import Curve, within
from ..scans.units import check_fit, check_positions, check_values
from .footprint import bytes_per_voxel, reach_of
from .tiles import Model, row_scores, tiles

VIEWS, MEMORY = 8, 1.25

_BLOCK = 2**16  # points
_SCORES = 2**20  # in a block
_ALIGNED = 256  # voxels: tiles whose origins differ by a multiple of this share their coarse cells


class Prediction(NamedTuple):
    """The points' ``labels``, and the ``confidence`` in each: its probability, from 0 to 1."""

    labels: Array
    confidence: Array


@dataclass(frozen=True)
class Intake:
    """How the points of one scan are made ready, whichever piece of it they come in."""

    schema: Schema
    overview: Overview
    curves: Mapping[str, Curve | None]

    @classmethod
    def checked(
        cls, schema: Schema, overview: Overview, calibration: Calibration | None = None
    ) -> "Intake":
        """Raises or warns of whatever in the scan does not suit the schema."""
        check_positions(overview, schema.voxel_size, 0 if schema.any_density else schema.spacing)
        if schema.any_density:
            check_fit(overview, schema.voxel_size)
        curves = (
            (calibration or Calibration(schema.features)).curves(overview)
            if schema.version > 1
            else {}
        )
        fields = feature_fields(overview.sample, schema.features, curves)
        names = column_names(fields, schema.features, schema.version)
        if len(names) != len(schema.mean):
            raise ValueError(
                f"expected {len(schema.mean)} feature values per point, got {len(names)}"
            )
        for name in fields.keys() - curves.keys():
            first, values = (
                names.index(name),
                fields[name].reshape(len(fields[name]), names.count(name)),
            )
            for i, column in enumerate(values.T, first):
                real = (
                    within(column, schema.limits[i])
                    if schema.limits
                    else np.ones(len(column), bool)
                )
                marked = 2 * real.sum() > len(column)  # otherwise it is on another scale
                check_values(
                    name, column[real] if marked else column, schema.mean[i], schema.deviation[i]
                )
        return cls(schema, overview, curves)

    @property
    def origin(self) -> Array:
        low = self.overview.in_metres(self.overview.low)
        return grid_origin(low, self.schema.voxel_size, self.schema.version)

    def __call__(self, cloud: PointCloud) -> tuple[PointCloud, Array]:
        """The usable points in metres, with the fields among the features; and a mask of them."""
        schema = self.schema
        kept = usable(cloud, schema.version, schema.preset)
        fields = feature_fields(cloud, schema.features, self.curves)
        ready = PointCloud(self.overview.in_metres(cloud.xyz), fields)
        return ready if kept.all() else ready.select(kept), kept


def _features(schema: Schema, ready: PointCloud, origin: Array) -> Array:
    features = point_features(ready, schema.features, schema.voxel_size, schema.version, origin)
    return standardize(features, schema.mean, schema.deviation, schema.limits)


def _view(
    schema: Schema, xyz: Array, origin: Array, features: mx.array, view: int
) -> tuple[SparseTensor, Array]:
    """The voxels of points, turned and lifted by steps that never repeat, and each point's row."""
    cos, sin = math.cos(view * GOLDEN * 2 * math.pi), math.sin(view * GOLDEN * 2 * math.pi)
    moved, shift = np.empty_like(xyz), np.zeros(2)
    if schema.version > 1 and view:  # about the world's origin, so that all scans share the grid
        turned = cos * origin[0] - sin * origin[1], sin * origin[0] + cos * origin[1]
        shift = np.mod(turned, _ALIGNED * np.array(schema.voxel_size[:2]))
    for begin in range(0, len(xyz), _BLOCK):
        (x, y, z), out = (xyz[begin : begin + _BLOCK] - origin).T, moved[begin : begin + _BLOCK]
        out[:, 0], out[:, 1] = cos * x - sin * y + shift[0], sin * x + cos * y + shift[1]
        out[:, 2] = z + view * GOLDEN % 1 * 8 * schema.voxel_size[2]
    cells = ops.sparse_quantize(moved, schema.voxel_size)
    del moved
    return ops.voxelize_with_quantization(cells, features), np.asarray(cells.inverse_rows)


def network_input(
    schema: Schema, cloud: PointCloud, *, units: str | None = None
) -> tuple[SparseTensor, Array]:
    """The voxels that a run's network takes, and each point's row among them.

    Args:
        schema: The run's.
        cloud: Points that all have a finite position. One that is withheld gets the row -1.
        units: Of the positions, as for ``ScanDataset``.
    """
    if not cloud.finite.all():
        raise ValueError("every point needs a finite position; take cloud.select(cloud.finite)")
    intake = Intake.checked(schema, overview_for(pieces(cloud), schema, units))
    (ready, kept), origin, rows = intake(cloud), intake.origin, np.full(len(cloud), -1, np.int32)
    x, rows[kept] = _view(schema, ready.xyz, origin, mx.array(_features(schema, ready, origin)), 0)
    return x, rows


def _probabilities(model: Model, x: SparseTensor, classes: int) -> Array:
    scores = row_scores(model, x)
    if scores.shape[1] != classes:
        raise ValueError(
            f"the model must give {classes} scores for each row, got {scores.shape[1]}"
        )
    for begin in range(0, len(scores), step := max(1, _SCORES // classes)):
        # Classes first: NumPy is slow along a short last axis.
        part = np.ascontiguousarray(scores[begin : begin + step].T)
        if not np.isfinite(part).all():
            raise ValueError("the model's scores are not finite; its weights are damaged")
        part -= part.max(axis=0)
        np.exp(part, out=part)
        scores[begin : begin + step] = (part / part.sum(axis=0)).T
    return scores


@dataclass(frozen=True)
class Voter:
    """Runs a model on points that an ``Intake`` has made ready."""

    model: Model
    schema: Schema
    views: int
    memory: float
    overlap: int

    @classmethod
    def checked(
        cls, model: Model, schema: Schema, views: int, memory: float, overlap: int | None
    ) -> "Voter":
        overlap = reach_of(model) if overlap is None else integer(overlap, "overlap")
        return cls(
            in_evaluation_mode(model),
            schema,
            integer(views, "views", 1),
            positive(memory, "memory"),
            overlap,
        )

    def _vote(self, xyz: Array, origin: Array, features: mx.array, own: Array) -> Prediction:
        """Scores are kept for each voxel, since there may be many more points."""
        classes, ballots = len(self.schema.classes), []
        for view in range(self.views):
            x, rows = _view(self.schema, xyz, origin, features, view)
            ballots.append((_probabilities(self.model, x, classes), rows[own]))
            del x, rows
            mx.clear_cache()  # MLX keeps freed buffers by size, and the next view has other sizes
        found = Prediction(np.empty(own.sum(), np.int32), np.empty(own.sum(), np.float32))
        for begin in range(0, len(found.labels), step := max(1, _SCORES // classes)):
            part = slice(begin, begin + step)
            votes = np.asarray(sum(scores.take(rows[part], axis=0) for scores, rows in ballots))
            found.labels[part] = best = votes.argmax(axis=1)
            found.confidence[part] = np.minimum(votes[np.arange(len(best)), best] / self.views, 1)
        return found

    def _tiles(self, xyz: Array, origin: Array, wanted: Array) -> Iterator[tuple[Array, Array]]:
        """``tiles``, as rows of points. They serve every view, which has about as many voxels."""
        cells = ops.sparse_quantize(xyz, self.schema.voxel_size, origin=origin.tolist())
        voxels, voxel_of = np.array(np.asarray(cells.coords)[:, 1:]), np.asarray(cells.inverse_rows)
        del cells
        cost = bytes_per_voxel(self.model, voxels) + 4 * len(self.schema.classes) * (self.views + 2)
        most = max(1, min(int(self.memory * 1e9 / cost), 2**30))
        holds_wanted = np.zeros(len(voxels), bool)
        holds_wanted[voxel_of[wanted]] = True
        for rows, own in tiles(voxels, holds_wanted, most, self.overlap):
            role = np.zeros(len(voxels), np.uint8)  # outside, in the margin, or owned
            role[rows] = 1 + own
            points = np.flatnonzero(role[voxel_of])
            yield points, (role[voxel_of[points]] == 2) & wanted[points]

    def __call__(self, ready: PointCloud, origin: Array, wanted: Array) -> Prediction:
        """Class indices. A point that is not ``wanted`` gets -1, and is only context."""
        found = Prediction(np.full(len(ready), -1, np.int32), np.zeros(len(ready), np.float32))
        if not wanted.any():
            return found
        features = _features(self.schema, ready, origin)
        mx.clear_cache()
        for rows, own in self._tiles(ready.xyz, origin, wanted):
            part = self._vote(
                ready.xyz.take(rows, axis=0), origin, mx.array(features.take(rows, axis=0)), own
            )
            found.labels[rows[own]], found.confidence[rows[own]] = part
        return found


def predict_with_confidence(
    model: Model,
    schema: Schema,
    cloud: PointCloud,
    *,
    views: int = VIEWS,
    memory: float = MEMORY,
    overlap: int | None = None,
    missing: int = 0,
    only: Array | None = None,
    units: str | None = None,
) -> Prediction:
    """One label for each point of a cloud, as from ``predict``, and the confidence in each.

    Args:
        model: A module or a loaded artifact that keeps its input's rows.
        schema: The one that it was trained with.
        cloud: The points.
        views: The rotations to average.
        memory: The GB that the network works within.
        overlap: Between tiles, in voxels.
        missing: The label of a point that gets none; its confidence is 0.
        only: A mask of the points to label.
        units: Of the positions, such as ``'ft'``.
    """
    voter = Voter.checked(model, schema, views, memory, overlap)
    if only is not None and (np.shape(only) != (len(cloud),) or np.asarray(only).dtype != bool):
        raise ValueError(f"only must be a mask with one bool for each of {len(cloud)} points")
    intake = Intake.checked(schema, overview_for(pieces(cloud), schema, units))
    ready, kept = intake(cloud)
    wanted = np.ones(len(ready), bool) if only is None else np.asarray(only)[kept]
    indices, confidence = voter(ready, intake.origin, wanted)
    found = Prediction(np.full(len(cloud), missing, np.int64), np.zeros(len(cloud), np.float32))
    found.labels[kept], found.confidence[kept] = (
        np.array([*schema.classes, missing])[indices],
        confidence,
    )
    return found


def predict(
    model: Model,
    schema: Schema,
    cloud: PointCloud,
    *,
    views: int = VIEWS,
    memory: float = MEMORY,
    overlap: int | None = None,
    missing: int = 0,
    only: Array | None = None,
    units: str | None = None,
) -> Array:
    """One label for each point of a cloud in memory, in order. ``Labeller`` streams files.

    Args:
        model: A module or a loaded artifact that keeps its input's rows. It runs as in evaluation
            mode, and is not changed.
        schema: The one that it was trained with.
        cloud: The points.
        views: Probabilities are averaged over this many rotations, whose differing grids also tell
            apart points that share a voxel.
        memory: The GB that the network works within. The points take about 200 bytes each besides.
        overlap: Between tiles, in voxels. By default two cells of a ``MinkUNet``'s coarsest level,
            or else 32.
        missing: The label of a point that is withheld or has no finite position.
        only: A mask. Other points serve as context, and get ``missing``.
        units: Of the positions, as for ``ScanDataset``.
    """
    options: dict[str, Any] = {"views": views, "memory": memory, "overlap": overlap, "units": units}
    return predict_with_confidence(
        model, schema, cloud, missing=missing, only=only, **options
    ).labels
