"""Folders as people really keep them: outputs among the scans, side files, and names that repeat."""

import json

import pytest

from mlx_lattice import training
from mlx_lattice.cli import main
from mlx_lattice.io import PointCloud, find_scans, write_points


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scan(tmp_path):
    def write(name, seed=0, **fields):
        town = training.synthetic_town(20, 2, seed)
        town = PointCloud(town.xyz.round(3), town.fields | fields)
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_points(name, town)
        return town

    return write


def predict(words):
    return main(["predict", "builtin:airborne", "--views=1", *words.split()])


def scores(capsys, words):
    capsys.readouterr()
    assert not main(["evaluate", *words.split(), "--json"])
    out, err = capsys.readouterr()
    return json.loads(out)["accuracy"], err


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("names", "words", "cause"),
    [
        ("q/raw/t.laz q/raw/raw/t.laz", "q/raw -o q", "among the scans"),
        ("q/raw/t.laz q/raw/raw/u.laz", "q/raw -o q", "among the scans"),
        ("z/t.laz z/s/t.laz", "z -o z/s", "one of the scans"),
        ("z/t.laz z/t.ply", "z -o out --format las", "z/t.laz and z/t.ply"),
    ],
)
def test_no_output_replaces_a_scan(scan, tmp_path, capsys, names, words, cause):
    for seed, name in enumerate(names.split()):
        scan(name, seed)
    before = files(tmp_path)
    assert predict(f"{words} --overwrite") == 1
    assert cause in capsys.readouterr().err
    assert files(tmp_path) == before


@pytest.mark.parametrize("suffix", ["laz", "txt"])
def test_outputs_among_the_scans_are_not_taken_for_scans(scan, capsys, suffix):
    scan(f"s/a.{suffix}")
    assert not predict("s -o s/out --format laz")
    scan(f"s/b.{suffix}", 1)
    assert not predict("s -o s/out --format laz") and not predict("s -o s/again")
    assert [path.name for path in find_scans("s")] == [f"a.{suffix}", f"b.{suffix}"]
    assert [path.name for path in find_scans("s/out")] == ["a.laz", "b.laz"]
    assert scores(capsys, "s/out s")[0] == scores(capsys, "s/again s")[0] < 1
