"""What ``evaluate`` counts, and what a run remembers of its settings."""

import json
import os
import resource
from dataclasses import replace

import numpy as np
import pyproj
import pytest

from mlx_lattice import io, training
from mlx_lattice.cli import main
from mlx_lattice.training.scans import survey

SMALL = {"widths": (8, 8), "crops": 2, "crop_voxels": 400, "steps": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scoring")
    io.write_points(folder / "town.laz", training.synthetic_town(30, 2))
    training.train(training.Settings(str(folder / "town.laz"), **SMALL), folder / "run")
    return folder


def report(capsys, *arguments):
    capsys.readouterr()
    assert not main(["evaluate", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def test_a_model_gets_no_credit_for_marks_of_noise_that_it_cannot_give(folder, tmp_path, capsys):
    town = training.synthetic_town(30, 2)
    town["classification"][::20] = 7
    io.write_points(tmp_path / "a.laz", town)
    assert report(capsys, folder / "run", tmp_path / "a.laz", "--classes=2,7")["iou"]["7"] == 0


def test_only_the_classes_of_las_give_a_terrain(tmp_path, capsys):
    town = training.synthetic_town(30, 2)
    town.fields["label"] = town["classification"]
    io.write_points(scan := tmp_path / "a.laz", town)
    for field, has_terrain in ("classification", True), ("label", False):
        found = report(capsys, scan, scan, "--label-field", field, "--predicted-field", field)
        assert bool(found["terrain"]) == has_terrain


@pytest.mark.parametrize(
    ("options", "unit", "rmse"), [((), None, 10), (("--units=ft",), "m", 3.05)]
)
def test_the_terrains_error_is_in_metres_only_if_a_unit_is_named(
    tmp_path, capsys, options, unit, rmse
):
    xy = np.random.default_rng(0).uniform(0, 30, (500, 2))
    xyz, low = np.r_[np.c_[xy, np.zeros(500)], np.c_[xy, np.full(500, 10)]], np.arange(1000) < 500
    fields = {"classification": np.where(low, 2, 6), "guess": np.where(low, 6, 2)}
    io.write_points(scan := tmp_path / "a.ply", io.PointCloud(xyz, fields))
    terrain = report(capsys, scan, scan, "--predicted-field=guess", *options)["terrain"]
    assert (terrain["unit"], terrain["rmse"]) == (unit, pytest.approx(rmse, abs=0.01))


def test_scans_with_and_without_a_unit_share_no_terrain_error(tmp_path, capsys):
    for name in "ab":
        io.write_points(tmp_path / f"{name}.ply", training.synthetic_town(30, 2))
    (tmp_path / "a.prj").write_text(pyproj.CRS("EPSG:2263").to_wkt())
    arguments = tmp_path, tmp_path, "--predicted-field=classification"
    main(["evaluate", *map(str, arguments)])
    printed = capsys.readouterr()
    assert "only some scans name a unit" in printed.err
    assert "terrain" not in printed.out
    assert report(capsys, *arguments, "--units=ft")["terrain"]["unit"] == "m"


def test_rays_with_no_return_are_not_scored(tmp_path):
    town = training.synthetic_town(30, 2)
    town.xyz[:400] = 0
    io.write_points(tmp_path / "a.ply", town)
    settings = training.Settings(str(tmp_path / "a.ply"), preset="driving", **SMALL)
    assert np.sum(training.train(settings, tmp_path / "run")["confusion"]) == len(town) - 400


def test_replacing_one_setting_gives_no_other(folder, tmp_path):
    settings = training.Settings(str(folder / "town.laz"), init=folder / "run")
    training.train(replace(settings, steps=1, crop_voxels=400), tmp_path)
    assert training.Run.open(tmp_path).settings.widths == (8, 8)
    with pytest.raises(ValueError, match="widths"):
        training.train(replace(settings, widths=(4, 4)), tmp_path / "other")


def test_a_run_from_python_resumes_in_another_folder(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    training.train(training.Settings("town.laz", **SMALL), tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    assert training.train(training.Settings((), steps=3), "run", resume=True)["steps"] == 3


@pytest.mark.parametrize("wrong", [{"ignore_label": "2"}, {"widths": ["a"]}, {"holdout": "x"}])
def test_a_setting_of_another_type_is_refused(folder, tmp_path, wrong):
    record = json.loads((folder / "run/run.json").read_text())
    record["settings"] |= wrong
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(ValueError, match=rf"run\.json is damaged: .*{next(iter(wrong))}"):
        training.Run.open(tmp_path)


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "scans"])
def test_the_demo_replaces_nothing_of_the_users(tmp_path, capsys, name):
    (tmp_path / name).write_text("mine")
    assert main(["demo", "--out", str(tmp_path)]) and name in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_many_small_tiles_keep_few_files_open(folder, tmp_path, monkeypatch):
    town = training.synthetic_town(90, 2)
    numbers = (town.xyz[:, :2] // 10).clip(0, 8) @ [9, 1]
    (tmp_path / "tiles").mkdir()
    for number in range(81):
        io.write_points(tmp_path / f"tiles/{number}.las", town.select(numbers == number))
    labeller = training.Labeller.open(folder / "run", views=1)
    monkeypatch.setattr(survey, "_SMALL", 0)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 32, hard))
    try:
        done = training.label_files(labeller, tmp_path / "tiles", tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert done.points == len(town)


def test_a_tile_that_was_never_classified_is_not_trained_on(folder, tmp_path):
    raw = training.synthetic_town(30, 2)
    raw["classification"][:] = 0
    io.write_points(tmp_path / "raw.laz", raw)
    with pytest.warns(UserWarning, match="raw.laz: its points are all 0"):
        data = training.ScanDataset([folder / "town.laz", tmp_path / "raw.laz"])
    assert (len(data), data.schema.classes) == (1, (2, 5, 6))


def test_a_tile_without_a_unit_beside_one_in_feet_is_refused(folder, tmp_path):
    (tmp_path / "tiles").mkdir()
    town = training.synthetic_town(30, 2)
    io.write_points(tmp_path / "tiles/local.laz", town)
    town.xyz = town.xyz / 0.3048 + [1e6, 2e5, 0]
    io.write_points(tmp_path / "tiles/silent.laz", town.select(slice(500)))
    town.description = io.Description(io.Frame.of(2263))
    io.write_points(tmp_path / "tiles/feet.laz", town)
    labeller = training.Labeller.open(folder / "run", views=1)
    with pytest.raises(training.FailedScans, match=r"^1 of 3.*silent.laz names no unit.*feet.laz"):
        training.label_files(labeller, tmp_path / "tiles", tmp_path / "out")


def test_labels_replace_no_measurement(folder, tmp_path):
    labeller = training.Labeller.open(folder / "run")
    with pytest.raises(ValueError, match="would replace the scan's intensity"):
        training.label_files(labeller, folder / "town.laz", tmp_path / "a.laz", field="Intensity")


def test_a_file_gets_no_credit_for_the_noise_that_predict_kept(tmp_path, capsys):
    town = training.synthetic_town(30, 2)
    town["classification"][::20] = 7
    io.write_points(scan := tmp_path / "a.laz", town)
    for name, options in ("kept.laz", []), ("own.laz", ["--relabel"]):
        main(["predict", "builtin:airborne", str(scan), "-o", str(tmp_path / name), *options])
    assert "7" not in report(capsys, tmp_path / "kept.laz", scan)["iou"]
    assert report(capsys, tmp_path / "own.laz", scan)["iou"]["7"] < 0.1


def test_points_that_were_never_classified_change_no_score(folder, tmp_path, capsys):
    training.label_files(
        training.Labeller.open("builtin:airborne"), folder / "town.laz", tmp_path / "found.laz"
    )
    truth, found = io.read_points(folder / "town.laz"), io.read_points(tmp_path / "found.laz")
    truth.xyz[:, 2] += np.sin(truth.xyz[:, 0]).round(2)
    found.xyz, is_done = truth.xyz, truth.xyz[:, 0] < 15
    truth["classification"][~is_done] = 0
    reports = []
    for rows in slice(None), is_done:
        io.write_points(tmp_path / "truth.laz", truth.select(rows))
        io.write_points(tmp_path / "found.laz", found.select(rows))
        reports.append(report(capsys, tmp_path / "found.laz", tmp_path / "truth.laz"))
    assert reports[0] == reports[1] | {"ignored_points": (~is_done).sum()}
    assert reports[0]["terrain"]["rmse"] < 0.2


def test_a_holdout_without_labels_gives_no_score(tmp_path):
    town = training.synthetic_town(30, 2)
    town["classification"][town.xyz[:, 0] > 15] = 9
    io.write_points(scan := tmp_path / "a.laz", town)
    settings = training.Settings(str(scan), holdout=0.3, ignore_label=9, **SMALL)
    with pytest.warns(UserWarning, match="there are no scores"):
        assert training.train(settings, tmp_path / "b")["miou"] is None


@pytest.mark.parametrize("suffix", [".laz", ".ply"])
def test_new_labels_get_a_new_confidence(folder, tmp_path, suffix):
    builtin, own = map(training.Labeller.open, ("builtin:airborne", folder / "run"))
    first, again, fresh = (tmp_path / f"{name}{suffix}" for name in "abc")
    training.label_files(builtin, folder / "town.laz", first, confidence=True)
    own = replace(own, relabel=True)
    training.label_files(own, first, again)
    training.label_files(own, folder / "town.laz", fresh, confidence=True)
    assert np.array_equal(*(io.read_points(path)["confidence"] for path in (again, fresh)))


def test_info_goes_on_past_a_damaged_scan(folder, tmp_path, capsys):
    whole = (folder / "town.laz").read_bytes()
    (tmp_path / "a.laz").write_bytes(whole[:500])
    (tmp_path / "b.laz").write_bytes(whole)
    assert main(["info", str(tmp_path)])
    printed = capsys.readouterr()
    assert "b.laz" in printed.out and "1 of 2 scans failed" in printed.err


def test_a_confidence_replaces_no_field_of_the_scans_own(folder, tmp_path):
    town = training.synthetic_town(30, 2)
    town.fields |= dict.fromkeys(("confidence", "classification_confidence"), np.ones(len(town)))
    io.write_points(scan := tmp_path / "a.ply", town)
    labeller = training.Labeller.open(folder / "run")
    with pytest.raises(ValueError, match="would replace its 'classification_confidence'"):
        training.label_files(labeller, scan, tmp_path / "b.ply", confidence=True)
