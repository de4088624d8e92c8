"""``predict`` and ``evaluate``."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import training
from ..io import find_scans
from ..io.formats import check_writable
from ..kernels import warn
from ..training.evaluation import Tally, TerrainError, merged, partners, score_files, score_scans
from ..training.loop import launched_group
from ..training.pictures import check_picture
from ..training.runs import is_bundle, is_run, named_classes, pairs
from .options import check_output, reading_options


def _labeller(source: Path, arguments: argparse.Namespace) -> training.Labeller:
    options = {
        name: getattr(arguments, name) for name in ("views", "memory", "overlap", "units", "best")
    }
    return training.Labeller.open(
        source, reading=reading_options(arguments), progress=True, **options
    )


def _report(
    done: training.LabelledFiles, where: str, field: str, labeller: training.Labeller
) -> None:
    for words, files in done.units.most_common():
        print(f"Positions in {words}" + (f" ({files} file(s))" if len(done.units) > 1 else ""))
    print(f"Wrote {done.points:,} points to {where}, labelled in {field!r}")
    if done.skipped:
        print(f"Skipped {len(done.skipped)} finished file(s); --overwrite labels them again")
    if done.kept:
        print(
            f"{done.kept:,} are withheld or have a class that the model lacks, and kept their label"
        )
    if done.unplaced:
        print(f"{done.unplaced:,} have no finite position, and got the label {labeller.missing}")
    names = dict(labeller.schema.class_names)
    width = max(map(len, names.values()), default=0)
    for code, count in sorted(done.classes.items()):
        print(f"{code:>5} {names.get(code, ''):<{width}} {count:>13,} {count / done.points:>6.1%}")


def predict_command(arguments: argparse.Namespace) -> None:
    labeller = replace(_labeller(arguments.folder, arguments), relabel=arguments.relabel)
    group, is_single = launched_group(), find_scans(arguments.scan) == [arguments.scan]
    if is_single:
        check_writable(arguments.out)
    if (is_single and not (group and group.rank())) or is_run(arguments.out):
        check_output(arguments)
    if arguments.picture:
        check_picture(arguments.picture)
    if arguments.class_names:
        schema = labeller.schema
        names = dict(schema.class_names + named_classes(arguments.class_names, schema.classes))
        labeller = replace(labeller, schema=replace(schema, class_names=tuple(names.items())))
    field, failed = (arguments.field or labeller.schema.label_field).lower(), None
    try:
        done = training.label_files(
            labeller,
            arguments.scan,
            arguments.out,
            field=field,
            confidence=arguments.confidence,
            suffix=arguments.format,
            overwrite=arguments.overwrite or is_single,
            picture=arguments.picture,
            group=group,
        )
    except training.FailedScans as error:
        done, failed = error.done, error
    where = str(arguments.out) if is_single else f"{len(done.files)} file(s) in {arguments.out}"
    _report(done, where, field, labeller)
    if failed:
        raise failed


def _scores_in_words(matrix: training.ConfusionMatrix, terrain: dict[str, Any]) -> str:
    lines = [matrix.table(), "", str(matrix)]
    if matrix.left_out:
        codes = str(matrix.left_out)[1:-1]
        lines += [f"left out of the mean, as never true or not the model's to give: {codes}"]
    if terrain:
        errors = "RMSE {rmse:.3f}, 95% within {p95:.3f}".format(**terrain)
        lines += [
            f"terrain height error, in {terrain['unit'] or 'the unit of the scans'}: {errors}"
        ]
    return "\n".join(lines)


def evaluate_command(arguments: argparse.Namespace) -> None:
    source, merging = arguments.source, pairs(arguments.class_map or (), int, "--map")
    runs = is_run(source) or is_bundle(source)
    if arguments.picture:
        check_picture(arguments.picture)
    if runs and arguments.predicted_field:
        raise ValueError("--predicted-field is for a file written by predict, not for a run")
    labeller = _labeller(source, arguments) if runs else None
    surfaces = TerrainError(arguments.units)
    truth_map = labeller.schema.class_map if labeller else ()
    wanted = arguments.classes or (merged(labeller.schema.classes, merging) if labeller else ())
    draws = bool(arguments.picture)
    tally = Tally(truth_map, merging, draws, surfaces, wanted, arguments.ignore_label)
    if labeller:
        field, names = labeller.schema.label_field, labeller.schema.class_names
        score_scans(labeller, find_scans(arguments.scans), tally, arguments.label_field)
    else:
        files = partners(source, list(map(Path, arguments.scans)))
        fields = arguments.label_field, arguments.predicted_field
        field = score_files(files, tally, *fields, reading_options(arguments))
        names = ()
    classes = tally.scored_classes
    matrix = tally.matrix(
        classes, dict(names + named_classes(arguments.class_names or (), classes))
    )
    if not matrix.counts.any():
        raise ValueError(f"no point has one of the classes {matrix.classes}")
    if not arguments.classes:
        matrix.left_out = tally.one_sided(classes)
    predicted = dict(zip(classes, matrix.counts.sum(axis=0)))
    never = [code for code in matrix.iou if not predicted[code]]
    if never and not (runs or arguments.classes or tally.predictable):
        warn(
            f"no point is predicted as {str(never)[1:-1]}, which scores 0; if the model was "
            "trained with --classes or --map, give the same here",
        )
    if arguments.picture:
        tally.view.draw(arguments.picture, classes, matrix.names, field)
    terrain = surfaces.report()
    report = matrix.report() | {"left_out": matrix.left_out, "terrain": terrain}
    print(json.dumps(report) if arguments.json else _scores_in_words(matrix, terrain))
