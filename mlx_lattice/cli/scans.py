"""``predict`` and ``evaluate``."""

import argparse
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import training
from ..io import find_scans, read_points, write_points
from ..io.formats import known_suffix
from ..training.dataset import naming
from ..training.fields import default_label_field, label_fields, labels_of
from ..training.inference import MEMORY, VIEWS
from .options import OneLabel, add_output, check_output, command, listed


def register(commands: Any) -> None:
    parser = command(commands, "predict", _predict)
    parser.add_argument("folder", type=Path, metavar="RUN", help="a folder written by train")
    parser.add_argument("scan", type=Path, metavar="SCAN", help="the file to label")
    add_output(parser, "OUT", "the labelled file; its extension sets the format")
    parser.add_argument(
        "--label-field", metavar="NAME", help="the field to write; default: the run's own"
    )
    parser.add_argument(
        "--memory",
        type=float,
        default=MEMORY,
        metavar="GB",
        help=f"for the network's tiles; default: {MEMORY}",
    )
    parser.add_argument(
        "--overlap", type=int, metavar="VOXELS", help="between tiles; default: 32 for five levels"
    )

    parser.add_argument(
        "--views",
        type=int,
        default=VIEWS,
        help=f"rotations to average; 1 is quickest; default: {VIEWS}",
    )

    parser = command(commands, "evaluate", _evaluate)
    parser.add_argument(
        "source",
        type=Path,
        metavar="RUN|PREDICTED",
        help="a run folder, or a file written by predict",
    )
    parser.add_argument(
        "scans", nargs="+", metavar="SCAN", help="files or folders with the true labels"
    )
    parser.add_argument(
        "--label-field", metavar="NAME", help="the true labels; default: as for train"
    )
    parser.add_argument(
        "--predicted-field", metavar="NAME", help="the labels in PREDICTED; default: the same field"
    )
    parser.add_argument(
        "--classes", type=listed(int), metavar="1,2,...", help="default: the run's, or all found"
    )
    parser.add_argument(
        "--ignore-label", type=int, action=OneLabel, metavar="N", help="a label not to score"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def _predict(arguments: argparse.Namespace) -> None:
    """Label every point of a scan.

    Point order, the other fields and a LAS header with its CRS are kept. A point without a finite
    position gets the run's ignore label, or 0.
    """
    run = training.Run.open(arguments.folder)
    known_suffix(arguments.out)
    check_output(arguments)
    model, cloud, missing = run.model(), read_points(arguments.scan), run.settings.ignore_label or 0
    with naming(arguments.scan):
        options = {name: getattr(arguments, name) for name in ("views", "memory", "overlap")}
        labels = training.predict(model, run.schema, cloud, missing=missing, **options)
    field = (arguments.label_field or run.schema.label_field).lower()
    extremes = (np.min_scalar_type(n) for n in (labels.min(initial=0), labels.max(initial=0)))
    cloud.fields[field] = labels.astype(np.result_type(*extremes))
    write_points(arguments.out, cloud)
    print(f"Wrote {len(cloud):,} points to {arguments.out}, labelled in {field!r}")
    if unplaced := int((~cloud.finite).sum()):
        print(f"{unplaced:,} have no finite position, and got the label {missing}")


def _matrix(arguments: argparse.Namespace, found: Sequence[int]) -> training.ConfusionMatrix:
    classes = dict.fromkeys(arguments.classes or found)
    return training.ConfusionMatrix([code for code in classes if code != arguments.ignore_label])


def _score_run(arguments: argparse.Namespace, paths: list[Path]) -> training.ConfusionMatrix:
    if arguments.predicted_field:
        raise ValueError("--predicted-field is for a file written by predict, not for a run")
    run = training.Run.open(arguments.source)
    model, matrix = run.model(), _matrix(arguments, run.schema.classes)
    for path in paths:
        cloud = read_points(path)
        with naming(path):
            truth = labels_of(cloud, arguments.label_field or run.schema.label_field)
            predicted = training.predict(model, run.schema, cloud)
        matrix.update(truth[cloud.finite], predicted[cloud.finite])
    return matrix


def _score_file(arguments: argparse.Namespace, paths: list[Path]) -> training.ConfusionMatrix:
    labelled, cloud = read_points(arguments.source), read_points(paths[0])
    # Writing may round positions, but by far less than this.
    slack = 1e-3 * np.ptp(cloud.xyz[cloud.finite], axis=0).max() if cloud.finite.any() else 0
    if (
        len(paths) > 1
        or len(labelled) != len(cloud)
        or not np.allclose(labelled.xyz, cloud.xyz, rtol=0, atol=slack + 1e-6, equal_nan=True)
    ):
        raise ValueError(f"expected one scan with the points of {arguments.source}, in their order")
    field = arguments.label_field or default_label_field(cloud)
    truth = labels_of(cloud, field)[cloud.finite]
    if arguments.predicted_field:
        labelled[arguments.predicted_field]  # no other field may stand in: it could be the truth
    added = [name for name in label_fields(labelled) if name not in cloud]  # by predict
    predicted = labels_of(labelled, arguments.predicted_field or [*added, field][0])[cloud.finite]
    if not arguments.predicted_field and (truth == predicted).all():
        warnings.warn(
            f"{field!r} is the same in both files; if the predictions are in another field, "
            "name it with --predicted-field",
            stacklevel=1,
        )
    matrix = _matrix(arguments, np.unique(truth[truth >= 0]).tolist())
    matrix.update(truth, predicted)
    never = [code for code, count in zip(matrix.classes, matrix.counts.sum(axis=0)) if not count]
    if never and not arguments.classes:
        warnings.warn(
            f"no point is predicted as {str(never)[1:-1]}, which scores 0; if the model was "
            "trained with --classes, give the same here",
            stacklevel=1,
        )
    return matrix


def _evaluate(arguments: argparse.Namespace) -> None:
    """Score a run, or a file that it labelled, against true labels."""
    paths = find_scans(arguments.scans)
    matrix = (_score_run if arguments.source.is_dir() else _score_file)(arguments, paths)
    if not matrix.counts.any():
        raise ValueError(f"no point has one of the classes {matrix.classes}")
    print(json.dumps(matrix.report()) if arguments.json else matrix)
