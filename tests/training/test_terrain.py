"""Heights that follow the land, sets of allowed classes, and the terrain's error."""

import mlx.core as mx
import numpy as np
import pyproj
import pytest
from scipy import ndimage
from scipy.special import softmax

from mlx_lattice import io, training
from mlx_lattice.clouds.units import map_scale
from mlx_lattice.training.evaluation import TerrainError
from mlx_lattice.training.scans.heights import fill_heights
from mlx_lattice.training.scans.schema import RECIPES
from mlx_lattice.training.segmentation.batches import bent

SIZE = (0.5, 0.5, 0.125)
ABOVE_GROUND, ABOVE_STEEP_GROUND, OPENINGS, SUPPORT, WIDEST = 0, 4, 6, 12, 17


def heights_of(xyz):
    """The features in metres, and the levelled positions."""
    out = np.empty((len(xyz), RECIPES[3].height_columns), np.float32)
    levelled = fill_heights(out, xyz, SIZE, np.zeros(3), RECIPES[3])
    return np.sign(out) * np.expm1(np.abs(out)) * SIZE[2], levelled


def test_the_openings_are_those_of_scipy():
    floor = np.random.default_rng(0).uniform(0, 0.4, (300, 70))
    floor += 5 * (ndimage.gaussian_filter(floor, 4) > 0.205)
    xyz = np.c_[np.indices(floor.shape).reshape(2, -1).T + 0.5, floor.ravel()]
    found, _ = heights_of(xyz)
    for column, side in enumerate((5, 13, 31), OPENINGS):
        want = floor - ndimage.grey_opening(floor, side)
        inner = np.s_[side:-side, side:-side]
        np.testing.assert_allclose(
            found[:, column].reshape(floor.shape)[inner], want[inner], atol=1e-4
        )


def test_a_steep_slope_is_levelled_and_a_house_on_it_is_not():
    xy = np.random.default_rng(0).uniform(0, 90, (30000, 2))
    roof, inner = ((np.abs(xy - 45) < half).all(axis=1) for half in (4, 25))
    ground = 0.8 * xy[:, 0]
    found, levelled = heights_of(np.c_[xy, np.where(roof, 46, ground)])
    assert np.quantile(np.abs(found[inner & ~roof, ABOVE_STEEP_GROUND]), 0.95) < 0.05
    assert np.quantile(np.abs(levelled[inner & ~roof, 2]), 0.9) < 0.7
    assert np.median(levelled[roof, 2] - (46 - ground[roof])) == pytest.approx(0, abs=1)


def test_a_warehouse_stands_out_and_low_noise_is_no_ground():
    xy = np.random.default_rng(0).uniform(0, 200, (60000, 2))
    roof = (np.abs(xy - 100) < 45).all(axis=1)
    xyz = np.c_[xy, 9.0 * roof]
    noise = np.flatnonzero(~roof)[:30]
    xyz[noise, 2] = -10
    found, _ = heights_of(xyz)
    assert np.quantile(found[roof, WIDEST], 0.01) == pytest.approx(9, abs=0.01)
    assert (found[noise, SUPPORT] < 0).all()
    assert np.median(found[noise, ABOVE_GROUND]) == pytest.approx(-10, abs=0.01)


def partly_labelled(path, label_sets):
    town = training.synthetic_town(30, 3)
    town["classification"][(town["classification"] > 2) & (town.xyz[:, 0] > 15)] = 1
    io.write_points(path, town)
    return training.ScanDataset(path, label_sets=label_sets)


def test_a_point_of_a_set_costs_nothing_for_any_class_in_it(tmp_path):
    dataset = partly_labelled(tmp_path / "a.npz", {1: (5, 6)})
    classes = list(dataset.schema.classes)
    assert 1 not in classes
    task = training.Segmentation(dataset, training.Settings((), crop_voxels=3000))
    batch = task.batch(0, 0)
    counts = np.array(batch.label_counts)
    only_set = (counts[:, -1] > 0) & (counts[:, :-1].sum(axis=1) == 0)
    assert only_set.any()

    def loss_with(code):
        scores = np.log(softmax(20 * counts[:, :-1].clip(max=1), axis=1) + 1e-9)
        scores[only_set] = 30 * np.equal(classes, code)
        return float(task.loss(lambda x: x.replace(feats=mx.array(np.float32(scores))), batch))

    assert loss_with(5) == pytest.approx(loss_with(6), rel=1e-4)
    assert loss_with(2) > loss_with(5) + 0.5


@pytest.mark.parametrize("label_sets", [{1: ()}, {1: (5, 99)}])
def test_a_set_must_hold_classes(tmp_path, label_sets):
    with pytest.raises(ValueError, match="label_sets"):
        partly_labelled(tmp_path / "a.npz", label_sets)


@pytest.mark.parametrize(("mistake", "rmse"), [("none", 0), ("gaps", 0), ("roof", 0.5)])
def test_the_terrains_error_is_that_of_the_surface(mistake, rmse):
    rng = np.random.default_rng(0)
    xy = rng.uniform(0, 100, (60000, 2))
    roof = (np.abs(xy - 50) < 5).all(axis=1)
    xyz = np.c_[xy + np.array([7e5, 6e6]), 0.7 * xy[:, 0] + 5 * roof]
    truth = np.where(roof, 6, 2)
    predicted = {"none": truth, "gaps": np.where(rng.random(len(xy)) < 0.8, 3, truth)}
    error = TerrainError()
    for rows in np.array_split(np.arange(len(xy)), 3):
        error.add(xyz[rows], truth[rows], predicted.get(mistake, 0 * truth + 2)[rows])
    error.end_scan()
    assert error.report()["rmse"] == pytest.approx(rmse, abs=0.04)


def test_bending_leaves_the_ground_and_what_is_low_where_it_is():
    town = training.synthetic_town(30, 3)
    heights = np.select([town["classification"] == 2, town["classification"] == 4], [0, 1.5], 8)
    sample = training.Sample(town.xyz, town.xyz, town["classification"])
    moves = bent(sample, heights, 0.5, np.random.default_rng(1)).xyz - town.xyz
    assert not moves[heights < 2].any() and not moves[:, :2].any()
    assert 0.2 < moves[heights > 2, 2].std() < 3


@pytest.mark.parametrize(("code", "scale"), [(32632, (1, 1)), (3857, (0.5, 0.5)), (4087, (0.5, 1))])
def test_a_maps_scale_is_that_of_the_ground(code, scale):
    x, y = pyproj.Transformer.from_crs(4326, code).transform(60, 9)
    cloud = io.PointCloud([[x, y, 0]], description=io.Description(io.Frame.of(code)))
    assert map_scale(cloud, np.ones(3)).tolist() == [*scale, 1]
    assert map_scale(cloud, np.full(3, 0.3048)).tolist() == [1, 1, 1]
