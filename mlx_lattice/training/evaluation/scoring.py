"""Scores a model, or the files that it labelled, against true labels."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from ...clouds.cloud import have_same_points
from ...clouds.description import Model
from ...clouds.fields import labels_of, named_like
from ...clouds.roles import RGB, plain
from ...io import PointCloud, read_chunks
from ...io.problems import naming
from ...kernels import Array, warn
from .. import pictures
from ..labelling.labeller import Labeller, label_survey
from ..labelling.outputs import CONFIDENCE
from ..metrics import LabelPairCounts, holdout_line, mapped
from ..scans.fields import PassedOver
from ..scans.overview import usable_points
from ..scans.schema import NEWEST, RECIPES, Pairs
from ..scans.sensors import RETURNS
from ..scans.survey import CHUNK, Group
from ..stages import Stages
from .terrain import TerrainError

# A change of format may fill or rescale these.
_NO_PREDICTIONS = (*RETURNS, *RGB, "intensity", "scan", "rgb", "rgba")


def merged(classes: Sequence[int], merging: Pairs[int]) -> list[int]:
    return list(dict.fromkeys(mapped(np.array(classes), merging).tolist()))


class Tally(LabelPairCounts):
    """Counts pairs of labels, and keeps some points of the first scan for a picture.

    ``truth_map`` comes first, and is for the true labels alone. ``merging`` is for both.
    ``terrain`` is given the classified points of the scans whose labels are LAS's classes. The
    ``classes`` to score are by default all that are true, and never hold the ``ignore_label``.
    """

    def __init__(
        self,
        truth_map: Pairs[int] = (),
        merging: Pairs[int] = (),
        keep_points: bool = False,
        terrain: TerrainError | None = None,
        classes: Sequence[int] = (),
        ignore_label: int | None = None,
    ) -> None:
        super().__init__()
        self._truth_map, self._merging, self._keeps_points = truth_map, merging, keep_points
        self.view = pictures.View()
        self._terrain = terrain
        self._classes = classes
        self._ignored = set[int]() if ignore_label is None else {ignore_label}
        self.predictable: set[int] = set()  # the classes of the model, where its files tell them

    def note_model(self, model: Model, field: str) -> None:
        """Take in what a labelled file records of its model."""
        self.predictable.update(set(model.classes) - set(model.copied))
        learned = merged(model.classes, self._merging)
        if plain(field) == "classification" and 0 not in (*learned, *self._classes):
            self._ignored.add(0)  # never classified

    @property
    def scored_classes(self) -> tuple[int, ...]:
        wanted = dict.fromkeys(self._classes or self.true_labels)
        return tuple(code for code in wanted if code not in self._ignored)

    def add_points(
        self, cloud: PointCloud, rows: Array, field: str, truth: Array, predicted: Array
    ) -> None:
        truth = mapped(mapped(truth[rows], self._truth_map), self._merging)
        predicted = mapped(predicted[rows], self._merging)
        self.add(truth, predicted)
        if self._keeps_points:
            self.view.add(cloud.xyz[rows], predicted, truth)
        if self._terrain and plain(field) == "classification":
            lowest = 0 if 0 in self.scored_classes else 1
            is_known = (truth >= lowest) & ~np.isin(truth, list(self._ignored))
            sides = truth[is_known], predicted[is_known]
            self._terrain.add_points(cloud, np.flatnonzero(rows)[is_known], *sides)

    def end_scan(self) -> None:
        if self._terrain:
            self._terrain.end_scan()
        self._keeps_points = self._keeps_points and not self.view

    def one_sided(self, classes: Sequence[int]) -> list[int]:
        """Those that are predicted and never true, or that the model cannot give."""
        given = merged(sorted(self.predictable), self._merging) if self.predictable else classes
        both = set(given) & set(self.true_labels)
        return [code for code in self.matrix(classes, {}).iou if code not in both]


def _is_beyond(line: float, chunk: PointCloud) -> Array:
    return chunk.xyz[:, 0] > line


def score_scans(
    labeller: Labeller,
    scans: Sequence[Path],
    tally: Tally,
    label_field: str | None = None,
    *,
    holdout: float = 0.0,
    quiet: bool = False,
) -> None:
    """Those without points or labels are passed over, with a note unless ``quiet``."""
    labeller = replace(labeller, relabel=True)  # or true marks of noise would count as predictions
    survey, passed, labelled = labeller.neighbourhood(scans), PassedOver(), set()
    field = label_field or labeller.schema.label_field
    for path in scans:
        first = next(iter(read_chunks(path, 100, **labeller.reading)))
        if not len(first):
            passed.add(path, "no points")
        elif passed.label_field(path, first, field):
            labelled.add(path)
    if passed.first_error and not labelled:
        raise passed.first_error
    if not quiet:
        passed.warn()
    lines = {path: holdout_line(survey.chunks(path), holdout) for path in labelled if holdout}
    masks = {path: partial(_is_beyond, line) for path, line in lines.items()}

    def with_labels(margin: float) -> list[Group]:
        return [group for group in survey.groups(margin) if labelled.intersection(group.members)]

    with Stages() as stages:
        for path, chunks in label_survey(labeller, survey, stages, with_labels, masks):
            for chunk, found in chunks if path in labelled else ():
                rows = usable_points(chunk, labeller.schema.recipe, labeller.schema.preset)
                rows &= _is_beyond(lines.get(path, -np.inf), chunk)
                with naming(path):
                    truth = labels_of(chunk, field, quiet)
                    tally.add_points(chunk, rows, field, truth, found.labels)
            tally.end_scan()


def _paired(path: Path, chunks: Iterable[PointCloud]) -> Iterator[tuple[PointCloud, PointCloud]]:
    for labelled, cloud in zip_longest(read_chunks(path, CHUNK), chunks):
        if labelled is None or cloud is None or not have_same_points(labelled, cloud):
            raise ValueError(f"expected one scan with the points of {path}, in their order")
        yield labelled, cloud


def _differing(labelled: PointCloud, cloud: PointCloud) -> Iterable[str]:
    """The fields of whole numbers that are filled in, and are not as in the scan."""
    for name, values in labelled.fields.items():
        if values.ndim == 1 and values.dtype.kind in "iuf" and plain(name) not in _NO_PREDICTIONS:
            alike = named_like(cloud, (name,))
            is_same = any(np.array_equal(values, cloud[other], equal_nan=True) for other in alike)
            if not is_same and values.any() and not (np.nan_to_num(values) % 1).any():
                yield name


def _predicted_field(path: Path, chunks: Iterable[PointCloud], field: str) -> str:
    """The one field that differs from the scan's."""
    found, points = dict[str, None](), 0
    for labelled, cloud in _paired(path, chunks):
        points += len(cloud)
        found |= dict.fromkeys(_differing(labelled, cloud))
    names = [name for name in found if not name.endswith(CONFIDENCE)]
    if len(names) > 1:
        raise ValueError(
            f"{path} differs from its scan in {', '.join(names)}; name the predictions "
            "as `predicted_field`"
        )
    if points and not names:
        warn(f"{path}: {field!r} is the same in both files; `predicted_field` names another")
    return names[0] if names else field


def score_files(
    pairs: Sequence[tuple[Path, Path]],
    tally: Tally,
    label_field: str | None,
    predicted_field: str | None,
    reading: Mapping[str, Any],
) -> str:
    """Add each labelled file against its scan, and return the field of the true labels.

    Scans without labels are passed over, with a note.
    """
    passed, scored = PassedOver(), None
    for path, truth in pairs:
        chunks = read_chunks(truth, CHUNK, **reading)
        field = passed.label_field(truth, next(iter(chunks)), label_field)
        if field is None:
            continue
        scored, predicted = field, predicted_field or _predicted_field(path, chunks, field)
        for labelled, cloud in _paired(path, chunks):
            if predicted_field:
                labelled[predicted_field]  # no other field may stand in: it could be the truth
            if labelled.description.model:
                tally.note_model(labelled.description.model, field)
            rows = usable_points(cloud, RECIPES[NEWEST])
            found = labels_of(labelled, predicted)
            tally.add_points(cloud, rows, field, labels_of(cloud, field), found)
        tally.end_scan()
    if scored is None:
        raise passed.first_error or ValueError("there is no scan to score")
    passed.warn()
    return scored
