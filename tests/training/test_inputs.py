"""The network's input is the same whatever the file's units, depths and stray points."""

import copy
import gc
import pickle

import numpy as np
import pytest

from mlx_lattice import training
from mlx_lattice.io import PointCloud, write_points
from mlx_lattice.training.scans.heights import fill_heights
from mlx_lattice.training.scans.schema import RECIPES

from support import SHARED, needs_shared

RGB = ("red", "green", "blue")


def town(size=32, seed=0):
    cloud, rng = training.synthetic_town(size, 6, seed), np.random.default_rng(seed)
    cloud.fields |= {name: rng.integers(0, 256, len(cloud), "u1") for name in RGB}
    return cloud


def dataset(folder, *clouds, **options):
    for i, cloud in enumerate(clouds):
        write_points(folder / f"{i}.npz", cloud)
    return training.ScanDataset(folder, **options)


def point_inputs(schema, cloud, **options):
    x, rows = training.network_input(schema, cloud, **options)
    return np.array(x.values)[rows]


@pytest.mark.parametrize(
    "change", ["feet", "depth", "gamma", "noise", "blob", "withheld", "no data"]
)
def test_a_change_that_means_nothing_changes_no_input(tmp_path, change):
    schema, other, units = dataset(tmp_path, clean := town()).schema, town(), None
    count, rng = len(clean), np.random.default_rng(0)
    if change == "feet":
        other.xyz, units = other.xyz / [0.3048, 0.3048, 1], "ft,m"
    elif change == "depth":
        other.fields |= {name: other[name].astype("u2") * 257 for name in RGB}
    elif change == "gamma":
        other.fields["intensity"] = 16 * other["intensity"] ** 0.7
    else:
        other = other.select(np.r_[np.arange(count), rng.choice(count, 20)])
        other.xyz[count:, 2] -= {"noise": 20, "blob": 0, "withheld": 1, "no data": -90}[change]
        if change == "blob":
            other.xyz[count:] = clean.xyz.mean(axis=0) + rng.random((20, 3)) - [0, 0, 25]
        other.fields["withheld"] = (np.arange(count + 20) >= count) & (change == "withheld")
        other.fields["intensity"][count:] = 65535
    differences = np.abs(
        point_inputs(schema, other, units=units)[:count] - point_inputs(schema, clean)
    )
    assert np.quantile(differences, 0.999) < 0.02


def test_height_above_the_terrain_follows_a_slope_under_a_roof():
    xy = np.random.default_rng(0).uniform(0, 60, (30000, 2))
    roof = (np.abs(xy - 30) < 5).all(axis=1)
    xyz = np.c_[xy, 0.2 * xy[:, 0] + 6 * roof]
    heights = np.empty((len(xyz), 11), np.float32)
    fill_heights(heights, xyz, (0.5, 0.5, 0.125), np.zeros(3), RECIPES[2])
    above = np.expm1(heights[:, 7]) * 0.125
    inner = (np.abs(xy - 30) < 15).all(axis=1)
    assert np.quantile(np.abs(above[inner & ~roof]), 0.95) < 0.3
    assert np.abs(above[roof] - 6).max() < 1.5


@pytest.mark.parametrize(("mark", "share"), [(-9999, 0.3), (2**32 - 1, 0.001), (np.nan, 0.5)])
def test_statistics_pass_over_no_data(tmp_path, mark, share):
    cloud, rng = town(), np.random.default_rng(0)
    cloud.fields["depth"] = np.where(
        rng.random(len(cloud)) < share, mark, rng.normal(5, 2, len(cloud))
    )
    schema = dataset(tmp_path, cloud, features="depth").schema
    assert schema.mean + schema.deviation == pytest.approx((5, 2), 0.05)
    assert np.abs(point_inputs(schema, cloud)).max() < 5


def test_defaults_come_from_all_the_scans(tmp_path):
    sparse = PointCloud(town().xyz[::40], {"classification": town()["classification"][::40]})
    scans = town().select([0]), sparse, PointCloud(town().xyz), town(), town(seed=1)
    with pytest.warns(UserWarning) as notes:
        found = dataset(tmp_path, *scans)
    assert (len(found), found.schema.features) == (3, ("height", "intensity", *RGB))
    assert found.schema.voxel_size[0] < 0.8
    assert {str(note.message).split(": ")[-1] for note in notes} == {"too few points", "no labels"}


def test_withheld_points_and_a_palette_are_left_out(tmp_path):
    cloud = town()
    cloud.fields |= dict.fromkeys(RGB, 40 * cloud["classification"])
    cloud.fields["withheld"] = np.arange(len(cloud)) % 2
    with pytest.warns(UserWarning, match="red, green, blue only repeat the labels"):
        found = dataset(tmp_path, cloud)
    assert (found.schema.features, sum(found.class_counts)) == (
        ("height", "intensity"),
        (len(cloud) + 1) // 2,
    )


def test_a_dataset_outlives_its_original(tmp_path):
    original = dataset(tmp_path, town(), class_map={4: 5})
    want, twin, data = (
        original.sample(np.random.default_rng(0), 4),
        copy.deepcopy(original),
        pickle.dumps(original),
    )
    del original
    gc.collect()
    for found in (twin, pickle.loads(data)):
        np.testing.assert_equal(vars(found.sample(np.random.default_rng(0), 4)), vars(want))
        assert found.schema.classes == (2, 5, 6)


@needs_shared
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("scans/ign_st_barth.laz", "airborne"),
        ("scans/ign_1km_thinned.laz", "airborne"),
        ("scans/indoor_room.pcd", "indoor"),
        ("scans/indoor_office_rgbd.pcd", "indoor"),
        ("scans/spinning_sweep.ply", "driving"),
        ("driving/rellis_offroad.bin", "driving"),
    ],
)
def test_the_kind_of_a_real_scan_is_told(name, kind):
    from mlx_lattice.io import read_points
    from mlx_lattice.training.scans import overview, presets

    cloud = read_points(SHARED / "data" / name)
    found = overview.Overview.of(None, [cloud.select(cloud.finite)], RECIPES[2], None)
    assert presets.kind_of(found) == kind


def test_validation_scans_keep_the_classes_of_the_training_scans(tmp_path):
    town = training.synthetic_town(30, 3)
    write_points(tmp_path / "all.npz", town)
    write_points(tmp_path / "fewer.npz", town.select(town["classification"] != 5))
    dataset = training.ScanDataset(tmp_path / "all.npz")
    alike = training.ScanDataset(tmp_path / "fewer.npz", like=dataset.schema)
    assert alike.schema.classes == dataset.schema.classes and 5 in alike.schema.classes
    with pytest.raises(ValueError, match="other classes"):
        training.Segmentation(
            dataset, training.Settings(()), training.ScanDataset(tmp_path / "fewer.npz")
        )


@pytest.mark.parametrize("seed", range(4))
def test_the_surface_is_that_of_the_ten_nearest_points(seed):
    xyz = np.random.default_rng(seed).normal(size=(400, 3)) * [3, 3, 10.0**-seed] + [6e5, 7e6, 9]
    found = np.empty((400, 11), np.float32)
    fill_heights(found, xyz, (0.5, 0.5, 0.125), xyz.min(axis=0), RECIPES[2])
    nearest = xyz[np.argsort(np.linalg.norm(xyz[:, None] - xyz, axis=2), axis=1)[:, :10]] / 0.5
    values, vectors = np.linalg.eigh([np.cov(near.T, bias=True) for near in nearest])
    want = np.log(values[:, 0] + 0.02**2) / 2, np.abs(vectors[:, 2, 0])
    np.testing.assert_allclose(found[:, -2:].T, want, atol=1e-4)


@pytest.mark.parametrize("kind", ["copies", "line", "far apart", "outliers"])
def test_the_surface_is_finite_on_any_points(kind):
    xyz = np.random.default_rng(0).normal(size=(5000, 3))
    if kind == "outliers":
        xyz[::50] *= 1e3
    xyz *= {"copies": 0, "line": [1, 0, 0], "far apart": 1e6}.get(kind, 1)
    found = np.empty((5000, 11), np.float32)
    fill_heights(found, xyz, (0.5, 0.5, 0.125), xyz.min(axis=0), RECIPES[2])
    assert np.isfinite(found[:, -2:]).all()
