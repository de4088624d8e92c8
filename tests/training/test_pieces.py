from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from mlx.optimizers import SGD
from scipy import special

from mlx_lattice import models, ops, training
from mlx_lattice.io import PointCloud, write_points
from mlx_lattice.models import MinkUNet
from mlx_lattice.training import IGNORE, Sample
from mlx_lattice.training.labelling.tiles import Zone, cut

from support import assert_close, f64, line, python, random_tensor


def test_scores():
    matrix = training.ConfusionMatrix([6, 2, 9])
    matrix.update([2, 2, 6, 6, 0, 6], [2, 6, 6, 6, 2, 77])
    assert (matrix.iou, matrix.accuracy, matrix.miou) == ({6: 0.5, 2: 0.5}, 0.6, 0.5)
    assert_close(training.class_weights([100, 4, 0], 0.5), np.array([0.1, 0.5, 0]) * 104 / 12)


def test_the_loss_is_that_of_the_points():
    rng = np.random.default_rng(0)
    samples = [
        Sample(rng.uniform(0, 2, (30, 3)), rng.random((30, 1)), rng.integers(IGNORE, 3, 30))
        for _ in range(2)
    ]
    batch, weights = training.collate(samples, 1.0, 3), np.array([1.0, 2, 3])
    logits = rng.normal(size=(batch.x.capacity, 3))
    labels = np.concatenate([s.labels for s in samples])
    scores = special.log_softmax(logits, 1)[np.array(batch.point_rows), labels]
    want = -(scores * weights[labels])[labels != IGNORE].sum()
    assert_close(
        training.cross_entropy(mx.array(logits), batch.label_counts, mx.array(weights)), want
    )
    assert batch.x.batch_size == 2


def test_augmentation_is_a_similarity_about_the_vertical():
    rng = np.random.default_rng(0)
    sample = Sample(rng.normal(size=(9, 3)), np.zeros((9, 1)), np.zeros(9))
    maps = [
        np.linalg.lstsq(sample.xyz, training.Augmentation(scale=0.2)(sample, rng).xyz)[0]
        for _ in range(20)
    ]
    for matrix in maps:
        assert 0.8 <= matrix[2, 2] <= 1.2
        np.testing.assert_allclose(matrix @ matrix.T, np.eye(3) * matrix[2, 2] ** 2, atol=1e-9)
    assert {np.sign(np.linalg.det(matrix)) for matrix in maps} == {-1, 1}


def test_prefetch_keeps_order_and_passes_errors_on():
    assert list(training.prefetch(lambda i: i * i, range(6))) == [0, 1, 4, 9, 16, 25]
    with pytest.raises(ZeroDivisionError):
        list(training.prefetch(lambda i: 1 / i, [1, 0]))


def test_height_is_above_the_lowest_point_nearby():
    cloud = PointCloud([[0.5, 0.5, 100], [1.5, 0.5, 103], [9.5, 0.5, 107]])
    schema = training.Schema("label", (0, 1), ("height",), (0,) * 4, (1,) * 4, (1, 1, 1))
    x, _ = training.network_input(schema, cloud)
    assert_close(np.expm1(f64(x.values)), [[0] * 4, [3] * 4, [0, 0, 7, 7]])


def test_a_crop_holds_exactly_the_points_around_its_centre(tmp_path):
    cloud = training.synthetic_town(40, 3)
    cloud.fields["id"] = np.arange(len(cloud))
    write_points(tmp_path / "a.npz", cloud)
    dataset = training.ScanDataset(
        [tmp_path], features=["id"], voxel_size=(0.3, 0.3, 0.3), ignore_label=4
    )
    assert dataset.schema.classes == (2, 5, 6)
    for seed in range(10):
        sample = dataset.sample(np.random.default_rng(seed), 7.0)
        ids = np.rint(
            sample.features[:, 0] * dataset.schema.deviation[0] + dataset.schema.mean[0]
        ).astype(int)
        centre = ids[np.argmax(((sample.xyz >= 0) & (sample.xyz < 0.3)).all(1))]
        assert (
            sorted(ids)
            == np.flatnonzero(
                np.linalg.norm((cloud.xyz - cloud.xyz[centre])[:, :2], axis=1) <= 7
            ).tolist()
        )
        assert (np.array([2, 5, 6, 4])[sample.labels] == cloud["classification"][ids]).all()


def test_memory_does_not_grow_with_the_number_of_files(tmp_path):
    write_points(tmp_path / "a.npz", training.synthetic_town(60))
    done = python(f"""
import numpy as np
from mlx_lattice.training import ScanDataset
from support import peak_resident
for copies in (3, 40):
    dataset = ScanDataset([{str(tmp_path / "a.npz")!r}] * copies)
    for seed in range(100):
        dataset.sample(np.random.default_rng(seed), 10.0)
    print(peak_resident())
""")
    few, many = map(int, done.stdout.split())
    assert many - few < 20e6  # the 37 further scans hold 80 MB


def test_tiles_with_enough_overlap_equal_the_untiled_result():
    x = line({i: i % 7 for i in range(100)})
    weight = mx.array([1.0, 10, 100]).reshape(1, 3, 1, 1, 1)

    def model(tile):
        assert tile.capacity <= 14
        return ops.subm_conv3d(ops.subm_conv3d(tile, weight), weight)

    assert (
        training.tiled_scores(model, x, 14, 2)
        == f64(ops.subm_conv3d(ops.subm_conv3d(x, weight), weight).feats)
    ).all()
    assert training.tiled_scores(model, ops.prune(x, []), 14, 2).shape == (0, 1)
    with pytest.raises(ValueError, match="its input's rows"):
        training.tiled_scores(lambda tile: ops.max_pool3d(tile, stride=2), x, 14, 2)
    with pytest.raises(ValueError, match="more memory or less overlap"):
        training.tiled_scores(model, x, 14, 30)


def tiles(xyz, wanted, most, overlap):
    places, zone = xyz.astype(np.int64), Zone((overlap,) * 3, np.ones(len(xyz)))
    for low, high in cut(places, wanted, [zone], most, (1, 1, 1)):
        rows = np.flatnonzero(((places >= low - overlap) & (places <= high + overlap)).all(axis=1))
        yield rows, wanted[rows] & ((places[rows] >= low) & (places[rows] <= high)).all(axis=1)


@pytest.mark.parametrize("seed", range(5))
def test_each_wanted_voxel_has_one_tile_that_holds_all_its_neighbours(seed):
    rng = np.random.default_rng(seed)
    xyz = rng.integers(0, (60, 40, 9), (3000, 3)).astype(np.int32) + np.int32(2**31 - 60)
    wanted, owners = rng.random(3000) < 0.3, np.zeros(3000, int)
    for rows, own in tiles(xyz, wanted, 500, 3):
        owners[rows[own]] += 1
        near = (np.abs(xyz[:, None] - xyz[rows[own]]).max(axis=2) <= 3).any(axis=1)
        assert len(rows) <= 500
        assert set(np.flatnonzero(near)) <= set(rows)
    assert (owners == wanted).all()


def test_tiles_repeat_little_of_a_large_scan():
    xyz = np.argwhere(np.ones((1400, 1400, 1))).astype(np.int32)
    sizes = [len(rows) for rows, _ in tiles(xyz, np.ones(len(xyz), bool), 400_000, 32)]
    assert len(sizes) == 6
    assert sum(sizes) < 1.15 * len(xyz)


def test_prediction_in_tiles_or_in_part_equals_the_whole():
    cloud = training.synthetic_town(40)
    cloud.xyz[::97] = np.nan
    schema = training.Schema("label", (3, 5, 8), ("height",), (1,) * 4, (1,) * 4, (0.5, 0.5, 0.5))
    model = models.MinkUNet(4, 3, (8, 8))
    model.encoder[0].eval()
    model.head.bias = mx.zeros(3)
    predict = partial(training.predict, model, schema, views=2, missing=-7, overlap=16)
    whole, east = predict(cloud), cloud.xyz[:, 0] > np.nanmedian(cloud.xyz[:, 0])
    assert ((whole == -7) == ~cloud.finite).all()
    assert len(set(whole)) > 2
    assert (predict(cloud, memory=0.009) == whole).all()
    assert (predict(cloud, only=east) == np.where(east, whole, -7)).all()
    assert set(predict(cloud, only=np.zeros(len(cloud), bool))) == {-7}
    assert predict(cloud.select(~cloud.finite)).tolist() == [-7] * (~cloud.finite).sum()
    assert (model.training, model.stem.norm.training, model.encoder[0].training) == (1, 1, 0)
    assert not model.stem.norm.running_mean.any()
    with pytest.raises(ValueError, match="must be a mask"):
        predict(cloud, only=np.flatnonzero(east))


def test_a_training_step_agrees_with_the_portable_back_end(backend):
    from mlx_lattice import use_backend

    rng = np.random.default_rng(0)
    x = random_tensor(rng, 120, 3, extent=4)
    batch = training.Batch(x, mx.eye(2)[mx.array(rng.integers(0, 2, x.capacity))], None)
    results = []
    for name in (backend, "portable"):
        mx.random.seed(0)
        model = MinkUNet(3, 2, (4, 6, 8))
        before = model.stem.conv.weight
        with use_backend(name):
            loss = training.train_step(model, SGD(1.0), batch, mx.ones(2))
        results.append((loss, model.stem.conv.weight - before, model.decoder[0].up.conv.weight))
    assert f64(results[0][1]).any()
    for got, want in zip(*results):
        assert_close(got, want)


def test_one_path_name_or_size_serves_for_a_sequence(tmp_path):
    write_points(path := tmp_path / "a.ply", training.synthetic_town(60, 1))
    given = {"features": "intensity", "voxel_size": 0.5, "classes": np.array([2, 5])}
    schema, settings = (
        training.ScanDataset(str(path), **given).schema,
        training.Settings(path, **given),
    )
    assert settings.scans == (str(path),)
    for made in (schema, settings):
        assert (made.features, made.voxel_size, made.classes) == (
            ("intensity",),
            (0.5,) * 3,
            (2, 5),
        )
    with pytest.warns(UserWarning, match="no training point has the label 99"):
        training.ScanDataset(path, classes=[2, 99])


def test_any_model_that_scores_its_rows_can_predict():
    cloud = training.synthetic_town(10)
    schema = training.Schema("label", (3, 5), ("intensity",), (0,), (1,), (0.5, 0.5, 0.5))
    cloud.fields["intensity"] = np.where(cloud.xyz[:, 0] > np.median(cloud.xyz[:, 0]), 1, -1)
    labels = training.predict(lambda x: x.replace(feats=x.feats * mx.array([-1, 1])), schema, cloud)
    assert (labels == 4 + cloud["intensity"]).mean() > 0.95
    with pytest.raises(ValueError, match="must give 2 scores"):
        training.predict(lambda x: x, schema, cloud)


def test_a_matrix_too_large_for_the_memory_is_refused():
    with pytest.raises(ValueError, match="limit of 4096"):
        training.ConfusionMatrix(range(10**6))
