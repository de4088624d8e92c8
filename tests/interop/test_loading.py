import itertools
import json
import warnings

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_lattice import SparseTensor, interop, nn, ops

from support import SHARED, f64, line, needs_shared


class PeerNet(mlx.nn.Module):
    """The network that a model.json describes."""

    def __init__(self, description):
        super().__init__()
        self._steps = description["layers"]
        for step in self._steps:
            if step["op"] == "batch_norm":
                self[step["name"]] = nn.BatchNorm(step["channels"], step["eps"])
            elif "conv" in step["op"]:
                self[step["name"]] = self._convolution(step, "spconv" in description["made_with"])

    @staticmethod
    def _convolution(step, spconv):
        channels = step["in_channels"], step["out_channels"]
        options = {key: step[key] for key in ("kernel_size", "dilation", "bias")}
        if step["op"] == "subm_conv":
            return nn.SubmConv3d(*channels, **options)
        if step["op"] == "conv":
            own = {"padding": step["padding"], "convention": "torch"} if spconv else {}
            return nn.Conv3d(*channels, stride=step["stride"], **options, **own)
        padding = step["padding"] if spconv else [k // 2 * (k % 2) for k in step["kernel_size"]]
        return nn.ConvTranspose3d(*channels, stride=step["stride"], padding=padding, **options)

    def __call__(self, x, extent):
        made = {"input": x}
        for step in self._steps:
            inputs = [made[name] for name in step["inputs"]]
            functions = {
                "relu": ops.relu,
                "add": ops.sparse_add,
                "concat": lambda *parts: ops.cat(parts),
            }
            target = [made[step["sites_of"]]] if "sites_of" in step else []
            y = functions.get(step["op"], self.get(step["name"]))(*inputs, *target)
            if extent and step["op"] == "conv":  # spconv drops what falls outside its spatial_shape
                y = ops.crop(
                    y, min_coord=0, max_coord=[n // s - 1 for n, s in zip(extent, y.stride)]
                )
            made[step["name"]] = y
        return y


@needs_shared
@pytest.mark.parametrize("source", ["minkowski", "spconv"])
def test_a_peers_network_reproduces_its_outputs_and_gradients(lazy_backend, source):
    folder = SHARED / "peers" / f"{source}_unet"
    description = json.loads((folder / "model.json").read_text())
    io = mx.load(str(folder / "io.safetensors"))
    model = PeerNet(description)
    assert interop.load_state_dict(
        model, folder / "state_dict.safetensors", source
    ) == interop.LoadReport((), ())
    model.eval()
    target = SparseTensor(io["output.coords"], io["output.feats"])

    def output(parameters, feats):
        model.update(parameters)
        y = model(SparseTensor(io["input.coords"], feats), description.get("spatial_shape"))
        assert y.capacity == target.capacity
        return ops.reindex_sparse(y, target, fill=np.nan).feats

    want = interop.convert_state_dict(model, folder / "grads.safetensors", source)
    cotangent = want.pop("output.cotangent")
    arguments = model.trainable_parameters(), io["input.feats"]
    np.testing.assert_allclose(f64(output(*arguments)), f64(target.feats), rtol=1e-4, atol=1e-4)
    by_parameter, by_input = mx.grad(lambda *a: (output(*a) * cotangent).sum(), (0, 1))(*arguments)
    got = dict(tree_flatten(by_parameter)) | {"input.feats": by_input}
    assert set(got) == set(want)
    for name, expected in want.items():
        np.testing.assert_allclose(
            f64(got[name]),
            f64(expected),
            rtol=0,
            atol=1e-4 * np.abs(f64(expected)).max(),
            err_msg=name,
        )


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("source", ["spconv", "MinkowskiEngine", "torchsparse"])
def test_taps_arrive_unflipped_along_each_axis(source, axis):
    cube = np.zeros((3, 3, 3))
    np.moveaxis(cube, axis, 0)[:, 1, 1] = [1, 10, 100]
    state = (
        {"0.weight": cube[None, ..., None]}
        if source == "spconv"
        else {"module.0.kernel": cube.T.reshape(27, 1, 1)}
    )
    model = mlx.nn.Sequential(nn.SubmConv3d(1, 1, bias=False))
    interop.load_state_dict(model, state, source)
    assert model(line({0: 1, 1: 2, 2: 3}, axis=axis)).feats[:, 0].tolist() == [210, 321, 32]


def test_torchsparse_runs_z_fastest_in_even_kernels():
    kernel = np.arange(8.0).reshape(8, 1, 1)
    assert interop.convert_kernel(kernel, "torchsparse", kernel_size=2)[0, 0, 0, 1].item() == 1
    assert interop.convert_kernel(kernel, "minkowski", kernel_size=2)[0, 1, 0, 0].item() == 1


def test_what_does_not_fit_is_listed_and_changes_nothing():
    model = mlx.nn.Sequential(nn.Linear(1, 2))
    state = {"final.linear.weight": np.ones((2, 1)), "extra": np.ones(1)}
    with pytest.raises(ValueError, match=r"missing: layers.0.bias; unexpected: extra"):
        interop.load_state_dict(model, state, "minkowski", rename={"final": "0"})
    assert model.layers[0].weight.tolist() != [[1], [1]]
    report = interop.load_state_dict(model, state, "minkowski", rename={"final": "0"}, strict=False)
    assert (report.missing, report.unexpected, model.layers[0].weight.tolist()) == (
        ("layers.0.bias",),
        ("extra",),
        [[1], [1]],
    )
    with pytest.raises(ValueError, match=r"must have shape \(2, 1\)"):
        interop.load_state_dict(model, {"0.weight": np.ones((3, 1))}, "spconv", strict=False)


def test_a_channelwise_kernel_has_x_fastest():
    layer, kernel = nn.SubmConv3d(2, 2, groups=2, bias=False), np.arange(54.0).reshape(27, 2)
    interop.load_state_dict(layer, {"kernel": kernel}, "minkowski")
    y = layer(SparseTensor([[0, 0, 0, 0], [0, 1, 0, 0]], [[0.0, 0], [1, 1]]))
    assert y.feats.tolist() == kernel[[14, 13]].tolist()


@pytest.mark.parametrize("channels", [(4, 8), (3, 5), (1, 1)])
@pytest.mark.parametrize(
    ("source", "axes"), [("spconv1", (1, 2, 3, 4, 0)), ("spconv2.1", (1, 2, 3, 0, 4))]
)
def test_old_spconv_layouts_are_told_by_their_shapes(source, axes, channels):
    rng, (inputs, outputs) = np.random.default_rng(0), channels
    sizes = (inputs, outputs, 3), (outputs, outputs, 3), (outputs, inputs, 1)
    model = mlx.nn.Sequential(
        *(nn.SubmConv3d(i, o, kernel_size=k, bias=False) for i, o, k in sizes)
    )
    weights = [rng.random(layer.weight.shape, "f4") for layer in model.layers]
    state = {f"{i}.weight": weight.transpose(axes) for i, weight in enumerate(weights)}
    state["2.weight"] = weights[2].T.reshape(state["2.weight"].shape)  # used as (I, O)
    if inputs == outputs:
        with pytest.raises(ValueError, match="fits several of spconv's layouts"):
            interop.load_state_dict(model, state, "spconv")
    interop.load_state_dict(model, state, source if inputs == outputs else "spconv")
    for layer, weight in zip(model.layers, weights):
        assert np.array_equal(layer.weight, weight)


@pytest.mark.parametrize("groups", [1, 2])
def test_dense_weights_compute_what_pytorch_defines(groups):
    rng = np.random.default_rng(0)
    down, up, x = (
        rng.random((6, 4 // groups, 3)),
        rng.random((6, 2 // groups, 3)),
        rng.random((5, 4)),
    )
    model = mlx.nn.Sequential(
        nn.Conv(4, 6, stride=2, bias=False, groups=groups, convention="torch", dimension=1),
        nn.ConvTranspose(6, 2, kernel_size=3, bias=False, groups=groups, dimension=1),
    )
    interop.load_state_dict(model, {"0.weight": down, "1.weight": up}, "torch")
    want, padded = np.zeros((9, 2)), np.pad(x, [(2, 2), (0, 0)])
    for site, g in np.ndindex(4, groups):
        ins, mids, outs = (slice(g * n // groups, (g + 1) * n // groups) for n in (4, 6, 2))
        middle = np.einsum("oik,ki->o", down[mids], padded[2 * site : 2 * site + 3, ins])
        want[2 * site : 2 * site + 3, outs] += np.einsum("iok,i->ko", up[mids], middle)
    y = model(SparseTensor([[0, i] for i in range(5)], x, dimension=1))
    np.testing.assert_allclose(f64(y.values), want[y.coordinates.rows[:, 1] + 2], rtol=1e-5)


def test_dense_and_wrapped_layers_load_at_any_channel_count():
    layers = (
        nn.SubmConv3d(1, 1),
        nn.PReLU(),
        nn.InstanceNorm(1, affine=True),
        nn.Linear(3, 2, bias=False),
    )
    model = mlx.nn.Sequential(*layers, mlx.nn.ConvTranspose2d(2, 2, 2, bias=False))
    dense = np.arange(16.0).reshape(2, 2, 2, 2)
    state = {
        "0.kernel": np.ones((27, 1)),
        "0.bias": [[2.0]],
        "1.module.weight": [0.5],
        "2.weight": [[3.0]],
        "2.bias": [[4.0]],
        "3.weight": np.ones((2, 3, 1)),
        "4.weight": dense,
    }
    interop.load_state_dict(model, state, "minkowski")
    assert [layers[0].bias.item(), layers[1].weight.item(), layers[2].bias.item()] == [2, 0.5, 4]
    assert np.array_equal(model.layers[4].weight, dense.transpose(1, 2, 3, 0))


@pytest.mark.parametrize(
    ("source", "layer", "options", "mended"),
    [
        (
            "spconv",
            nn.Conv3d,
            {"stride": 2, "padding": 1, "convention": "lattice"},
            {"convention": "torch"},
        ),
        ("minkowski", nn.ConvTranspose3d, {"kernel_size": 3}, {"padding": 1}),
        ("minkowski", nn.Conv3d, {"stride": 2, "convention": "torch"}, {"convention": "lattice"}),
        ("torchsparse", nn.Conv3d, {"stride": 2}, {"convention": "torch", "padding": 1}),
        ("torchsparse", nn.Conv3d, {"kernel_size": 4}, {"padding": 1}),
        ("torchsparse2.1", nn.Conv3d, {"kernel_size": 4, "padding": 1}, {"padding": 0}),
        ("torchsparse2.1", nn.SubmConv3d, {"dilation": 2}, {"dilation": 1}),
    ],
)
def test_a_window_that_is_not_the_sources_is_refused(source, layer, options, mended):
    wrong, right = (layer(1, 1, bias=False, **given) for given in (options, options | mended))
    state = (
        {"weight": wrong.weight}
        if source == "spconv"
        else {"kernel": wrong.weight.reshape(-1, 1, 1)}
    )
    with pytest.raises(ValueError, match=next(iter(mended))):
        interop.load_state_dict(wrong, state, source)
    with warnings.catch_warnings(action="error"):
        interop.load_state_dict(right, state, source)


@pytest.mark.parametrize("seed", range(20))
def test_one_layout_holds_for_all_dense_layers(seed):
    rng = np.random.default_rng(seed)
    widths = [*rng.choice([3, 3, 5], 3).tolist(), 5, 2]  # (O, 3, 3, 3) fits either layout
    layers = [mlx.nn.Conv2d(i, o, 3, bias=False) for i, o in itertools.pairwise(widths)]
    model = mlx.nn.Sequential(*layers)
    ours = {f"{i}.weight": rng.random(layer.weight.shape, "f4") for i, layer in enumerate(layers)}
    theirs = {key: weight.transpose(0, 3, 1, 2) for key, weight in ours.items()}
    for state in (ours, theirs):
        interop.load_state_dict(model, state, "torch")
        assert all(np.array_equal(a.weight, b) for a, b in zip(layers, ours.values()))


def test_a_prefix_may_be_renamed_to_nothing():
    model = mlx.nn.Module()
    model.stem = mlx.nn.Sequential(nn.Linear(2, 1, bias=False))
    state = {"backbone.stem.0.weight": np.float32([[3, 4]])}
    interop.load_state_dict(model, state, "spconv", rename={"backbone": ""})
    assert model.stem.layers[0].weight.tolist() == [[3, 4]]
