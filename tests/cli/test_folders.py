"""Folders as people really keep them: outputs among the scans, side files, repeated names."""

import json
from pathlib import Path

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
def test_of_several_changed_fields_the_user_picks_one(scan, capsys, old):
    labels = scan("truth.laz")["classification"]
    fields = {
        "corrected": {"classification": wrong(labels, 1e-3)},
        "unclassified": {"classification": np.ones_like(labels)},
        "earlier model": {"first": wrong(labels, 0.5)},
    }[old]
    scan("out.laz", **fields, second=wrong(labels, 0.25))
    assert main(["evaluate", "out.laz", "truth.laz"]) == 1
    assert f"{next(iter(fields))}, second; name the" in capsys.readouterr().err
    accuracy, _ = scores(capsys, "out.laz truth.laz --predicted-field second")
    assert accuracy == pytest.approx(0.75, abs=0.01)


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
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_index_of_the_tiles_is_passed_over(scan, tmp_path, text, encoding):
    (tmp_path / "index.csv").write_text(text, encoding)
    assert [path.name for path in find_scans(".")] == ["index.csv"]
    for name in ("a.laz", "b.csv"):
        scan(name)
    (tmp_path / "c.csv").write_text("1,2,3\n4,5,6\n")
    (tmp_path / "coded.csv").write_text("E,N,H\n1,2,3\n")
    (tmp_path / "damaged.csv").write_text("x,y,z\na,b,c\n")
    with pytest.warns(UserWarning, match="passed over index.csv"):
        assert [path.stem for path in find_scans(".")] == ["a", "b", "c", "coded", "damaged"]


def test_a_run_in_feet_takes_no_unnamed_unit_for_metres(scan, capsys):
    labels = scan("a.ply")["classification"].astype(np.int32)
    scan("a.ply", classification=labels + 300)
    small = "--steps 1 --widths 8,8 --crops 1 --crop-voxels 200"
    assert not main(f"train a.ply --units ft -o run {small}".split())
    assert not main(["export", "run", "-o", "bundle"])
    for words, cause in (
        ("run a.ply -o b.ply", "trained with --units ft"),
        ("bundle a.ply -o b.ply", "trained with --units ft"),
        ("run a.ply -o b.las --units ft", "do not fit LAS's classification"),
    ):
        assert main(f"predict {words}".split()) == 1
        assert cause in capsys.readouterr().err
    assert not main(["predict", "run", "a.ply", "-o", "b.ply", "--units", "ft"])
    assert read_points("b.ply")["classification"].min() > 300


def test_classes_that_the_model_lacks_stay_and_noise_is_no_context(scan):
    town = scan("clean.laz")
    marked = town.select(np.r_[np.arange(len(town)), np.arange(200)])
    marked.xyz[-200:, 2] -= 3
    marked["classification"][-200:] = np.repeat([7, 18], 100)
    marked["classification"][:30] = np.repeat([9, 12, 64], 10)
    write_points("marked.laz", marked)
    for words in ("clean.laz -o a.laz", "marked.laz -o b.laz", "marked.laz -o c.laz --relabel"):
        assert not predict(words)
    clean, kept, anew = (read_points(f"{name}.laz")["classification"] for name in "abc")
    assert (kept == np.r_[marked["classification"][:30], clean[30:], [7] * 100, [18] * 100]).all()
    assert not {9, 12, 64} & set(anew)


def test_an_output_is_finished_only_for_the_same_scan_and_options(scan, tmp_path, capsys):
    def skipped(words="s -o out"):
        capsys.readouterr()
        assert not predict(words)
        return "Skipped" in capsys.readouterr().out

    scan("s/a.laz")
    assert (skipped(), skipped(), skipped("s -o out --confidence"), skipped()) == (0, 1, 0, 0)
    scan("s/a.laz", 1)
    assert (skipped(), skipped()) == (False, True)
    scan("out/a.laz", 2)
    theirs = files(tmp_path / "out")
    assert predict("s -o out") == 1 and "--overwrite" in capsys.readouterr().err
    assert files(tmp_path / "out") == theirs


@pytest.mark.parametrize("damaged", ["a.laz", "b.ply", "c.txt"])
def test_a_damaged_tile_is_reported_once_the_others_are_labelled(scan, tmp_path, capsys, damaged):
    names = ["a.laz", "b.ply", "c.txt"]
    for number, name in enumerate(names):
        town = scan(f"s/{name}", number)
        write_points(f"s/{name}", PointCloud(town.xyz + np.array([20 * number, 0, 0]), town.fields))
    (tmp_path / "s/readme.txt").write_text("Flown in 2020.\n", encoding="utf-16")
    path = tmp_path / "s" / damaged
    path.write_bytes(path.read_bytes()[:3000] + b"\n1 2\nx\n1 2 3 4 5 6 7 8 9\n")
    assert predict("s -o out") == 1
    said = capsys.readouterr().err
    assert "1 of 3 scans failed" in said and damaged in said and "readme.txt" in said
    assert sorted(p.name for p in tmp_path.glob("out/[!.]*")) == sorted(set(names) - {damaged})


def test_a_folder_under_another_name_is_still_the_scans_own(scan, tmp_path, monkeypatch):
    scan("tiles/a.laz")
    (tmp_path / "other").symlink_to("tiles")
    monkeypatch.setattr(Path, "resolve", Path.absolute)  # as on a disk that ignores case
    before = files(tmp_path)
    assert predict("tiles -o other --overwrite") == 1
    assert files(tmp_path) == before


def test_a_sweep_is_told_the_field_that_it_can_hold(scan, capsys):
    write_points("a.bin", PointCloud(scan("a.ply").xyz))
    assert predict("a.bin -o b.bin") == 1
    assert "--label-field label" in capsys.readouterr().err
