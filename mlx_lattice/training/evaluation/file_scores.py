"""Scores the files that ``predict`` wrote against true labels."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from ...io import PointCloud, read_chunks
from ...io.colour import RGB
from ...kernels import Array, warn
from ..labelling.neighbourhood import CHUNK
from ..scans.fields import default_label_field, label_fields, labels_of, plain
from ..scans.overview import usable
from ..scans.problems import about_scan
from ..scans.sensors import RETURNS
from ..scans.sources import SkippedScans
from .scoring import Tally

_NO_PREDICTIONS = (*RETURNS, *RGB, "instance", "intensity", "confidence", "scan", "rgb", "rgba")
# Their small numbers look like labels, where the file of the true ones lacks them.
_OF_THE_SCANNER = [
    "scandirectionflag",
    "edgeofflightline",
    "synthetic",
    "keypoint",
    "withheld",
    "overlap",
    "scannerchannel",
    "scanangle",
    "scananglerank",
    "pointsourceid",
    "ring",
]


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
    integers.reverse()  # the newest is last
    added_first = sorted(integers, key=lambda name: (name in cloud, plain(name) in _OF_THE_SCANNER))
    own = [field] * (field in labelled)
    return list(
        dict.fromkeys([*own, *(n for n in label_fields(labelled) if n not in cloud), *added_first])
    )


@dataclass
class _Evidence:
    """Of one field's points: how many differ from the true scan's, and hold one of its labels."""

    points: int = 0
    changed: int = 0
    labelled: int = 0
    filled: bool = False
    varies: bool = False

    def add(self, values: Array, before: Array | None, truth: Array) -> None:
        self.points += len(values)
        comparable = before is not None and before.shape == values.shape
        self.changed += int((values != before).sum()) if comparable else len(values)
        self.labelled += int(np.isin(values, np.unique(truth)).sum())
        self.filled |= bool(values.any())
        self.varies |= bool((values != values[:1]).any())

    @property
    def is_new(self) -> bool:
        return self.filled and self.changed > 0

    @property
    def looks_predicted(self) -> bool:
        """Old labels differ from the truth by a few corrections, or were all one class."""
        return self.varies and self.changed > self.points / 100 and self.labelled > self.points / 2


def _predicted_field(path: Path, chunks: Iterable[PointCloud], field: str) -> str:
    """One that is filled in, and is not simply the truth again."""
    names, seen = None, defaultdict[str, _Evidence](_Evidence)
    for labelled, cloud in zip(read_chunks(path, CHUNK), chunks):
        _check_same_points(labelled, cloud, path)
        names = _candidates(labelled, cloud, field) if names is None else names
        truth = labels_of(cloud, field, quiet=True)
        for name in names:
            before = truth if name == field else cloud.fields.get(cloud.field_name(name) or "")
            seen[name].add(labels_of(labelled, name, quiet=True), before, truth)
        if names and seen[names[0]].looks_predicted:
            break
    if not (new := [name for name in names or () if seen[name].is_new]):
        warn(
            f"{field!r} is the same in both files; if the predictions are in another field, name "
            "it with --predicted-field"
        )
        return field
    likely = [n for n in new if seen[n].looks_predicted and plain(n) not in _OF_THE_SCANNER]
    chosen = (likely or new)[0]
    if rivals := [name for name in (new[0], *likely) if name != chosen]:
        warn(f"scoring the field {chosen!r}, and not {rivals[0]!r}; --predicted-field chooses")
    return chosen


def _score_file(
    path: Path,
    tally: Tally,
    chunks: Iterable[PointCloud],
    field: str,
    predicted_field: str | None,
) -> None:
    predicted = predicted_field or _predicted_field(path, chunks, field)
    for labelled, cloud in zip_longest(read_chunks(path, CHUNK), chunks):
        _check_same_points(labelled, cloud, path)
        if predicted_field:
            labelled[predicted_field]  # no other field may stand in: it could be the truth
        rows = usable(cloud, 2)
        tally.add(
            cloud.xyz[rows], labels_of(cloud, field)[rows], labels_of(labelled, predicted)[rows]
        )
    tally.end_scan()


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
    passed, scored, lacking = SkippedScans(), None, ValueError("there is no scan to score")
    for path, truth in pairs:
        first = next(iter(chunks := read_chunks(truth, CHUNK, **reading)))
        try:
            with about_scan(truth):
                field = label_field or default_label_field(first)
                labels_of(first.select(slice(0)), field, quiet=True)
        except ValueError as error:
            lacking = error
            passed.add(truth, "no labels")
            continue
        _score_file(path, tally, chunks, scored := field, predicted_field)
    if scored is None:
        raise lacking
    passed.warn()
    return scored
