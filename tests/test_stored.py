"""What an earlier release stored must open to the same results. Never regenerate these files."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_lattice import artifact, io, ops, training
from mlx_lattice.cli import main

from support import assert_close

V1 = Path(__file__).parent / "stored" / "v1"
EXPECTED = json.loads((V1 / "expected.json").read_text())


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
