"""Trains with the defaults on one scene, and scores on its held-out end and on other scenes."""

import argparse
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from mlx_lattice import io, training

OTHER_SEEDS = (1, 2, 3)


def _scores(
    folder: Path, clouds: Iterable[io.PointCloud], merged: dict[int, int], classes: tuple[int, ...]
) -> str:
    run, matrix, codes = (
        training.Run.open(folder),
        training.ConfusionMatrix(classes),
        np.arange(256),
    )
    codes[list(merged)] = list(merged.values())
    for cloud in clouds:
        found = training.predict(run.model(), run.schema, cloud, views=2)
        matrix.update(codes[cloud[run.schema.label_field]], codes[found])
    return _line(matrix.report())


def _line(report: dict[str, object]) -> str:
    scores: dict[str, float] = report["iou"]  # type: ignore[assignment]
    return f"{report['miou']:.3f} (" + ", ".join(f"{c}: {v:.2f}" for c, v in scores.items()) + ")"


def _train(scan: Path, classes: tuple[int, ...], folder: Path, seed: int) -> None:
    settings = training.Settings((str(scan),), classes=classes, holdout=0.3, seed=seed)
    print(f"{scan.name}, held out:", _line(training.train(settings, folder) or {}))


def street(data: Path, folder: Path, seed: int) -> None:
    from .streets import street_sweep

    classes = (10, 40, 48, 50, 51, 70, 71, 72, 80)
    io.write_points(folder / "street.ply", street_sweep(0))
    _train(folder / "street.ply", classes, folder / "run", seed)
    print("other streets:", _scores(folder / "run", map(street_sweep, OTHER_SEEDS), {}, classes))


def town(data: Path, folder: Path, seed: int) -> None:
    from .old_towns import old_town

    _train(data / "scans/ign_town.laz", (1, 2, 3, 4, 5, 6), folder / "run", seed)
    island = [io.read_points(data / "scans/ign_st_barth.laz")]
    print("St Barth:", _scores(folder / "run", island, {1: 2, 3: 5, 4: 5}, (2, 5, 6)))
    print(
        "old towns:", _scores(folder / "run", map(old_town, OTHER_SEEDS), {3: 5, 4: 5}, (2, 5, 6))
    )


def off_road(data: Path, folder: Path, seed: int) -> None:
    _train(data / "driving/rellis_offroad.bin", (3, 4, 19, 23), folder / "run", seed)


if __name__ == "__main__":
    scenes = {each.__name__: each for each in (street, town, off_road)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", choices=scenes)
    parser.add_argument("data", type=Path, help="the folder that holds scans/ and driving/")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        scenes[given.scene](given.data, Path(scratch), given.seed)
