"""``predict`` and ``evaluate``."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from lattice_contract import ARTIFACT_GRAPH_FILE

from .. import training
from ..io import find_scans
from ..io.formats import known_suffix
from ..kernels import warn
from ..training.evaluation.file_scores import score_files
from ..training.evaluation.partners import partners
from ..training.evaluation.scoring import Tally, score_scans
from ..training.labelling.votes import MEMORY, VIEWS
from ..training.loop.fit import bounded_cache
from ..training.loop.ranks import launched_group
from ..training.metrics import mapped
from ..training.pictures import check_picture
from ..training.runs.run import BUILTIN, CONFIG
from ..training.runs.settings import named_classes, pairs
from .options import (
    OneLabel,
    add_class_options,
    add_output,
    add_reading_options,
    add_units,
    check_output,
    command,
    listed,
    reading_options,
)

_MODEL = "a folder written by train or export, or builtin:airborne"


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running the model").add_argument
    add(
        "--memory",
        type=float,
        default=MEMORY,
        metavar="GB",
        help=f"for the points and the network; default: {MEMORY}",
    )
    add("--overlap", type=int, metavar="VOXELS", help="between tiles; default: 32 for five levels")
    add(
        "--views",
        type=int,
        default=VIEWS,
        help=f"rotations to average; 1 is quickest; default: {VIEWS}",
    )
    add("--best", action="store_true", help="take the weights that scored best on --val")
    add_units(add)
    parser.add_argument(
        "--picture", type=Path, metavar="FILE.png", help="draw the labels from above"
    )
    add_reading_options(parser)


def register(commands: Any) -> None:
    parser = command(commands, "predict", _predict)
    add = parser.add_argument
    add("folder", type=Path, metavar="RUN", help=_MODEL)
    add("scan", type=Path, metavar="SCAN", help="the file to label, or a folder of them")
    add_output(parser, "OUT", "the labelled file, whose extension sets the format; or a folder")
    add("--label-field", metavar="NAME", help="the field to write; default: the run's own")
    add("--confidence", action="store_true", help="add a field with each label's probability")
    add("--format", metavar="laz|ply|...", help="of a folder's files; default: each one's own")
    add_class_options(add, merging=False)
    _add_model_options(parser)

    parser = command(commands, "evaluate", _evaluate)
    add = parser.add_argument
    add("source", type=Path, metavar="RUN|PREDICTED", help=f"{_MODEL}; or what predict wrote")
    add("scans", nargs="+", metavar="SCAN", help="files or folders with the true labels")
    add("--label-field", metavar="NAME", help="the true labels; default: as for train")
    add("--predicted-field", metavar="NAME", help="default: the one that predict wrote")
    add("--classes", type=listed(int), metavar="1,2,...", help="default: the run's, or all found")
    add("--ignore-label", type=int, action=OneLabel, metavar="N", help="a label not to score")
    add("--json", action="store_true", help="print JSON")
    add_class_options(add)
    _add_model_options(parser)


def _labeller(source: Path, arguments: argparse.Namespace) -> training.Labeller:
    options = {
        name: getattr(arguments, name) for name in ("views", "memory", "overlap", "units", "best")
    }
    return training.Labeller.open(
        source, reading=reading_options(arguments), progress=True, **options
    )


def _predict(arguments: argparse.Namespace) -> None:
    """Label every point of a scan, or of every scan in a folder.

    Point order, the other fields and a LAS header with its CRS are kept. A point without a finite
    position gets the run's ignore label, or 0. In a folder, finished files are skipped, and under
    mlx.launch the ranks share the rest.
    """
    labeller, group = _labeller(arguments.folder, arguments), launched_group()
    if single := find_scans(arguments.scan) == [arguments.scan]:
        known_suffix(arguments.out)
    if (single and not (group and group.rank())) or (arguments.out / CONFIG).exists():
        check_output(arguments)
    if arguments.picture:
        check_picture(arguments.picture)
    if arguments.class_names:
        names = named_classes(arguments.class_names, labeller.schema.classes)
        labeller = replace(labeller, schema=replace(labeller.schema, class_names=names))
    field = (arguments.label_field or labeller.schema.label_field).lower()
    with bounded_cache():
        done = training.label_files(
            labeller,
            arguments.scan,
            arguments.out,
            field=field,
            confidence=arguments.confidence,
            suffix=arguments.format,
            overwrite=arguments.overwrite,
            picture=arguments.picture,
            group=group,
        )
    files = "" if single else f"{len(done.files)} file(s) in "
    print(f"Wrote {done.points:,} points to {files}{arguments.out}, labelled in {field!r}")
    if done.skipped:
        print(f"Skipped {len(done.skipped)} finished file(s); --overwrite labels them again")
    if done.unplaced:
        print(f"{done.unplaced:,} have no finite position, and got the label {labeller.missing}")


def _evaluate(arguments: argparse.Namespace) -> None:
    """Score a model, or the files that it labelled, against true labels.

    --map merges the true and the predicted labels alike.
    """
    source, merging = arguments.source, pairs(arguments.class_map or (), int, "--map")
    runs = str(source).startswith(BUILTIN) or any(
        (source / n).exists() for n in (CONFIG, ARTIFACT_GRAPH_FILE)
    )
    if arguments.picture:
        check_picture(arguments.picture)
    if runs:
        if arguments.predicted_field:
            raise ValueError("--predicted-field is for a file written by predict, not for a run")
        schema = (labeller := _labeller(source, arguments)).schema
        tally, field = Tally(schema.class_map, merging, bool(arguments.picture)), schema.label_field
        with bounded_cache():
            score_scans(labeller, find_scans(arguments.scans), tally, arguments.label_field)
        found, names = mapped(np.array(schema.classes), merging).tolist(), schema.class_names
    else:
        tally, fields = (
            Tally((), merging, bool(arguments.picture)),
            (arguments.label_field, arguments.predicted_field),
        )
        files = partners(source, list(map(Path, arguments.scans)))
        field = score_files(files, tally, *fields, reading_options(arguments))
        found, names = tally.found, ()
    classes = tuple(
        c for c in dict.fromkeys(arguments.classes or found) if c != arguments.ignore_label
    )
    matrix = tally.matrix(
        classes, dict(named_classes(arguments.class_names or (), classes) or names)
    )
    if not matrix.counts.any():
        raise ValueError(f"no point has one of the classes {matrix.classes}")
    never = [code for code, count in zip(classes, matrix.counts.sum(axis=0)) if not count]
    if never and not (runs or arguments.classes):
        warn(
            f"no point is predicted as {str(never)[1:-1]}, which scores 0; if the model was "
            "trained with --classes or --map, give the same here",
        )
    if arguments.picture:
        tally.view.draw(arguments.picture, classes, matrix.names, field)
    print(json.dumps(matrix.report()) if arguments.json else f"{matrix.table()}\n\n{matrix}")
