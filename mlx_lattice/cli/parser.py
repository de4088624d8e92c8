"""Every command and flag. Nothing here imports MLX, so help and mistakes come at once."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from ..defaults import CHECKPOINT_EVERY, DTYPES, MEMORY, PRESETS, SETTINGS, VIEWS
from .descriptions import DESCRIPTIONS
from .options import OneLabel, add_class_options, add_output, add_reading_options, add_units, listed

_MODEL = "a folder written by train or export, or builtin:airborne"


def _add_import(add: Any) -> None:
    add(
        "--import",
        dest="imported",
        type=Path,
        metavar="FILE.py",
        help="run this module first, which registers a model of your own",
    )


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running the model").add_argument
    _add_import(add)
    add(
        "--memory",
        type=float,
        default=MEMORY,
        metavar="GB",
        help=f"for all work in flight; default: {MEMORY}",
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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _command(commands: Any, module: str, name: str) -> argparse.ArgumentParser:
    """Add a command, which ``NAME_command`` in that module of this package runs."""
    text = DESCRIPTIONS[name]
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=text.split("\n")[0], description=text
    )
    parser.set_defaults(handler=(module, f"{name}_command"), parser=parser)
    return parser


def _add_train(commands: Any) -> None:
    default = argparse.Namespace(**SETTINGS)
    parser = _command(commands, "train", "train")
    parser.add_argument(
        "scans", nargs="*", metavar="SCAN", help="labelled files, or folders of them"
    )
    parser.add_argument(
        "-o", "--out", type=Path, required=True, metavar="RUN", help="the run folder to write"
    )
    again = parser.add_mutually_exclusive_group()
    again.add_argument(
        "--resume",
        action="store_true",
        help="continue RUN with its own settings; more --steps extend it",
    )
    again.add_argument("--overwrite", action="store_true", help="replace the run in RUN")
    add = parser.add_argument_group("data").add_argument
    add("--label-field", metavar="NAME", help="default: classification, label or class")
    add(
        "--classes",
        type=listed(int),
        metavar="1,2,...",
        help="labels to learn and score; default: all found",
    )
    add(
        "--ignore-label",
        type=int,
        action=OneLabel,
        metavar="N",
        help="a label that means 'unlabelled'",
    )
    add(
        "--features",
        type=listed(str),
        metavar="A,B,...",
        help="fields, and the computed 'height'; default: height, intensity, returns and colour",
    )
    add(
        "--voxel-size",
        type=listed(float),
        metavar="SIZE",
        help="in metres, one size or X,Y,Z; default: from the point spacing",
    )
    add(
        "--holdout",
        type=float,
        metavar="FRACTION",
        help="score, and do not train on, this end of each scan along x",
    )
    add(
        "--val",
        nargs="+",
        action="extend",
        metavar="SCAN",
        help="files or folders to score, and not to train on",
    )
    add("--preset", choices=PRESETS, help="the kind of scan; default: chosen from the data")
    add_units(add)
    add_class_options(add)
    add_reading_options(parser)
    add = parser.add_argument_group("training").add_argument
    add(
        "--model",
        metavar="NAME",
        help="MinkUNet (the default), SPVCNN, ptv3, or one that --import registers",
    )
    _add_import(add)
    add("--model-config", metavar="JSON", help="further arguments for the model")
    add("--init", metavar="RUN", help="fine-tune this run, or builtin:airborne")
    add("--score-every", type=int, metavar="STEPS", help="on --val; default: a tenth of the steps")
    add("--steps", type=int, help=f"default: {default.steps}")
    add("--seed", type=int, help=f"default: {default.seed}")
    add("--dtype", choices=DTYPES, help="of the features; weights and sums stay float32")
    add(
        "--learning-rate",
        type=float,
        metavar="RATE",
        help=f"at its peak; default: {default.learning_rate}",
    )
    add(
        "--widths",
        type=listed(int),
        metavar="A,B,...",
        help=f"channels per level; default: {','.join(map(str, default.widths))}",
    )
    add("--depth", type=int, help=f"residual blocks per stage; default: {default.depth}")
    add("--crops", type=int, help=f"per step and rank; default: {default.crops}")
    add(
        "--crop-voxels",
        type=int,
        metavar="N",
        help=f"voxels in a typical crop; default: {default.crop_voxels}",
    )
    add(
        "--sync-batch-norm",
        action="store_true",
        default=None,
        help="share BatchNorm statistics between ranks",
    )
    add(
        "--checkpoint-every",
        type=int,
        default=CHECKPOINT_EVERY,
        metavar="STEPS",
        help="default: %(default)s",
    )

    parser = _command(commands, "train", "demo")
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        metavar="RUN",
        help="where to keep the scene and the run; default: a new temporary folder",
    )


def _add_scans(commands: Any) -> None:
    parser = _command(commands, "scans", "predict")
    add = parser.add_argument
    add("folder", type=Path, metavar="RUN", help=_MODEL)
    add("scan", type=Path, metavar="SCAN", help="the file to label, or a folder of them")
    add_output(parser, "OUT", "the labelled file, whose extension sets the format; or a folder")
    add(
        "--label-field",
        dest="field",
        metavar="NAME",
        help="the field to write; default: the run's own",
    )
    add("--confidence", action="store_true", help="add a field with each label's probability")
    add(
        "--relabel", action="store_true", help="also replace the classes that the model cannot give"
    )
    add("--format", metavar="laz|ply|...", help="of a folder's files; default: each one's own")
    add_class_options(add, merging=False)
    _add_model_options(parser)

    parser = _command(commands, "scans", "evaluate")
    add = parser.add_argument
    add("source", type=Path, metavar="RUN|PREDICTED", help=f"{_MODEL}; or what predict wrote")
    add("scans", nargs="+", metavar="SCAN", help="files or folders with the true labels")
    add("--label-field", metavar="NAME", help="the true labels; default: as for train")
    add("--predicted-field", metavar="NAME", help="default: the one that differs from SCAN's")
    add("--classes", type=listed(int), metavar="1,2,...", help="default: the run's, or all found")
    add("--ignore-label", type=int, action=OneLabel, metavar="N", help="a label not to score")
    add("--json", action="store_true", help="print JSON")
    add_class_options(add)
    _add_model_options(parser)


def _add_files(commands: Any) -> None:
    parser = _command(commands, "files", "info")
    parser.add_argument(
        "scan", type=Path, metavar="SCAN", help="a point-cloud file, or a folder of them"
    )
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each scan")
    add_reading_options(parser)

    parser = _command(commands, "files", "convert")
    parser.add_argument("scan", type=Path, metavar="IN", help="a scan, or a folder of them")
    parser.add_argument(
        "out", type=Path, metavar="OUT", help="a file, whose extension sets the format, or a folder"
    )
    parser.add_argument("--format", metavar="laz", help="for a folder; default: each scan's own")
    parser.add_argument(
        "--lossy", action="store_true", help="leave out or round what the format cannot hold"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")
    parser.add_argument(
        "--fields", type=listed(str), metavar="A,B,...", help="those to keep; default: all"
    )
    add_reading_options(parser)


def _add_artifacts(commands: Any) -> None:
    parser = _command(commands, "artifacts", "export")
    parser.add_argument("folder", type=Path, metavar="RUN", help="a folder written by train")
    add_output(parser, "BUNDLE", "the artifact folder to write")
    parser.add_argument("--bits", type=int, choices=(4, 8), help="pack the weights")
    _add_import(parser.add_argument)
    parser.add_argument(
        "--best", action="store_true", help="take the weights that scored best on --val"
    )

    group = commands.add_parser("artifact", help="Inspect, verify or run a lattice artifact.")
    actions = group.add_subparsers(title="actions", metavar="ACTION", required=True)
    for name in ("inspect", "verify", "run"):
        parser = _command(actions, "artifacts", name)
        parser.add_argument(
            "bundle",
            type=Path,
            metavar="BUNDLE",
            help="a folder with graph.mlir and weights.safetensors",
        )
    parser.add_argument(
        "inputs", type=Path, metavar="INPUTS", help="a safetensors file, keyed by input name"
    )
    add_output(parser, "OUT", "the safetensors file to write")
    parser.add_argument(
        "--convention", choices=("lattice", "torch"), help="by default, what the bundle says"
    )


def _add_doctor(commands: Any) -> None:
    parser = _command(commands, "doctor", "doctor")
    parser.add_argument("--json", action="store_true", help="print JSON, for a bug report")


def _add_measure(commands: Any) -> None:
    bench, tune = _command(commands, "measure", "bench"), _command(commands, "measure", "tune")
    for parser in (bench, tune):
        parser.add_argument("scan", nargs="?", type=Path, help="default: a generated scene")
        parser.add_argument("--voxel-size", type=float, help="default: from the point spacing")
        add_reading_options(parser)
    bench.add_argument(
        "--voxels", type=int, help="how many to use (default: 50000 with a GPU, else 10000)"
    )
    tune.add_argument(
        "--voxels",
        type=listed(int),
        default=(20_000, 150_000),
        metavar="N,...",
        help="the sizes of the inputs (default: 20000,150000)",
    )
    tune.add_argument(
        "--widths",
        type=listed(int),
        metavar="N,...",
        help="the U-Net's channels (default: those of train, then those of MinkUNet)",
    )
    tune.add_argument(
        "--dtype", choices=DTYPES, action="append", help="may be repeated (default: all three)"
    )


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="mlx-lattice", description="Train on point clouds, label them and run artifacts."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add in (_add_train, _add_scans, _add_files, _add_artifacts, _add_doctor, _add_measure):
        add(commands)
    return parser
