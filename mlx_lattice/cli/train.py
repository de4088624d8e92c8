"""``train`` and ``demo``."""

import argparse
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path

from .. import training
from ..io import write_points
from ..training.loop import launched_group
from ..training.runs import RUN_FILES

_TILE = 60  # metres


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


def train_command(arguments: argparse.Namespace) -> None:
    given = {
        f.name: v
        for f in fields(training.Settings)
        if (v := getattr(arguments, f.name)) not in (None, [])
    }
    if "voxel_size" in given:
        if len(given["voxel_size"]) not in (1, 3):
            raise ValueError("--voxel-size takes one size or three")
        given["voxel_size"] = (given["voxel_size"] * 3)[:3]
    group = launched_group()
    # mlx.launch ends a stuck rank with SIGTERM, which must then stay fatal.
    with _like_ctrl_c(*() if group else (signal.SIGTERM, signal.SIGHUP)):
        training.train(
            training.Settings(**{"scans": (), **given}),
            arguments.out,
            resume=arguments.resume,
            overwrite=arguments.overwrite,
            checkpoint_every=arguments.checkpoint_every,
            group=group,
            progress=True,
        )


def write_demo_tiles(folder: Path) -> None:
    """Two labelled tiles side by side, for the manual's examples."""
    folder.mkdir(parents=True, exist_ok=True)
    for row, name in enumerate(("south", "north")):
        tile = training.synthetic_town(_TILE, 2, seed=1 + row)
        tile.xyz[:, 1] += row * _TILE
        write_points(folder / f"{name}.laz", tile)


def demo_command(arguments: argparse.Namespace) -> None:
    folder = arguments.out or Path(tempfile.mkdtemp(prefix="mlx-lattice-demo-"))
    scene = folder / "synthetic_town.laz"
    taken = [name for name in (*RUN_FILES, "scans") if (folder / name).exists()]
    if taken and not scene.exists():
        raise FileExistsError(
            f"{folder} holds {taken[0]} that is not the demo's; choose another --out"
        )
    folder.mkdir(parents=True, exist_ok=True)
    write_points(scene, training.synthetic_town())
    write_demo_tiles(folder / "scans")
    print(f"This scene is synthetic, so its scores say nothing of real scans: {scene}")
    settings = training.Settings((str(scene.resolve()),), holdout=0.3, steps=120)
    training.train(settings, folder, overwrite=True, progress=True)
    print(
        f"\nThe manual's examples run in {folder}, on the tiles in its folder scans:\n"
        "  mlx-lattice predict builtin:airborne scans -o labelled\n"
        "For a real file:\n  mlx-lattice train SCAN.laz --holdout 0.3 --out RUN"
    )
