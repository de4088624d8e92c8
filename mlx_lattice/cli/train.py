"""``train`` and ``demo``."""

import argparse
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from .. import training
from ..core.types import integer
from ..io import write_points
from ..training.loop.ranks import Ranks, launched_group
from ..training.loop.watchdog import ending_with_neighbours
from ..training.runs.run import BUILTIN, CONFIG
from ..training.runs.settings import DTYPES
from ..training.scans.presets import PRESETS
from .options import OneLabel, add_class_options, add_reading_options, add_units, command, listed

# Narrower and longer than the defaults of Settings, which scores higher in the same time. Those
# cannot change, because programs rely on them to resume their runs.
NEW_RUN: dict[str, Any] = {"steps": 1100, "widths": (16, 32, 32, 48, 48)}


def register(commands: Any) -> None:
    default = training.Settings((), **NEW_RUN)
    parser = command(commands, "train", _train)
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
        help="MinkUNet (the default), SPVCNN, ptv3, or another that is registered",
    )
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
    add("--checkpoint-every", type=int, default=50, metavar="STEPS", help="default: 50")

    parser = command(commands, "demo", _demo)
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        metavar="RUN",
        help="where to keep the scene and the run; default: a new temporary folder",
    )


@contextmanager
def _like_ctrl_c(*numbers: signal.Signals) -> Iterator[None]:
    """Let these signals save a checkpoint too, unless they are ignored, as under nohup."""
    on_main = threading.current_thread() is threading.main_thread()
    taken = [n for n in numbers if on_main and signal.getsignal(n) is signal.SIG_DFL]
    for number in taken:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def _train(arguments: argparse.Namespace) -> None:
    """Train a model on labelled scans.

    Writes the weights, a checkpoint, metrics.json and pictures into RUN. Ctrl-C saves a checkpoint.
    """
    given = {
        f.name: v
        for f in fields(training.Settings)
        if (v := getattr(arguments, f.name)) not in (None, [])
    }
    for name in {"scans", "val"} & given.keys():
        given[name] = [os.path.abspath(path) for path in given[name]]
    if "voxel_size" in given:
        if len(given["voxel_size"]) not in (1, 3):
            raise ValueError("--voxel-size takes one size or three")
        given["voxel_size"] = (given["voxel_size"] * 3)[:3]
    if not given.get("init", BUILTIN).startswith(BUILTIN):
        given["init"] = os.path.abspath(given["init"])
    ranks, stored = Ranks(group := launched_group()), dict[str, Any]()
    if arguments.resume:
        with ending_with_neighbours(ranks):
            found = not ranks.rank and (not arguments.scans or (arguments.out / CONFIG).exists())
            stored = asdict(training.Run.open(arguments.out).settings) if found else {}
            stored = ranks.gather(stored)[0]
    given = (stored or ({"steps": NEW_RUN["steps"]} if "init" in given else NEW_RUN)) | given
    if "scans" not in given:
        raise ValueError("name at least one scan or folder to train on")
    # mlx.launch ends a stuck rank with SIGTERM, which must then stay fatal.
    with _like_ctrl_c(*() if group else (signal.SIGTERM, signal.SIGHUP)):
        training.train(
            training.Settings(**given),
            arguments.out,
            resume=arguments.resume,
            overwrite=arguments.overwrite,
            checkpoint_every=integer(arguments.checkpoint_every, "--checkpoint-every", 1),
            group=group,
            progress=True,
        )


def _demo(arguments: argparse.Namespace) -> None:
    """Train on a generated scene, in under a minute."""
    folder = arguments.out or Path(tempfile.mkdtemp(prefix="mlx-lattice-demo-"))
    scene = folder / "synthetic_town.laz"
    if (folder / CONFIG).exists() and not scene.exists():
        raise FileExistsError(f"{folder} holds a run that is not the demo's; choose another --out")
    folder.mkdir(parents=True, exist_ok=True)
    write_points(scene, training.synthetic_town())
    print(f"This scene is synthetic, so its scores say nothing of real scans: {scene}")
    settings = training.Settings((str(scene.resolve()),), holdout=0.3, steps=120)
    training.train(settings, folder, overwrite=True, progress=True)
    print(
        "\nFor a real file:\n  mlx-lattice train SCAN.laz --classes 1,2,3,4,5,6 --holdout 0.3 "
        "--out RUN"
    )
