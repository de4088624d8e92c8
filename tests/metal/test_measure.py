"""`tune` and `bench`, by an injected clock."""

import itertools
import json
from functools import partial

import numpy as np
import pytest

import mlx_lattice
from mlx_lattice import LatticeWarning, nn
from mlx_lattice.cli import main
from mlx_lattice.kernels import tuning, watching
from mlx_lattice.measure import bench, timing, tune
from mlx_lattice.measure.timing import Stopwatch

from support import ROOT, assert_close, random_tensor
from support.metal import edit, fresh_kernels  # noqa: F401

pytestmark = pytest.mark.metal

X = random_tensor(np.random.default_rng(0), 20, 3)


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_LATTICE_TUNING", str(path := tmp_path / "cache" / "tuning.json"))
    return path


def stopwatch_with(monkeypatch, costs):
    """Its clock advances only when a variant runs, by that variant's cost or else by 1."""
    now, runner = [0.0], tune.runner

    def costly(variant):
        def run(*operands):
            now[0] += costs.get(variant.name, 1)
            return runner(variant)(*operands)

        return run

    monkeypatch.setattr(tune, "runner", costly)
    return Stopwatch(lambda: now[0], rounds=1)


def ran(layer):
    calls = []
    with mlx_lattice.use_backend("metal"), watching(calls.append):
        got = layer(X).feats
    assert_close(got, layer(X).feats)
    return calls[0].variant.name


@pytest.mark.parametrize(
    ("costs", "winner"),
    [({"gather_mm": 0.5}, "gather_mm"), ({"tall": 0.9}, "tall"), ({"tall": 0.96}, "fine")],
)
def test_a_clear_winner_is_stored_and_used_for_its_problem_alone(monkeypatch, costs, winner):
    layer = nn.SubmConv3d(3, 8)
    assert ran(layer) == "fine"
    forward, *others = tune.tune([(layer, X)], stopwatch_with(monkeypatch, costs))
    assert (forward.default, forward.winner, len(forward.seconds)) == ("fine", winner, 6)
    assert [result.problem.split()[0] for result in others] == ["input-gradient", "weight-gradient"]
    assert (ran(layer), ran(nn.SubmConv3d(3, 7))) == (winner, "fine")
    list(tune.tune([(nn.SubmConv3d(3, 7), X)], Stopwatch(itertools.count().__next__, rounds=1)))
    assert ran(layer) == winner


def test_stored_winners_of_version_1_are_used_on_their_device(file):
    record = json.loads((ROOT / "tests/stored/tuning.json").read_text())
    file.parent.mkdir()
    file.write_text(json.dumps(record | {"device": tuning.device()}))
    assert ran(nn.SubmConv3d(3, 8)) == "tall"


def test_a_wrong_variant_cannot_win(monkeypatch):
    edit(monkeypatch, "gemm_staged.metal", "sums[i] = 0.0f", "sums[i] = 1.0f")
    stopwatch = stopwatch_with(monkeypatch, {"staged": 0.1})
    assert next(tune.tune([(nn.SubmConv3d(3, 8), X)], stopwatch)).winner == "fine"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:40], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: "[" * 10**5, "damaged"),
        (lambda text: text.replace('"winners": {', '"winners": 3, "x": {'), "damaged"),
        (lambda text: text.replace('"tall"', '"quick"'), "unknown variant 'quick'"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "version 2"),
        (lambda text: text.replace('"mlx": "', '"mlx": "9'), "stale.* another mlx"),
        (lambda text: text.replace('"gpu": "', '"gpu": "M'), "stale.* another gpu"),
        (lambda text: text.replace('"kernels": "', '"kernels": "0'), "stale.* another kernels"),
    ],
)
def test_a_damaged_or_stale_file_is_ignored_with_one_warning(file, change, cause):
    file.parent.mkdir()
    file.write_text(change(tuning.encode({"any": "tall"}).decode()))
    with pytest.warns(LatticeWarning, match=cause) as caught:
        assert ran(nn.SubmConv3d(3, 8)) == ran(nn.SubmConv3d(3, 8)) == "fine"
    assert len(caught) == 1


def test_the_tune_command(monkeypatch, file, capsys):
    stopwatch = stopwatch_with(monkeypatch, {"staged": 0.5})
    monkeypatch.setattr(timing, "Stopwatch", lambda: stopwatch)
    with mlx_lattice.use_backend("metal"):
        assert main(["tune", "--voxels", "12", "--widths", "4,4", "--dtype", "float32"]) == 0
    assert set(json.loads(file.read_text())["winners"].values()) == {"staged"}
    assert "| staged  | 2.00x |" in capsys.readouterr().out


def test_the_bench_command_prints_one_table(monkeypatch, capsys):
    ticking = partial(Stopwatch, itertools.count(0, 0.5).__next__, rounds=1)
    monkeypatch.setattr(timing, "Stopwatch", ticking)
    assert main(["bench", "--voxels", "30"]) == 0
    about, table = capsys.readouterr().out.strip().split("\n\n")
    header, _, *rows = ([c.strip() for c in row.split("|")[1:-1]] for row in table.splitlines())
    assert about.endswith("30 voxels")
    assert [name.split()[0] for name in header] == ["work", *bench.available_backends()]
    assert (rows[0][0], rows[-2][0]) == ("mx.matmul, 256 channels", "U-Net forward")
    assert {cell.split(",")[0] for row in rows for cell in row[1:]} == {"500.00 ms"}
