"""Scores and class weights for segmentation."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..io import PointCloud
from ..kernels import Array

IGNORE = -1
"""The class index of a point that is neither trained on nor scored."""

_MOST_CLASSES = 4096  # whose matrix takes 134 MB


def _check_classes(count: int) -> None:
    if count > _MOST_CLASSES:
        raise ValueError(
            f"{count} distinct labels are over the limit of {_MOST_CLASSES} for scoring; "
            "check that the field holds classes"
        )


def holdout_line(chunks: Iterable[PointCloud], share: float) -> float:
    """The x beyond which this share of a scan's points lies."""
    x = np.concatenate([chunk.xyz[chunk.finite, 0] for chunk in chunks])
    return float(np.quantile(x, 1 - share)) if len(x) else np.inf


def class_indices(labels: Array, classes: Sequence[int]) -> Array:
    """Each label's position in ``classes``, or ``IGNORE``.

    Args:
        labels: ``(N,)`` integers.
        classes: The labels, in the order of the scores.
    """
    known = np.asarray(classes)
    order = np.argsort(known)
    found = order[np.minimum(np.searchsorted(known[order], labels), len(known) - 1)]
    return np.where(known[found] == labels, found, IGNORE).astype(np.int32)


def mapped(labels: Array, class_map: Sequence[tuple[int, int]]) -> Array:
    """Each label replaced once, by its partner among the pairs if it has one."""
    if not class_map:
        return labels
    before, after = np.transpose(class_map)
    found = class_indices(labels, before.tolist())
    return np.where(found == IGNORE, labels, after[found])


def class_weights(counts: Sequence[int] | Array, power: float = 0.4) -> Array:
    """``count ** -power``, scaled so that the average point weighs 1. An absent class gets 0.

    Args:
        counts: The points of each class.
        power: 0 weighs all points alike, and 1 all classes.
    """
    counts = np.asarray(counts, np.float64)
    weights = np.where(counts > 0, np.maximum(counts, 1) ** -power, 0)
    return np.array(weights * counts.sum() / max(weights @ counts, 1e-30), np.float32)


class ConfusionMatrix:
    """Counts of (true class, predicted class). The last column counts any other prediction.

    Args:
        classes: The labels that are scored.
        names: The names of some or all of them, by label, for the tables.

    Attributes:
        left_out: The classes that get no IoU, since the truth or the predictions cannot have them.
    """

    def __init__(self, classes: Sequence[int], names: Mapping[int, str] | None = None) -> None:
        _check_classes(len(classes))
        self.names = dict(names or {})
        self.classes = [int(code) for code in classes]
        self.ignored = 0
        self.left_out: list[int] = []
        self.counts = np.zeros((len(classes), len(classes) + 1), np.int64)

    def update(self, truth: Any, predicted: Any) -> None:
        """Add points, by label. Those whose true label is not among the classes are ignored.

        Args:
            truth: ``(N,)`` labels.
            predicted: ``(N,)`` labels.
        """
        rows, columns = (
            class_indices(np.asarray(side), self.classes) for side in (truth, predicted)
        )
        if rows.shape != columns.shape:
            raise ValueError(f"expected {len(rows)} predictions, one per label, got {len(columns)}")
        self.ignored += int(np.count_nonzero(rows == IGNORE))
        width = self.counts.shape[1]
        cells = (rows * width + columns % width)[rows != IGNORE]
        self.counts += np.bincount(cells, minlength=self.counts.size).reshape(self.counts.shape)

    @property
    def accuracy(self) -> float:
        """The share of the scored points whose prediction is right."""
        return int(np.trace(self.counts)) / max(int(self.counts.sum()), 1)

    @property
    def iou(self) -> dict[int, float]:
        """Intersection over union, for each class that occurs or is predicted."""
        hits = np.diag(self.counts)
        unions = self.counts.sum(axis=1) + self.counts.sum(axis=0)[:-1] - hits
        scores = {code: float(h / u) for code, h, u in zip(self.classes, hits, unions) if u}
        return {code: score for code, score in scores.items() if code not in self.left_out}

    @property
    def miou(self) -> float:
        """The mean of ``iou``."""
        return sum(self.iou.values()) / max(len(self.iou), 1)

    def report(self) -> dict[str, Any]:
        """The scores and the counts, as JSON can hold them."""
        return {
            "accuracy": self.accuracy,
            "miou": self.miou,
            "iou": {str(code): value for code, value in self.iou.items()},
            "points": int(self.counts.sum()),
            "ignored_points": self.ignored,
            "classes": self.classes,
            "confusion": self.counts.tolist(),
        } | (
            {"names": {str(code): name for code, name in self.names.items()}} if self.names else {}
        )

    def _titles(self) -> list[str]:
        return [f"{code} {self.names.get(code, '')}".strip() for code in self.classes]

    def table(self) -> str:
        """The counts as text, with true classes down and predicted ones across."""
        rows = [["true \\ predicted", *map(str, self.classes), "other"]]
        rows += [
            [title, *map("{:,}".format, row)] for title, row in zip(self._titles(), self.counts)
        ]
        columns = list(zip(*rows))[: None if self.counts[:, -1].any() else -1]
        padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
        return "\n".join("  ".join(row) for row in zip(*padded))

    def __str__(self) -> str:
        width = max([6, *map(len, self._titles())])
        lines = [f"{'class':>{width}} {'points':>10} {'IoU':>6}"]
        for code, title, points in zip(self.classes, self._titles(), self.counts.sum(axis=1)):
            score = f"{self.iou[code]:.3f}" if code in self.iou else "-"
            lines.append(f"{title:>{width}} {points:>10,} {score:>6}")
        if self.ignored:
            lines.append(f"{'other':>{width}} {self.ignored:>10,} not scored")
        return "\n".join([*lines, f"accuracy {self.accuracy:.3f}, mIoU {self.miou:.3f}"])


class LabelPairCounts:
    """Counts pairs of a true and a predicted label, before the classes are known."""

    def __init__(self) -> None:
        self._counts = Counter[tuple[int, int]]()

    def add(self, truth: Array, predicted: Array) -> None:
        (rows, left), (columns, right) = (np.unique_inverse(side) for side in (truth, predicted))
        _check_classes(max(len(rows), len(columns)))
        cells, counts = np.unique_counts(left * len(columns) + right)
        pairs = zip(map(int, rows[cells // len(columns)]), map(int, columns[cells % len(columns)]))
        self._counts.update(dict(zip(pairs, counts.tolist())))

    @property
    def true_labels(self) -> list[int]:
        """Those that are not negative."""
        return sorted({truth for truth, _ in self._counts if truth >= 0})

    def matrix(self, classes: Sequence[int], names: Mapping[int, str]) -> ConfusionMatrix:
        matrix = ConfusionMatrix(classes, names)
        if self._counts and classes:
            sides = np.transpose(list(self._counts))
            rows, columns = (class_indices(side, classes) for side in sides)
            counts, scored = np.array(list(self._counts.values())), rows != IGNORE
            np.add.at(matrix.counts, (rows[scored], columns[scored]), counts[scored])
            matrix.ignored = int(counts[~scored].sum())
        return matrix
