import json
import warnings
from functools import partial

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_lattice import PointTensor, SparseTensor, events, models, nn
from mlx_lattice.storage.records import load_tensors

from support import ROOT, assert_close, f64, randn

V3 = {
    "stride": [2],
    "enc_depths": [1, 1],
    "enc_channels": [4, 8],
    "enc_num_head": [1, 1],
    "enc_patch_size": [8, 8],
    "dec_depths": [1],
    "dec_channels": [4],
    "dec_num_head": [1],
    "dec_patch_size": [8],
}
SMALL = {"out_channels": 5, "widths": [4, 8]}
CONFIGS = {
    "MinkUNet": SMALL,
    "SPVCNN": SMALL,
    "SparseResNet": SMALL,
    "SECONDBackbone": {"extent": [7, 6, 6], "widths": [4, 8]},
    "PointTransformerV3": V3,
    "PointTransformerSegmenter": {"out_channels": 5, **V3},
}


def points():
    rng = np.random.default_rng(0)
    return PointTensor(
        rng.uniform(0, 3, (200, 3)), randn(rng, 200, 3), 0.5, batch_indices=rng.choice([0, 2], 200)
    )


def result(model, x):
    return getattr(y := model(x), "values", y)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_model_trains_and_comes_back_from_its_file(name, tmp_path):
    model, x = (
        models.build_model(name.lower(), json.dumps({"in_channels": 3, **CONFIGS[name]})),
        points().to_voxels(),
    )
    grads = mlx.nn.value_and_grad(model, lambda: mx.sin(result(model, x)).sum())()[1]
    assert all(
        0 < np.abs(f64(g)).sum() < np.inf
        for key, g in tree_flatten(grads)
        if key.endswith("weight")
    )
    state = mx.random.state[0].tolist()
    models.save_model(model, tmp_path / "model")
    loaded = models.load_model(tmp_path / "model")
    assert mx.random.state[0].tolist() == state
    assert models.model_config(loaded) == models.model_config(model)
    assert mx.array_equal(result(loaded, x), result(model.eval(), x))


def test_the_models_give_the_shapes_of_their_tasks():
    cloud, backbone = points(), models.SECONDBackbone(3, (7, 6, 6), (4, 8))
    assert models.SparseResNet(3, **SMALL)(cloud.to_voxels()).shape == (3, 5)
    assert (
        backbone(cloud.to_voxels()).shape
        == (3, *backbone.map_extent, backbone.out_channels)
        == (3, 4, 3, 24)
    )
    assert {"MinkUNet", "SPVCNN", "PointTransformerSegmenter"} <= set(
        models.model_names("segmentation")
    )


def test_spvcnn_tells_the_points_of_one_voxel_apart():
    model, cloud = models.SPVCNN(3, **SMALL).eval(), points()
    assert len(np.unique(f64(model(cloud).values), axis=0)) == 200
    x = cloud.to_voxels()
    assert_close(model(x).values, model(PointTensor.at_centres(x)).values)


@models.register_model()
class Mine(mlx.nn.Module):
    def __init__(self, width, **more):
        super().__init__()
        self.layer = nn.Linear(width, 2)


def test_a_users_model_joins_the_registry(tmp_path):
    model = Mine(np.int64(32), tag="a")
    model.set_dtype(mx.bfloat16)
    models.save_model(model, tmp_path / "m")
    loaded = models.load_model(tmp_path / "m")
    assert (models.model_config(loaded), loaded.layer.weight.dtype) == (
        ("Mine", {"width": 32, "tag": "a"}),
        mx.bfloat16,
    )
    mlx.nn.quantize(model, 32)
    for wrong, message in (
        (model, "not those"),
        (Mine(2, f=print), "cannot be saved"),
        (nn.ReLU(), "not in the registry"),
    ):
        with pytest.raises(ValueError, match=message):
            models.save_model(wrong, tmp_path / "m")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": "3"}, "format version 3"),
        ({"model": "os.system"}, "no model 'os.system'"),
        ({"config": '{"colour": 1}'}, "does not fit"),
        ({"config": "[1"}, "cannot load"),
        ({"config": '{"in_channels": 3, "out_channels": 5, "depths": 99999999}'}, "more layers"),
        ({"config": '{"in_channels": 3, "out_channels": 5, "widths": [9999, 9999]}'}, "not those"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, change, message):
    models.save_model(models.MinkUNet(3, **SMALL), path := tmp_path / "m.safetensors")
    weights, metadata = load_tensors(path)
    mx.save_safetensors(str(path), weights, metadata | change)
    with pytest.raises(ValueError, match=message):
        models.load_model(path)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_stored_model_of_version_1_gives_what_it_gave(name):
    model = models.load_model(ROOT / f"tests/stored/models/{name}.safetensors")
    stored = mx.load(str(ROOT / "tests/stored/models/results.safetensors"))
    assert_close(result(model, points().to_voxels())[:3], stored[name])


def test_a_depth_of_a_users_model_need_not_count_layers(tmp_path):
    @models.register_model()
    class RangeLimited(mlx.nn.Module):
        def __init__(self, max_depth=80.0, depth_mode="log"):
            super().__init__()
            self.max_depth, self.weight = max_depth, mx.ones(2)

    models.save_model(RangeLimited(120.0, "linear"), tmp_path / "model.safetensors")
    assert models.load_model(tmp_path / "model.safetensors").max_depth == 120


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        ("stem", "norm", lambda: nn.LayerNorm(4)),
        ("head", "activation", nn.ReLU),
    ],
)
def test_a_change_that_no_file_holds_is_refused(tmp_path, owner, name, value):
    model = models.MinkUNet(2, 2, (4, 4))
    with warnings.catch_warnings(action="error"):
        models.save_model(nn.SyncBatchNorm.convert(model, None) or model, tmp_path / "a")
    setattr(model[owner], name, value())
    with pytest.raises(ValueError, match=f"{owner}.{name}"):
        models.save_model(model, tmp_path / "b")
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("seed", range(8))
def test_changed_settings_come_back(tmp_path, seed):
    rng, x = np.random.default_rng(seed), points().to_voxels()
    model = models.MinkUNet(3, **SMALL).eval()
    before = result(model, x)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm) and rng.random() < 0.5:
            layer.eps = rng.uniform(0.1, 1)
        if isinstance(layer, nn.ConvBlock) and rng.random() < 0.3:
            layer.relu = not layer.relu
    models.save_model(model, tmp_path / "model")
    assert not mx.allclose(result(model, x), before)
    assert mx.array_equal(result(models.load_model(tmp_path / "model"), x), result(model, x))


@models.register_model()
class Reservoir(mlx.nn.Module):
    """Each construction draws other matrices."""

    def __init__(self):
        super().__init__()
        rng = np.random.default_rng()
        dense = (rng.random((3, 6, 6)) < 0.5) * rng.random((3, 6, 6), "f4")
        self.learned = nn.EventLinear(events.CSR.fromdense(dense[0]))
        self.bare = [events.CSC.fromdense(dense[1])]
        self._drawn = events.JITCNormal(0, 1, 0.5, int(rng.integers(99)), shape=(6, 6))
        self._fixed, self.table = mx.array(dense[2]), rng.random(6)

    def __call__(self, x):
        y = self._drawn @ (self.bare[0] @ self.learned(x))
        return self._fixed @ y + mx.array(self.table)


def test_no_matrix_or_fixed_array_is_left_out(tmp_path):
    model, x = Reservoir(), mx.arange(6.0)
    models.save_model(model, tmp_path / "model")
    assert mx.array_equal(models.load_model(tmp_path / "model")(x), model(x))


def test_keys_that_json_would_change_are_refused():
    @models.register_model()
    class Keyed(mlx.nn.Module):
        def __init__(self, widths):
            super().__init__()

    with pytest.raises(ValueError, match="key 1 into a string"):
        models.model_config(Keyed([{1: 2}]))


def test_a_stored_model_of_version_2_keeps_its_changed_settings():
    model = models.load_model(ROOT / "tests/stored/models/changed_v2.safetensors")
    x = SparseTensor([[0, 0, 0, 0], [0, 1, 0, 0]], [[1.0, 2], [3, 4]])
    assert (model.stem.norm.eps, model.stem.relu) == (0.5, False)
    assert_close(model(x).values, [[0.274624, -0.340429], [0.274624, -0.340429]])


def scaling(factor):
    return lambda x: x * factor


@models.register_model()
class Fussy(mlx.nn.Module):
    def __init__(self):
        super().__init__()
        self.floor, self.scale, self._act = partial(mx.maximum, 0.1), scaling(1.0), mx.tanh
        self._dtype, self.table = mx.float32, np.zeros(2, [("a", "i4"), ("b", "f4", 2)])
        self._optional = None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("floor", partial(mx.maximum, 0.5)),
        ("floor", partial(mx.minimum, 0.1)),
        ("scale", scaling(5.0)),
        ("_act", mx.sin),
        ("_optional", mx.sin),
    ],
)
def test_another_function_is_refused(tmp_path, name, value):
    model = Fussy()
    setattr(model, name, value)
    with pytest.raises(ValueError, match=f"{name} is not what"):
        models.save_model(model, tmp_path / "a")


def test_a_changed_type_and_a_record_array_come_back(tmp_path):
    model = Fussy()
    model._dtype, model.table["b"] = mx.float16, 7
    models.save_model(model, tmp_path / "a")
    loaded = models.load_model(tmp_path / "a")
    assert loaded._dtype == mx.float16 and loaded.table["b"].tolist() == [[7, 7]] * 2
