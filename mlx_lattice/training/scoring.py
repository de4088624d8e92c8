"""Scores a model, or the files that it labelled, against true labels."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ..io import PointCloud, read_chunks
from ..io.colour import RGB
from ..kernels import Array
from . import pictures
from .fields import default_label_field, label_fields, labels_of, plain
from .labeller import Labeller
from .metrics import IGNORE, ConfusionMatrix, class_indices, mapped
from .neighbourhood import CHUNK
from .overview import usable
from .problems import about_scan
from .schema import Pairs, Schema
from .sensors import RETURNS
from .sources import SkippedScans

_NO_PREDICTIONS = (*RETURNS, *RGB, "instance", "intensity", "confidence", "scan", "rgb", "rgba")


class Tally:
    """Counts pairs of a true and a predicted label, and keeps some points for a picture.

    ``truth_map`` comes first, and is for the true labels alone. ``merging`` is for both.
    """

    def __init__(
        self, truth_map: Pairs[int] = (), merging: Pairs[int] = (), keep_points: bool = False
    ) -> None:
        self.truth_map, self.merging, self.keeps_points = truth_map, merging, keep_points
        self.pairs = Counter[tuple[int, int]]()
        self.view = pictures.View()

    def add(self, xyz: Array, truth: Array, predicted: Array) -> None:
        truth, predicted = (
            mapped(mapped(truth, self.truth_map), self.merging),
            mapped(predicted, self.merging),
        )
        (rows, left), (columns, right) = (np.unique_inverse(side) for side in (truth, predicted))
        for cell, count in zip(
            *(a.tolist() for a in np.unique_counts(left * len(columns) + right))
        ):
            self.pairs[int(rows[cell // len(columns)]), int(columns[cell % len(columns)])] += count
        if self.keeps_points:
            self.view.add(xyz, predicted, truth)

    def end_scan(self) -> None:
        """The picture shows the first scan that has points."""
        self.keeps_points = self.keeps_points and not self.view

    @property
    def found(self) -> list[int]:
        """The true labels that are not negative."""
        return sorted({truth for truth, _ in self.pairs if truth >= 0})

    def matrix(self, classes: Sequence[int], names: Mapping[int, str]) -> ConfusionMatrix:
        matrix = ConfusionMatrix(classes, names)
        if self.pairs and classes:
            rows, columns = (
                class_indices(side, classes) for side in np.transpose(list(self.pairs))
            )
            counts = np.array(list(self.pairs.values()))
            np.add.at(
                matrix.counts,
                (rows[rows != IGNORE], columns[rows != IGNORE]),
                counts[rows != IGNORE],
            )
            matrix.ignored = int(counts[rows == IGNORE].sum())
        return matrix

    def draw(self, path: Path, schema: Schema) -> None:
        self.view.draw(path, schema.classes, dict(schema.class_names), schema.label_field)


def _holdout_line(chunks: Iterable[PointCloud], fraction: float) -> float:
    x = np.concatenate([chunk.xyz[chunk.finite, 0] for chunk in chunks])
    return float(np.quantile(x, 1 - fraction)) if len(x) and fraction else -np.inf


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
    among, passed, labelled, lacking = labeller.neighbourhood(scans), SkippedScans(), [], None
    schema = labeller.schema
    field = label_field or schema.label_field
    for path in scans:
        first = next(iter(among.chunks(path)))
        if not len(first):
            passed.add(path, "no points")
            continue
        try:
            with about_scan(path):
                labels_of(first.select(slice(0)), field, quiet=True)
            labelled.append(path)
        except ValueError as error:
            lacking = lacking or error
            passed.add(path, "no labels")
    if lacking and not labelled:
        raise lacking
    if not quiet:
        passed.warn()
    for path in tqdm(
        labelled, "scoring", unit="file", leave=False, delay=1, disable=not labeller.progress
    ):
        line = _holdout_line(among.chunks(path), holdout) if holdout else -np.inf
        for chunk, found in labeller.label(path, among, only=lambda chunk: chunk.xyz[:, 0] > line):  # noqa: B023
            rows = usable(chunk, schema.version) & (chunk.xyz[:, 0] > line)
            with about_scan(path):
                tally.add(chunk.xyz[rows], labels_of(chunk, field, quiet)[rows], found.labels[rows])
        tally.end_scan()


def _check_same_points(labelled: PointCloud | None, cloud: PointCloud | None, path: Path) -> None:
    if labelled is not None and cloud is not None and len(labelled) == len(cloud):
        # Writing may round positions, but by far less than the bulk of the points spreads.
        xyz = cloud.xyz[cloud.finite]
        slack = (
            1e-3 * np.ptp(np.quantile(xyz, [0.25, 0.75], axis=0), axis=0).max() if len(xyz) else 0
        )
        slack += 1e-6 + sum(np.max(getattr(c.header, "scales", 0)) for c in (labelled, cloud))
        near = np.allclose(labelled.xyz[cloud.finite], xyz, rtol=0, atol=slack)
        if near and (labelled.finite == cloud.finite).all():
            return
    raise ValueError(f"expected one scan with the points of {path}, in their order")


def _candidates(labelled: PointCloud, cloud: PointCloud, field: str) -> list[str]:
    """The fields that ``predict`` may have written, the likeliest first."""
    integers = [
        name
        for name, values in labelled.fields.items()
        if values.ndim == 1 and values.dtype.kind in "iu" and plain(name) not in _NO_PREDICTIONS
    ]
    added_first = sorted(integers, key=lambda name: name in cloud)
    own = [field] * (field in labelled)
    return list(
        dict.fromkeys([*own, *(n for n in label_fields(labelled) if n not in cloud), *added_first])
    )


def _predicted_field(path: Path, truth: Path, field: str, reading: Mapping[str, Any]) -> str:
    """One that is filled in, and is not simply the truth again."""
    names, telling = None, set[str]()
    for labelled, cloud in zip(read_chunks(path, CHUNK), read_chunks(truth, CHUNK, **reading)):
        _check_same_points(labelled, cloud, path)
        names = _candidates(labelled, cloud, field) if names is None else names
        for name in names:
            values = labels_of(labelled, name, quiet=True)
            if name == field:
                repeats = np.array_equal(values, labels_of(cloud, field, quiet=True))
            else:
                repeats = name in cloud and np.array_equal(values, cloud[name])
            telling |= {name} if values.any() and not repeats else set()
        if names[:1] and names[0] in telling:
            break
    if found := next((name for name in names or () if name in telling), None):
        return found
    warnings.warn(
        f"{field!r} is the same in both files; if the predictions are in another field, name it "
        "with --predicted-field",
        stacklevel=1,
    )
    return field


def score_file(
    path: Path,
    truth: Path,
    tally: Tally,
    label_field: str | None,
    predicted_field: str | None,
    reading: Mapping[str, Any],
) -> str:
    """Add the labels in ``path`` against those in ``truth``, and return the true labels' field."""
    chunks = read_chunks(truth, CHUNK, **reading)
    with about_scan(truth):
        field = label_field or default_label_field(next(iter(chunks)))
    predicted = predicted_field or _predicted_field(path, truth, field, reading)
    for labelled, cloud in zip_longest(read_chunks(path, CHUNK), chunks):
        _check_same_points(labelled, cloud, path)
        if predicted_field:
            labelled[predicted_field]  # no other field may stand in: it could be the truth
        rows = usable(cloud, 2)
        tally.add(
            cloud.xyz[rows], labels_of(cloud, field)[rows], labels_of(labelled, predicted)[rows]
        )
    tally.end_scan()
    return field
