"""The model that comes with the package, on scenes that its simulator does not make."""

import json
from dataclasses import replace
from importlib.resources import files

import laspy
import numpy as np
import pyproj
import pytest

from mlx_lattice import io, training
from mlx_lattice.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*(intensity|return)")


def labels_of(cloud, **options):
    labeller = training.Labeller.open("builtin:airborne")
    cloud = cloud if isinstance(cloud, io.PointCloud) else io.PointCloud(cloud)
    return training.predict(labeller.model, labeller.schema, cloud, **{"views": 1, **options})


def test_it_is_under_four_megabytes():
    folder = files("mlx_lattice") / "pretrained/airborne"
    assert sum(len(path.read_bytes()) for path in folder.iterdir()) < 4_000_000


@pytest.mark.parametrize("density", [2, 12])
def test_it_labels_a_scene_unlike_its_own_from_positions_alone(density):
    town = training.synthetic_town(60, density)
    labels = labels_of(town.xyz)
    for code in (2, 5, 6):
        assert (labels[town["classification"] == code] == code).mean() > 0.95
    assert np.isin(labels[town["classification"] == 4], [1, 3, 4, 5]).mean() > 0.95


def test_a_steep_hillside_is_ground_and_a_warehouse_is_not():
    rng = np.random.default_rng(1)
    xy = rng.uniform(0, 150, (45_000, 2))
    noise, roof = rng.normal(0, 0.04, len(xy)), (np.abs(xy - 75) < [45, 30]).all(axis=1)
    assert (labels_of(np.c_[xy, 0.9 * xy[:, 1] + np.cos(xy[:, 0] / 7) + noise]) == 2).mean() > 0.95
    labels = labels_of(np.c_[xy, 7 * roof + noise])
    assert (labels[roof] == 6).mean() > 0.95 and (labels[~roof] == 2).mean() > 0.99


def with_noise():
    town, rng = training.synthetic_town(60, 4), np.random.default_rng(0)
    rows = rng.choice(np.flatnonzero(town["classification"] == 2), 20, replace=False)
    town.xyz[rows, 2] += np.r_[-rng.uniform(3, 20, 10), rng.uniform(100, 300, 10)]
    town["classification"][rows] = np.repeat([7, 18], 10)
    return town, rows


def test_it_marks_low_and_high_noise():
    town, rows = with_noise()
    assert labels_of(town.xyz)[rows].tolist() == [7] * 10 + [18] * 10


def test_true_marks_of_noise_do_not_count_as_its_predictions(tmp_path, capsys):
    town = training.synthetic_town(30, 2)
    town["classification"][::50] = 7
    io.write_points(tmp_path / "a.laz", town)
    assert (labels_of(town)[::50] == 7).all()
    assert not main(["evaluate", "builtin:airborne", str(tmp_path / "a.laz"), "--json"])
    assert json.loads(capsys.readouterr().out)["iou"]["7"] < 0.1


def test_tiles_give_the_labels_of_the_whole():
    town = training.synthetic_town(400, 0.8)
    assert (labels_of(town, memory=0.12) == labels_of(town, memory=8)).mean() > 0.999


def test_web_mercator_gives_the_labels_of_utm():
    town = training.synthetic_town(60, 4)
    utm = town.xyz + np.array([5e5, 6.65e6, 0])
    plan = pyproj.Transformer.from_crs(32632, 3857, always_xy=True).transform(*utm.T[:2])
    told = io.Description(io.Frame.of(3857))
    stretched = io.PointCloud(np.c_[*plan, utm[:, 2]], description=told)
    assert (labels_of(stretched) == labels_of(utm)).mean() > 0.97


@pytest.mark.parametrize(
    ("scale", "cause"),
    [
        (0.01, "do not suit"),
        (30, "too sparse"),
        (np.array([1, 1, 2]) / 0.3048, "as they would in feet"),
    ],
)
def test_it_refuses_a_scan_at_another_scale_until_its_units_are_named(scale, cause):
    town = training.synthetic_town(60, 2)
    scaled = replace(town, xyz=town.xyz * scale)
    with pytest.raises(ValueError, match=f"{cause}.*check its `?units"):
        labels_of(scaled)
    if "feet" in cause:
        assert (labels_of(scaled, units="ft")[town["classification"] == 2] == 2).mean() > 0.95
    else:
        with pytest.warns(UserWarning, match="do not"):
            labels_of(scaled, units="m")


def test_a_labelled_file_tells_how_it_was_made(tmp_path, capsys):
    town = training.synthetic_town(40, 2)
    town["classification"][:40] = 9
    town["classification"][town["classification"] == 4] = 5
    scan, out = tmp_path / "a.laz", tmp_path / "b.laz"
    io.write_points(scan, town)
    assert not main(["predict", "builtin:airborne", str(scan), "-o", str(out)])
    said, labelled = capsys.readouterr().out, io.read_points(out)
    assert "Positions in m, assumed" in said
    assert f"2 ground {(labelled['classification'] == 2).sum():,}" in " ".join(said.split())
    assert laspy.read(out).header.generating_software.startswith("mlx-lattice 0.")
    assert labelled.description.model.name == "builtin:airborne"
    assert not main(["evaluate", str(out), str(scan), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["left_out"], list(report["iou"])) == ([9], ["2", "5", "6"])
    assert report["terrain"]["rmse"] < 0.1


def test_a_small_sparse_scan_that_names_no_unit_is_refused_too():
    with pytest.raises(ValueError, match="too sparse"):
        labels_of(training.synthetic_town(25, 2).xyz * 30)


def test_names_for_the_classes_change_no_label(tmp_path, capsys):
    town = training.synthetic_town(30, 2)
    town["classification"][::50] = 7
    scan, out = str(tmp_path / "a.laz"), str(tmp_path / "b.laz")
    io.write_points(scan, town)
    assert not main(["predict", "builtin:airborne", scan, "-o", out, "--class-names=2=Boden"])
    assert (io.read_points(out)["classification"][::50] == 7).all()
    assert {"Boden", "building"} <= set(capsys.readouterr().out.split())


def test_fine_tuning_keeps_the_noise_classes_and_learns_no_class_0(tmp_path):
    (tmp_path / "scans").mkdir()
    town = training.synthetic_town(30, 2)
    town["classification"][::3] = 0
    io.write_points(tmp_path / "scans/partly.laz", town)
    settings = training.Settings(str(tmp_path / "scans"), init="builtin:airborne", steps=2, crops=1)
    training.train(settings, tmp_path / "run")
    run, (noisy, rows) = training.Run.open(tmp_path / "run"), with_noise()
    assert run.schema.classes == (2, 5, 6, 7, 18)
    labels = training.predict(run.model(), run.schema, io.PointCloud(noisy.xyz), views=1)
    assert labels[rows].tolist() == [7] * 10 + [18] * 10


def tuned_schema(folder, field, codes, **settings):
    town = training.synthetic_town(30, 2)
    labels = np.resize(np.uint8(codes), len(town))
    io.write_points(folder / "a.ply", io.PointCloud(town.xyz, {field: labels}))
    settings |= {"init": "builtin:airborne", "steps": 1, "crops": 1}
    training.train(training.Settings(str(folder / "a.ply"), **settings), folder / "run")
    return training.Run.open(folder / "run").schema


def test_fine_tuning_on_another_field_takes_nothing_from_las(tmp_path):
    schema = tuned_schema(tmp_path, "label", [0, 1, 2])
    assert (schema.classes, schema.noise_classes, schema.class_names) == ((0, 1, 2), (), ())


def test_fine_tuning_learns_a_class_0_that_labels_are_mapped_to(tmp_path):
    schema = tuned_schema(tmp_path, "classification", [1, 2, 5], class_map={1: 0, 5: 0})
    assert schema.classes == (0, 2, 7, 18)
