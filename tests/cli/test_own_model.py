"""A user's model in a run folder."""

import pickle
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from mlx.optimizers import Adam

from mlx_lattice import SparseTensor, io, models, nn, training

SMALL = {"crops": 2, "crop_voxels": 400, "steps": 2}
MODULE = """
import mlx.nn
from mlx_lattice import models, nn

@models.register_model(task="segmentation")
class Mine(mlx.nn.Module):
    def __init__(self, in_channels, out_channels, dilation={}):
        super().__init__()
        self.conv = nn.SubmConv3d(in_channels, out_channels, dilation=dilation)

    def __call__(self, x):
        return self.conv(x)
"""


@models.register_model(task="segmentation")
class Projecting(mlx.nn.Module):
    """Each construction draws other arrays that are no parameters."""

    def __init__(self, in_channels, out_channels, gives_matrix=False):
        super().__init__()
        self.projection = np.random.default_rng().random(in_channels, "f4")
        self._gains = [mx.array(np.random.default_rng().random(out_channels, "f4"))]
        self.head, self.gives_matrix = nn.Linear(in_channels, out_channels), gives_matrix

    def __call__(self, x):
        y = self.head(x * self.projection) * self._gains[0]
        return y.values if self.gives_matrix else y


@models.register_model(task="segmentation")
class Counting(mlx.nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.head, self._calls = nn.Linear(in_channels, out_channels), defaultdict(int)

    def __call__(self, x):
        if self.training:
            self._calls["training"] += mx.array(1)
        return 0 * self.head(x)


@pytest.fixture
def scan(tmp_path):
    io.write_points(tmp_path / "town.laz", training.synthetic_town(30, 2))
    return str(tmp_path / "town.laz")


def test_a_run_keeps_the_arrays_that_are_no_parameters(scan, tmp_path):
    io.write_points(tmp_path / "val.laz", training.synthetic_town(30, 2, 1))
    settings = training.Settings(scan, str(tmp_path / "val.laz"), model=Projecting, **SMALL)
    training.train(settings, tmp_path / "run")
    run = training.Run.open(tmp_path / "run")
    first = run.model()
    x = SparseTensor([[0, 0, 0, 0]], mx.ones((1, len(run.schema.mean))))
    assert mx.array_equal(first(x).values, run.model()(x).values)
    training.train(training.Settings((), steps=3), run.folder, resume=True)
    training.train(training.Settings(scan, init=run.folder, **SMALL), tmp_path / "tuned")
    for later in run.model(), run.model(best=True), training.Run.open(tmp_path / "tuned").model():
        assert np.array_equal(later.projection, first.projection)
        assert mx.array_equal(later._gains[0], first._gains[0])


def test_the_best_model_has_the_arrays_of_its_own_step(scan, tmp_path):
    io.write_points(tmp_path / "val.laz", training.synthetic_town(30, 2, 1))
    scored = {"val": str(tmp_path / "val.laz"), "score_every": 1}
    training.train(training.Settings(scan, model=Counting, **scored, **SMALL), tmp_path / "run")
    run = training.Run.open(tmp_path / "run")
    best, last = run.model(best=True)._calls, run.model()._calls
    assert last["training"] - best["training"] == 1  # of equal scores, the first is best
    assert last["never"] == 0


def test_pickled_settings_still_leave_a_run_its_own(scan, tmp_path):
    training.train(training.Settings(scan, **SMALL), tmp_path / "run")
    sent = pickle.loads(pickle.dumps(training.Settings(scan)))
    training.train(replace(sent, steps=3), tmp_path / "run", resume=True)
    assert training.Run.open(tmp_path / "run").settings.crop_voxels == 400


def test_a_resumed_fit_keeps_them_too(scan, tmp_path):
    data = training.ScanDataset(scan)
    task = training.Segmentation(data, training.Settings(scan, **SMALL))
    first, second = (Projecting(len(data.schema.mean), len(data.schema.classes)) for _ in "ab")
    training.fit(first, Adam(0.0), task, 1, folder=tmp_path / "fit")
    training.fit(second, Adam(0.0), task, 2, folder=tmp_path / "fit", resume=True)
    assert np.array_equal(first.projection, second.projection)


def test_load_weights_takes_the_best_file_of_a_fit(scan, tmp_path):
    data = training.ScanDataset(scan)
    task = training.Segmentation(data, training.Settings(scan, **SMALL), data)
    first, second = (Projecting(len(data.schema.mean), len(data.schema.classes)) for _ in "ab")
    training.fit(first, Adam(0.0), task, 1, folder=tmp_path / "fit", score_every=1)
    second.load_weights(str(tmp_path / "fit/best.safetensors"))
    assert mx.array_equal(second.head.weight, first.head.weight)


def test_a_matrix_in_place_of_a_tensor_is_named(scan, tmp_path):
    settings = training.Settings(scan, model=Projecting, model_config={"gives_matrix": True})
    with pytest.raises(ValueError, match="the model's result"):
        training.train(settings, tmp_path / "run")


def test_the_command_imports_it_and_a_changed_default_changes_no_run(scan, tmp_path):
    def command(dilation, *words):
        (tmp_path / "mine.v2.py").write_text(MODULE.format(dilation))
        start = [sys.executable, "-B", "-P", "-m", "mlx_lattice.cli"]
        subprocess.run([*start, *words, "--import=mine.v2.py"], cwd=tmp_path, check=True)

    command(1, "train", scan, "--model=Mine", "--steps=2", "--out=run")
    for dilation in (1, 3):
        command(dilation, "predict", "run", scan, f"--out={dilation}.laz", "--confidence")
    before, after = (io.read_points(tmp_path / f"{dilation}.laz") for dilation in (1, 3))
    assert np.array_equal(before["confidence"], after["confidence"])
