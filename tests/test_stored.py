"""What an earlier release stored must open to the same results. Never regenerate these files."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import artifact, events, io, ops, training
from mlx_lattice.cli import main

from support import assert_close

V1 = Path(__file__).parent / "stored" / "v1"
V2 = V1.with_name("v2")
EXPECTED, EXPECTED_V2 = (json.loads((v / "expected.json").read_text()) for v in (V1, V2))


def test_a_run_and_its_artifact_give_the_same_scores():
    run = training.Run.open(V1 / "run")
    x, _ = training.network_input(run.schema, io.read_points(V1 / "scan.csv"))
    for model in (run.model(), artifact.load_lattice_program(V1 / "bundle")):
        assert_close(model(x).feats[:: x.capacity // 4], EXPECTED["scores"])


def test_a_checkpoint_resumes(tmp_path):
    shutil.copytree(V1 / "run", tmp_path / "run")
    config = tmp_path / "run/run.json"
    config.write_text(config.read_text().replace('"steps": 3', '"steps": 4'))
    assert main(["train", str(V1 / "scan.csv"), "--resume", "--out", str(tmp_path / "run")]) == 0
    losses = mx.load(str(tmp_path / "run/checkpoint.safetensors"))["losses"].tolist()
    assert (losses[:3], len(losses)) == (EXPECTED["losses"], 4)


def test_entropy_streams_decode():
    prob = np.tile([0.5, 0.125, 0.375], (12, 1))
    for name in ("range", "rans"):
        symbols = getattr(ops, f"{name}_decode_from_prob")(prob, bytes.fromhex(EXPECTED[name]))
        assert symbols.tolist() == [0, 1, 2] * 4


def test_a_run_of_version_2_and_its_quantized_bundle_give_the_same_scores():
    run, bundle = training.Run.open(V2 / "run"), training.Labeller.open(V2 / "bundle")
    assert bundle.schema == replace(run.schema, training_units=None)  # which it did not store
    x, _ = training.network_input(run.schema, io.read_points(V1 / "scan.csv"))
    for model, name in ((run.model(), "scores"), (bundle.model, "quantized")):
        assert_close(model(x).feats[:: x.capacity // 4], EXPECTED_V2[name])
    assert run.model(best=True)(x).values.shape == (x.capacity, 2)


def test_a_checkpoint_of_version_2_is_extended_with_its_validation_scores(tmp_path):
    run = shutil.copytree(V2 / "run", tmp_path / "run")
    scans = [str(V1 / "scan.csv"), "--val", str(V2 / "val.csv")]
    assert main(["train", *scans, "--resume", "--steps", "4", "--out", str(run)]) == 0
    losses = mx.load(str(run / "checkpoint.safetensors"))["losses"].tolist()
    assert (losses[:3], len(losses)) == (EXPECTED_V2["losses"], 4)
    then, now = (json.loads((r / "validation.json").read_text()) for r in (V2 / "run", run))
    assert (now["scores"][:3], len(now["scores"])) == (then["scores"], 4)


@pytest.mark.parametrize("name", ["JITCNormal", "JITCUniform"])
def test_a_seed_names_the_same_random_weights(name):
    matrix = getattr(events, name)(1.0, 3.0, 0.5, 7, shape=(3, 5))
    assert_close(matrix.todense(), EXPECTED_V2[name])


def test_a_marked_folder_of_predictions_stays_apart(tmp_path):
    (tmp_path / "out").mkdir()
    for folder in (tmp_path, tmp_path / "out"):
        shutil.copy(V1 / "scan.csv", folder)
    shutil.copy(V1.with_name("predicted.json"), tmp_path / "out/.predicted.json")
    assert io.find_scans(tmp_path) == [tmp_path / "scan.csv"]
