import json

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
