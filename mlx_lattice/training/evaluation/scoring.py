"""Scores a model against true labels."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ...io import PointCloud
from ...kernels import Array
from .. import pictures
from ..labelling.labeller import Labeller
from ..metrics import IGNORE, ConfusionMatrix, class_indices, mapped
from ..scans.fields import labels_of
from ..scans.overview import usable
from ..scans.problems import about_scan
from ..scans.schema import Pairs, Schema
from ..scans.sources import SkippedScans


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
