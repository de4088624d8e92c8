"""The main job, from a real scan to a labelled one, on the Metal back end."""

import json
import threading

import mlx.core as mx
import numpy as np
import pytest

import mlx_lattice
from mlx_lattice import io, training
from mlx_lattice.cli import main
from mlx_lattice.kernels.backends import plans
from mlx_lattice.kernels.backends.metal import checked

from support import SHARED, needs_shared

pytestmark = pytest.mark.metal


@needs_shared
def test_train_and_predict_agree_with_the_native_run(tmp_path):
    town = io.read_points(SHARED / "data/scans/ign_town.laz")
    near = np.abs(town.xyz - np.median(town.xyz, axis=0))[:, :2].max(axis=1) < 5
    io.write_points(scan := tmp_path / "crop.laz", town.select(near))
    losses, labels = [], []
    for name in ("native", "metal"):
        run, out = tmp_path / name, tmp_path / f"{name}.laz"
        with mlx_lattice.use_backend(name):
            options = [
                "--steps",
                "3",
                "--crops",
                "2",
                "--crop-voxels",
                "400",
                "--voxel-size",
                "0.5",
            ]
            assert main(["train", str(scan), *options, "--out", str(run)]) == 0
            assert main(["predict", str(run), str(scan), "--views", "1", "-o", str(out)]) == 0
        losses.append(np.array(mx.load(str(run / "checkpoint.safetensors"))["losses"]))
        labels.append(io.read_points(out)["classification"])
        used = json.loads((run / "run.json").read_text())["kernels"]
        assert (used["backend"], bool(used["variants"])) == (name, name == "metal")
    np.testing.assert_allclose(*losses, rtol=0, atol=1e-3)
    assert (labels[0] == labels[1]).mean() > 0.99


def test_the_prefetch_thread_builds_every_plan_and_launches_nothing(tmp_path, monkeypatch):
    threads = {"plans": set(), "launches": set()}

    def spy(owner, name, kind):
        real = getattr(owner, name)

        def watched(*arguments):
            threads[kind].add(threading.current_thread())
            return real(*arguments)

        monkeypatch.setattr(owner, name, watched)

    spy(plans.geometry, "TapMasks", "plans")
    spy(plans, "_parts", "plans")
    spy(checked, "candidates", "launches")
    monkeypatch.setattr(checked, "compare", lambda *variants: None)
    monkeypatch.setattr(checked, "_passed", set())
    monkeypatch.setattr(training.trainer, "_score", lambda *_: 1 / 0)
    io.write_points(tmp_path / "a.npz", training.synthetic_town(60, 1))
    settings = training.Settings(tmp_path / "a.npz", steps=2, widths=(4, 4, 4), crop_voxels=100)
    with mlx_lattice.use_backend("metal"), pytest.raises(ZeroDivisionError):
        training.train(settings, tmp_path / "run")
    assert threads["launches"] == {threading.main_thread()}
    assert threads["plans"]
    assert threading.main_thread() not in threads["plans"]
