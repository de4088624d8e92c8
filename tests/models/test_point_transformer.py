import json

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

from mlx_lattice import SparseTensor, interop, models, ops

from support import SHARED, f64, needs_shared, randn, random_coords
from support.transformer import PointTransformer

SMALL = {
    "in_channels": 3,
    "order": ("hilbert", "z-trans"),
    "stride": (2, 2),
    "enc_depths": (2, 1, 1),
    "enc_channels": (8, 12, 16),
    "enc_num_head": (2, 1, 4),
    "enc_patch_size": (16, 24, 8),
    "dec_depths": (2, 1),
    "dec_channels": (8, 8),
    "dec_num_head": (1, 2),
    "dec_patch_size": (16, 24),
}


def assert_near(got, want, name=""):
    np.testing.assert_allclose(
        f64(got), f64(want), rtol=0, atol=1e-4 * np.abs(f64(want)).max(), err_msg=name
    )


def small(**options):
    model = models.PointTransformerV3(**SMALL | options)
    model.update(
        tree_map(lambda p: p + 0.2 * mx.random.uniform(-1, 1, p.shape), model.parameters())
    )
    return model.eval()


def cloud(rows=130):
    rng = np.random.default_rng(0)
    coords = random_coords(rng, rows, extent=4, batches=(0, 0, 0, 2)) + np.array([0, 4, 4, 4])
    return SparseTensor(coords, randn(rng, len(coords), 3))


@needs_shared
@pytest.mark.parametrize("name", ["ptv3", "sonata"])
def test_the_references_outputs_and_gradients_are_reproduced(lazy_backend, name):
    folder = SHARED / "peers" / name
    description, io = (
        json.loads((folder / "model.json").read_text()),
        mx.load(str(folder / "io.safetensors")),
    )
    model = models.PointTransformerV3(**description["args"], variant=description["variant"]).eval()
    interop.load_state_dict(model, folder / "state_dict.safetensors", "pointcept")
    x = SparseTensor(np.column_stack([io["batch"], io["grid_coord"]]), io["feat"])
    for curve in model.order:
        assert (
            ops.curve_codes(x, curve, depth=description["depth"]).tolist()
            == io[f"code.{curve}"].tolist()
        )

    def loss(parameters, feats):
        model.update(parameters)
        out = model(x.with_values(feats)).values
        return (out * io["cotangent"]).sum(), out

    (_, out), grads = mx.value_and_grad(loss, (0, 1))(model.trainable_parameters(), x.values)
    assert_near(out, io["output"])
    want = interop.convert_state_dict(model, folder / "grads.safetensors", "pointcept")
    got = dict(tree_flatten(grads[0])) | {"input.feat": grads[1]}
    assert set(got) == set(want)
    for key in want:
        assert_near(got[key], want[key], key)


@pytest.mark.parametrize(
    "options",
    [
        {"enable_flash": False, "enable_rpe": True, "qk_scale": 0.3, "qkv_bias": False},
        {"stride": (4, 4), "pre_norm": False, "mlp_ratio": 1.5},
        {"spare_cell": True, "cls_mode": True},
        {"variant": "sonata", "stride": (3, 1), "layer_scale": 0.5},
        {"variant": "sonata", "cls_mode": True, "enable_flash": False},
    ],
    ids=lambda options: "-".join(options),
)
def test_what_the_fixtures_leave_out_matches_the_oracle(lazy_backend, options):
    model, x = small(**options), cloud()
    oracle = PointTransformer(
        {k: f64(v) for k, v in tree_flatten(model.parameters())}, **SMALL | options
    )
    assert_near(model(x).values, oracle(x.coordinates.rows, f64(x.values)))


def test_every_back_end_and_type_gives_the_same_model(backend, dtype):
    model, x = small(), cloud(50)
    want = PointTransformer({k: f64(v) for k, v in tree_flatten(model.parameters())}, **SMALL)
    want, y = want(x.coordinates.rows, f64(x.values)), model(x.astype(dtype))
    assert y.dtype == dtype
    assert np.abs(f64(y.values) - want).max() < 20 * mx.finfo(dtype).eps * np.abs(want).max()


def test_negative_clouds_are_moved_to_the_origin():
    model, x = small(), cloud()
    rows = x.coordinates.rows
    moved = SparseTensor(rows - np.where(rows[:, :1], [0, 3, 0, 1001], [0, 77, 5, 0]), x.values)
    assert model(moved).same_coords(moved)
    assert mx.array_equal(model(moved).values, model(x).values)


def test_only_training_is_random():
    model, x = small(drop_path=0.0), cloud()
    assert mx.array_equal(model(x).values, model(x).values)
    assert len({model.train()(x).values.sum().item() for _ in range(6)}) > 1


@pytest.mark.parametrize("rows", [0, 1])
def test_the_smallest_clouds_pass(lazy_backend, rows):
    y = small(enable_flash=False)(SparseTensor(np.zeros((rows, 4), int), mx.ones((rows, 3))))
    assert y.shape == (rows, 8)
    assert np.isfinite(f64(y.values)).all()


def test_the_default_is_the_published_size_with_its_rates():
    model = models.PointTransformerV3()
    assert (
        round(sum(p.size for _, p in tree_flatten(model.trainable_parameters())) / 1e6, 1) == 46.2
    )
    blocks = (
        model.enc.enc0.block0,
        model.enc.enc4.block1,
        model.dec.dec3.block0,
        model.dec.dec0.block1,
    )
    assert [block.drop_path.p for block in blocks] == [0, 0.3, 0.3, 0]


def test_sonatas_mask_and_frozen_encoder():
    model, x = small(variant="sonata", mask_token=True, freeze_encoder=True), cloud()
    assert {key.split(".")[0] for key, _ in tree_flatten(model.trainable_parameters())} == {"dec"}
    mask = mx.arange(len(x.coordinates)) < 9
    changed = x.with_values(mx.where(mask[:, None], 5, x.values))
    assert mx.array_equal(model(x, mask).values, model(changed, mask).values)
    assert list(model.stages(x)) == ["enc0", "enc1", "enc2", "dec1", "dec0"]


def test_a_segmenters_checkpoint_loads_with_one_data_sets_norms():
    model = models.PointTransformerSegmenter(
        out_channels=4, **SMALL, pdnorm_bn=True, pdnorm_ln=True
    )
    state = {}
    for key, value in tree_flatten(model.parameters()):
        path, _, leaf = key.rpartition(".")
        stored = f"module.{path}" + ".0" * path.endswith(("norm1", "norm2", "down.norm"))
        if "Norm" in type(dict(model.named_modules())[path]).__name__:
            state |= {f"{stored}.norm.{k}.{leaf}": mx.full(value.shape, k) for k in range(3)}
        else:
            state[f"{stored.replace('mlp.', 'mlp.0.')}.{leaf}"] = value
    with pytest.raises(ValueError, match="norms for 3 data sets"):
        interop.load_state_dict(model, state, "pointcept")
    interop.load_state_dict(model, state, "pointcept", condition="Structured3D")
    assert model.backbone.enc.enc1.down.norm.running_var.tolist() == [2] * 12
    report = interop.load_state_dict(model.backbone, state, "pointcept", condition=1, strict=False)
    assert report == interop.LoadReport((), ("seg_head.weight", "seg_head.bias"))
    assert model.backbone.dec.dec0.block1.norm2.bias.tolist() == [1] * 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": (3, 2)}, "powers of two"),
        ({"dec_patch_size": (16, 8)}, "must be the encoder's"),
        ({"enable_rpe": True}, "enable_flash=False"),
        ({"enc_num_head": (3, 1, 4)}, "must divide"),
        ({"enc_channels": (8, 8)}, "must have 3 entries"),
        ({"order": "morton"}, "order must be one of"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        small(**options)
