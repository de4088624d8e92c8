"""Trains ``builtin:airborne``. Its card has the commands."""

import argparse
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_lattice import io, training

from .labels import HIGH_NOISE, LABEL_SETS, LOW_NOISE, NAMES
from .sensor import simulated
from .surveys import SCANS, relabelled, variant

FEATURES = ("height", "intensity", "return_number", "number_of_returns")
SIZE = (0.6, 0.6, 0.15)
SCHEMA = training.Schema(
    "classification",
    tuple(NAMES),
    FEATURES,
    (),
    (),
    SIZE,
    version=3,
    class_names=tuple(NAMES.items()),
    any_density=True,
    noise_classes=(LOW_NOISE, HIGH_NOISE),
)
SETTINGS = training.Settings(
    (),
    features=FEATURES,
    classes=tuple(NAMES),
    voxel_size=SIZE,
    widths=(16, 32, 48, 64, 64),
    crops=6,
    crop_voxels=3000,
)


def simulated_files(folder: Path, seeds: range) -> Iterator[Path]:
    for seed in seeds:
        if not (path := folder / f"simulated-{seed}.npz").exists():
            io.write_points(path, simulated(seed))
        codes = np.load(path)["classification"]
        if (codes == 6).sum() < 0.8 * len(codes):  # a roof alone looks like a field
            yield path


def real_files(folder: Path, data: Path, left_out: list[str]) -> Iterator[Path]:
    for number, scan in enumerate(SCANS):
        paths = [folder / f"{Path(scan.file).stem}-{i}.npz" for i in range(scan.variants)]
        if scan.survey in left_out:
            continue
        if not paths[-1].exists():
            cloud = relabelled(scan, data)
            for i, path in enumerate(paths):
                io.write_points(path, variant(cloud, np.random.default_rng([number, i])))
        yield from paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="a folder for the scans that are made")
    parser.add_argument("out", type=Path, help="the run folder to write; it resumes")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 800), help="the range of scenes")
    parser.add_argument("--real", type=Path, help="the folder that holds scans/ and airborne/")
    parser.add_argument("--leave-out", nargs="+", default=[], choices={s.survey for s in SCANS})
    parser.add_argument("--init", type=Path, help="a run to start from")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--learning-rate", type=float, default=4e-3)
    given = parser.parse_args()
    given.scratch.mkdir(parents=True, exist_ok=True)
    files = list(simulated_files(given.scratch, range(*given.seeds)))
    files += real_files(given.scratch, given.real, given.leave_out) if given.real else ()
    start = training.Run.open(given.init) if given.init else None
    with warnings.catch_warnings(action="ignore"):  # many scans lack fields on purpose
        like = start.schema if start else SCHEMA
        dataset = training.ScanDataset(files, like=like, units="m", label_sets=LABEL_SETS)
    settings = replace(
        SETTINGS, steps=given.steps, learning_rate=given.learning_rate, seed=given.seeds[0]
    )
    run = training.Run(given.out, settings, replace(dataset.schema, training_units=None))
    mx.random.seed(0)
    model = start.model() if start else run.new_model()
    model.set_dtype(mx.float32)
    optimizer = training.FusedAdamW(0.0, weight_decay=0.05, bias_correction=True)
    task = training.Segmentation(dataset, settings, prepare=model.prepare)
    progress = given.out / "progress"
    training.fit(
        model.train(), optimizer, task, given.steps, folder=progress, resume=True, progress=True
    )
    model.set_dtype(mx.float16)
    run.save()
    run.save_weights(model)


if __name__ == "__main__":
    main()
