"""A model with all that it takes to label scans of any size."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ...clouds.units import parse_units
from ...core.types import integer, positive
from ...defaults import MEMORY, VIEWS
from ...io import PointCloud
from ...io.chunks import Repeatable, pieces
from ...io.problems import FileError
from ...kernels import Array
from ...ops.spacing import highest_corner, lowest_corner
from ...storage.files import PathLike, identity
from ...storage.store import Store
from ..runs.networks import Model
from ..runs.run import Run, is_bundle, open_bundle
from ..scans.cells import StoredScan, noise_marks
from ..scans.intake import Intake
from ..scans.schema import Schema
from ..scans.sensors import Calibration
from ..scans.survey import CHUNK, Group, StoredGroup, Survey
from ..stages import Stages
from .pipeline import Labels, Pipeline
from .votes import Prediction

type Labelled = Iterable[tuple[PointCloud, Prediction]]
type Chunks = Callable[[], Iterable[PointCloud]]
type Mask = Callable[[PointCloud], Array]


def _box_around(parts: Iterable[Array]) -> Array:
    box = np.array([[np.inf] * 3, [-np.inf] * 3])
    for xyz in filter(len, parts):
        box = np.array(
            [np.minimum(box[0], lowest_corner(xyz)), np.maximum(box[1], highest_corner(xyz))]
        )
    return box


@dataclass(frozen=True)
class Labeller:
    """A model with all that it takes to label files. Memory does not depend on their size.

    Args:
        model: A module or a loaded artifact that keeps its input's rows.
        schema: The schema that it was trained with.
        views: The number of rotations to average.
        memory: The GB for all work in flight. Text, PCD, E57, PTX and NumPy files are held whole
            besides.
        overlap: The voxels that a tile sees beyond its own; by default the model's ``reach``, or
            at least 32.
        missing: The label of a point that has no finite position.
        units: The unit of the positions, such as ``'ft'``; by default the file's own, or metres.
        reading: Keywords for ``io.read_points``.
        progress: Whether to show a bar.
        training_units: The units that the training scans were said to be in; by default the
            schema's. Unless they are metres, a scan that names no unit is refused.
        relabel: Whether to label every point anew. Otherwise points that LAS's classes mark as
            noise keep their mark and are no context, and ``label_files`` keeps every class that
            the model cannot give.
        name: The model's name, which the files that it labels record.
    """

    model: Model
    schema: Schema
    views: int = VIEWS
    memory: float = MEMORY
    overlap: int | None = None
    missing: int = 0
    units: str | None = None
    reading: Mapping[str, Any] = field(default_factory=dict)
    progress: bool = False
    training_units: str | None = None
    relabel: bool = False
    name: str = ""

    def __post_init__(self) -> None:
        integer(self.views, "views", 1)
        positive(self.memory, "memory")
        integer(self.overlap or 0, "overlap", 0, 2**30)
        integer(self.missing, "missing", -(2**63), 2**63 - 1)
        parse_units(self.units or "m")

    @classmethod
    def open(cls, source: PathLike, *, best: bool = False, **options: Any) -> "Labeller":
        """The model of a run folder, of a bundle from ``export``, or of ``builtin:airborne``.

        Args:
            source: The folder, or the name.
            best: For a run, whether to take the weights that scored best on ``val``.
            options: The other arguments of the class.
        """
        if is_bundle(source):
            if best:
                raise ValueError(
                    f"{source} is a bundle, with one set of weights; `best` is for runs"
                )
            model, schema, missing = open_bundle(source)
        else:
            run = Run.open(source)
            model, schema = run.model(best=best), run.schema
            missing = run.settings.ignore_label or 0
        return cls(
            model, schema, **{"missing": missing, "name": Path(source).absolute().name, **options}
        )

    def neighbourhood(self, scans: Sequence[Path]) -> Survey:
        """For ``label``: the ``scans`` that give each other context."""
        units = self.training_units or self.schema.training_units
        schema = replace(self.schema, training_units=units)
        return Survey(list(map(Path, scans)), schema, self.units, self.reading, not self.relabel)

    def _pipeline(self) -> Pipeline:
        return Pipeline(self.model, self.schema, self.views, self.memory, self.overlap)

    def _labelled(
        self, labels: Labels, scan: StoredScan, chunks: Chunks, only: Mask | None
    ) -> Iterator[tuple[PointCloud, Prediction]]:
        codes = np.array([*self.schema.classes, self.missing])
        for number, (chunk, size) in enumerate(zip_longest(chunks(), scan.chunk_sizes)):
            if chunk is None or len(chunk) != size:
                raise FileError(f"{scan.overview.path} changed while it was labelled")
            indices, confidence = labels.of_chunk(scan, number)
            found = codes[indices]
            if not self.relabel:
                marks = noise_marks(chunk, self.schema)
                found = np.where(marks > 0, marks, found)
            if only:
                is_left_out = ~np.asarray(only(chunk))
                found[is_left_out], confidence[is_left_out] = self.missing, 0
            yield replace(chunk), Prediction(found, confidence)

    def _label_cloud(self, cloud: PointCloud, only: Array | None) -> Prediction:
        pipeline, chunks = self._pipeline(), list(pieces(cloud, CHUNK))
        if only is not None:
            pipeline.wanted[None] = _box_around([cloud.xyz[only & cloud.finite]])
        store = pipeline.new_store()
        scan = StoredScan(None, chunks, self.schema, self.units, store, not self.relabel)
        intake = Intake.checked(self.schema, scan.overview, Calibration(self.schema.features))
        with Stages() as stages:
            (labels,) = pipeline.run(iter([StoredGroup([scan], [], {scan: intake})]), stages)
        parts = (found for _, found in self._labelled(labels, scan, lambda: chunks, None))
        whole = Prediction(*map(np.concatenate, zip(*parts)))
        if only is not None:
            whole.labels[~np.asarray(only)], whole.confidence[~np.asarray(only)] = self.missing, 0
        return whole

    def label(
        self,
        path: PathLike,
        among: Survey | None = None,
        *,
        scratch: Path | None = None,
        only: Mask | None = None,
    ) -> Labelled:
        """Label a scan, and give its chunks in order, each with its ``Prediction``.

        The work is done at once. The result reads the scan again each time that it is gone through.

        Args:
            path: The scan.
            among: The survey from ``neighbourhood``, if the scan is one of several.
            scratch: The folder for the points, which take about 50 bytes each; by default the
                temporary one.
            only: Gives for a chunk the mask of the points to label. The others get ``missing``.
        """
        survey = among or self.neighbourhood([Path(path)])
        scan = next((own for own in survey.scans if identity(own) == identity(Path(path))), None)
        if scan is None:
            raise ValueError(f"{path} is not one of the scans of `among`")
        survey.scratch, masks = scratch, {scan: only} if only else {}
        with Stages() as stages:
            found = label_survey(
                self, survey, stages, lambda margin: [survey.group_of(scan, margin)], masks
            )
            return dict(found)[scan]


def label_survey(
    labeller: Labeller,
    survey: Survey,
    stages: Stages,
    choose: Callable[[float], Sequence[Group]] | None = None,
    masks: Mapping[Path, Mask] | None = None,
) -> Iterator[tuple[Path, Labelled]]:
    """Each scan of a survey with what ``label`` gives for it, in the order of their places.

    ``choose`` gives the groups to label, for a margin in metres; by default all. ``masks`` has
    for some scans the ``only`` of ``label``.
    """
    masks, pipeline = masks or {}, labeller._pipeline()
    survey.guard = stages.while_running
    groups = (choose or survey.groups)(pipeline.margin)
    for own, mask in masks.items():
        pipeline.wanted[own] = _box_around(c.xyz[mask(c) & c.finite] for c in survey.chunks(own))
    bar = tqdm(
        None, "labelling", None, False, unit_scale=True, delay=1, disable=not labeller.progress
    )
    pipeline.advance = stages.enter_context(bar).update
    pipeline.new_store = partial(Store, survey.scratch)
    pipeline.failures = survey.failures
    for labels in pipeline.run(survey.read(groups), stages):
        for scan in labels.group.members:
            path = scan.overview.path
            assert path
            chunks = partial(survey.chunks, path)
            one_pass = partial(labeller._labelled, labels, scan, chunks, masks.get(path))
            yield path, Repeatable(one_pass)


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
    relabel: bool = False,
) -> Prediction:
    """One label for each point of a cloud, as from ``predict``, and the confidence in each.

    Args:
        model: A module or a loaded artifact that keeps its input's rows.
        schema: The schema that it was trained with.
        cloud: The points.
        views: The number of rotations to average.
        memory: The GB for all work in flight.
        overlap: The voxels that a tile sees beyond its own.
        missing: The label of a point that gets none; its confidence is 0.
        only: A mask of the points to label.
        units: The unit of the positions, such as ``'ft'``.
        relabel: Whether to label the points that are marked as noise too.
    """
    if only is not None and (np.shape(only) != (len(cloud),) or np.asarray(only).dtype != bool):
        raise ValueError(f"only must be a mask with one bool for each of {len(cloud)} points")
    labeller = Labeller(model, schema, views, memory, overlap, missing, units, relabel=relabel)
    return labeller._label_cloud(cloud, only)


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
    relabel: bool = False,
) -> Array:
    """One label for each point of a cloud in memory, in order. ``Labeller`` streams files.

    Args:
        model: A module or a loaded artifact that keeps its input's rows. It runs as in evaluation
            mode, and is not changed.
        schema: The schema that it was trained with.
        cloud: The points.
        views: Probabilities are averaged over this many rotations, whose differing grids also tell
            apart points that share a voxel.
        memory: The GB for all work in flight. The points take about 50 bytes each besides.
        overlap: The voxels that a tile sees beyond its own; by default the model's ``reach``, or
            at least 32.
        missing: The label of a point that is withheld or has no finite position.
        only: A mask. Other points serve as context, and get ``missing``.
        units: The unit of the positions, as for ``ScanDataset``.
        relabel: Whether to label the points that LAS's classes mark as noise too. Otherwise they
            keep their mark, and are no context.
    """
    options: dict[str, Any] = {"views": views, "memory": memory, "overlap": overlap, "units": units}
    return predict_with_confidence(
        model, schema, cloud, missing=missing, only=only, relabel=relabel, **options
    ).labels
