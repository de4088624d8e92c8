"""Trains ``builtin:airborne`` on the three scans of IGN, the French mapping agency.

With ``--leave-out``, it trains on two of them and prints its scores on the third.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.optimizers import AdamW

from mlx_lattice import io, ops, training

SCANS = {"town": "ign_town.laz", "barth": "ign_st_barth.laz", "km": "ign_1km_thinned.laz"}
FEATURES = ("height", "intensity", "return_number", "number_of_returns")
NAMES = ("other", "ground", "low vegetation", "medium vegetation", "high vegetation", "building")
SETTINGS = training.Settings(
    (), classes=(1, 2, 3, 4, 5, 6), voxel_size=(0.6, 0.6, 0.15), widths=(16, 32, 32, 48, 48)
)
MERGED = {3: 5, 4: 5}


def relabelled(cloud: io.PointCloud) -> io.PointCloud:
    """St Barth marks only some of its ground, and all its vegetation as high."""
    labels = cloud["classification"].copy()
    ground = cloud.xyz[labels == 2]
    nearest = np.asarray(ops.nearest_points(ground[:, :2], cloud.xyz[:, :2], 3).rows)
    height = cloud.xyz[:, 2] - ground[nearest, 2].mean(axis=1)
    labels[(labels == 1) & (height < 0.2)] = 2
    labels[(labels == 1) & (height < 0.5)] = 0  # grass or not: unknown
    labels[labels == 5] = 3 + np.digitize(height[labels == 5], (0.5, 1.5))
    return replace(cloud, fields={**cloud.fields, "classification": labels})


def variant(cloud: io.PointCloud, share: float, rng: np.random.Generator) -> io.PointCloud:
    """As another survey might see it: thinner, noisier, on other hills and at another size."""
    cloud = cloud.select(rng.random(len(cloud)) < share)
    xyz = (cloud.xyz - cloud.xyz.mean(axis=0)) * [*rng.uniform(0.75, 1.4, 2), 1]
    for _ in range(3):
        direction, length = rng.uniform(0, np.pi), rng.uniform(40, 300)
        along = xyz[:, :2] @ [np.cos(direction), np.sin(direction)]
        xyz[:, 2] += (
            rng.uniform(0, 0.04) * length * np.sin(2 * np.pi * along / length) * rng.random()
        )
    tall = np.isin(cloud["classification"], (5, 6))
    ground = xyz[cloud["classification"] == 2]
    floor = ground[np.asarray(ops.nearest_points(ground[:, :2], xyz[tall, :2], 1).rows)[:, 0], 2]
    xyz[tall, 2] += np.maximum(xyz[tall, 2] - floor - 1.5, 0) * rng.uniform(-0.3, 1)
    xyz += rng.normal(0, rng.uniform(0, 0.04), xyz.shape)
    return io.PointCloud(xyz, {name: cloud[name] for name in (*FEATURES[1:], "classification")})


def write_variants(clouds: dict[str, io.PointCloud], folder: Path) -> None:
    """Scans are drawn by their points, so a thinner one comes in more copies."""
    rng = np.random.default_rng(0)
    for name, cloud in clouds.items():
        copies = {1: 4} if name == "km" else {1: 3, 0.4: 5, 0.15: 10, 0.05: 16}
        for i, share in enumerate(np.repeat(list(copies), list(copies.values()))):
            io.write_points(folder / f"{name}{i}.npz", variant(cloud, share, rng))


def trained(clouds: dict[str, io.PointCloud], steps: int, out: Path) -> training.Run:
    settings = replace(SETTINGS, features=FEATURES, steps=steps)
    with tempfile.TemporaryDirectory() as folder:
        write_variants(clouds, Path(folder))
        dataset = training.ScanDataset(
            folder,
            features=FEATURES,
            classes=settings.classes,
            voxel_size=settings.voxel_size,
            preset="airborne",
            any_density=True,
        )
    schema = replace(dataset.schema, class_names=tuple(enumerate(NAMES, 1)))
    run = training.Run(out, settings, schema)
    mx.random.seed(0)
    model, optimizer = run.new_model(), AdamW(0.0, weight_decay=0.05, bias_correction=True)
    task = training.Segmentation(dataset, settings, prepare=model.prepare)
    training.fit(model, optimizer, task, steps, progress=True)
    model.set_dtype(mx.float16)
    run.save()
    run.save_weights(model)
    return run


def print_scores(run: training.Run, cloud: io.PointCloud) -> None:
    """As ground, vegetation, building and the rest."""
    merge = np.array([MERGED.get(code, code) for code in range(256)])
    for fields in (cloud.fields, {}):
        labels = training.predict(run.model(), run.schema, replace(cloud, fields=fields))
        matrix = training.ConfusionMatrix([2, 5, 6, 1])
        matrix.update(merge[cloud["classification"]], merge[labels])
        print("With its sensor's fields:" if fields else "From positions alone:", matrix, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path, help=f"the folder with {', '.join(SCANS.values())}")
    parser.add_argument("out", type=Path, help="the run folder to write")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--leave-out", choices=SCANS)
    arguments = parser.parse_args()
    clouds = {name: io.read_points(arguments.scans / file) for name, file in SCANS.items()}
    clouds["barth"] = relabelled(clouds["barth"])
    unseen = clouds.pop(arguments.leave_out, None)
    run = trained(clouds, arguments.steps, arguments.out)
    if unseen:
        print_scores(run, unseen)


if __name__ == "__main__":
    main()
