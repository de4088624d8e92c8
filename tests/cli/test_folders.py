"""Folders as people really keep them: outputs among the scans, side files, repeated names."""

import json

import numpy as np
import pytest

from mlx_lattice import training
from mlx_lattice.cli import main
from mlx_lattice.io import PointCloud, find_scans, read_points, write_points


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
    assert scores(capsys, "builtin:airborne s --views=1")[0] == scores(capsys, "s/again s")[0] < 1


def wrong(labels, share):
    """The labels, with the first ``share`` of them changed to another that occurs."""
    first = np.arange(len(labels)) < share * len(labels)
    return np.where(first, np.where(labels == 2, 6, 2), labels).astype(np.uint8)


@pytest.mark.parametrize("old", ["corrected", "unclassified", "earlier model"])
def test_the_field_that_predict_wrote_last_is_scored(scan, capsys, old):
    labels = scan("truth.laz")["classification"]
    fields = {
        "corrected": {"classification": wrong(labels, 1e-3)},
        "unclassified": {"classification": np.ones_like(labels)},
        "earlier model": {"first": wrong(labels, 0.5)},
    }[old]
    scan("out.laz", **fields, second=wrong(labels, 0.25))
    accuracy, warning = scores(capsys, "out.laz truth.laz")
    assert accuracy == pytest.approx(0.75, abs=0.01)
    assert f"scoring the field 'second', and not {next(iter(fields))!r}" in warning


def test_a_scanners_flags_are_no_predictions(scan, capsys):
    town = scan("town.laz")
    labels = town["classification"]
    write_points("truth.csv", PointCloud(town.xyz, {"classification": labels}))
    scan("out.laz", classification=wrong(labels, 5e-3), point_source_id=wrong(labels, 0.5))
    assert scores(capsys, "out.laz truth.csv") == (pytest.approx(0.995, abs=2e-3), "")


def test_files_are_paired_by_their_whole_names(scan, capsys):
    for seed, name in enumerate(["2023/t.laz", "2023/t.ply", "2024/t.laz", "t.laz"]):
        labels = scan(f"y/raw/{name}", seed)["classification"]
        scan(f"y/{name}", seed, classification=wrong(labels, 0.25))
    for truth in ("y/raw", "y/raw/2023 y/raw/2024", "y/raw/2024/t.laz", "y/raw/2023/t.ply"):
        assert scores(capsys, f"y {truth}")[0] == pytest.approx(0.75, abs=0.01)
    scan("y/2024/t.las", 2)
    assert main(["evaluate", "y", "y/raw"]) == 1
    assert "both y/2024/t.las and y/2024/t.laz" in capsys.readouterr().err


def test_a_scan_without_true_labels_is_passed_over(scan, capsys):
    town = scan("s/a.ply")
    write_points("s/b.ply", PointCloud(town.xyz))
    for name in "ab":
        scan(f"out/{name}.ply", classification=wrong(town["classification"], 0.25))
    accuracy, note = scores(capsys, "out s")
    assert accuracy == pytest.approx(0.75, abs=0.01) and "passed over s/b.ply" in note
    assert main(["evaluate", "out", "s/b.ply"]) == 1


@pytest.mark.parametrize(
    "text", ["tile,date,operator\na,2024-01-02,B\n", "tile;xmin;ymin;xmax;ymax\n1;0;0;20;20\n"]
)
def test_an_index_of_the_tiles_is_passed_over(scan, tmp_path, text):
    (tmp_path / "index.csv").write_text(text)
    assert [path.name for path in find_scans(".")] == ["index.csv"]
    for name in ("a.laz", "b.csv"):
        scan(name)
    (tmp_path / "c.csv").write_text("1,2,3\n4,5,6\n")
    (tmp_path / "coded.csv").write_text("E,N,H\n1,2,3\n")
    (tmp_path / "damaged.csv").write_text("x,y,z\na,b,c\n")
    with pytest.warns(UserWarning, match="passed over index.csv"):
        assert [path.stem for path in find_scans(".")] == ["a", "b", "c", "coded", "damaged"]


def test_what_a_run_cannot_know_of_a_new_file_is_pointed_out(scan, capsys):
    labels = scan("a.ply")["classification"].astype(np.int32)
    scan("a.ply", classification=labels + 300)
    small = "--steps 1 --widths 8,8 --crops 1 --crop-voxels 200"
    assert not main(f"train a.ply --units ft -o run {small}".split())
    for flags, warned in (("-o a.las", True), ("-o b.las --units ft", False)):
        capsys.readouterr()
        assert not main(f"predict run a.ply --views 1 {flags}".split())
        notes = capsys.readouterr().err
        assert ("trained with --units ft" in notes) == warned
        assert "go into extra_classification" in notes
    assert read_points("a.las")["classification"].min() > 300


def test_a_sweep_is_told_the_field_that_it_can_hold(scan, capsys):
    write_points("a.bin", PointCloud(scan("a.ply").xyz))
    assert predict("a.bin -o b.bin") == 1
    assert "--label-field label" in capsys.readouterr().err
