"""Networks that the real libraries ran, written as PyTorch modules."""

import json

import MinkowskiEngine as ME
import numpy as np
import pytest
import torch
import torch_scatter
from flash_attn import flash_attn_varlen_qkvpacked_func
from safetensors.torch import load_file
from torch import nn

from mlx_lattice import Coordinates, ops

from support import SHARED, needs_shared
from support.torch_models import assert_same, in_order, ours

pytestmark = needs_shared


def recorded(name):
    folder = SHARED / "peers" / name
    arrays = [load_file(folder / f"{part}.safetensors") for part in ("state_dict", "io", "grads")]
    return json.loads((folder / "model.json").read_text()), *arrays


def layer_of(entry):
    kind = entry["peer_class"]
    if "Norm" in kind:
        return getattr(ME if "Mink" in kind else nn, kind)(entry["channels"], eps=entry["eps"])
    names = "in_channels", "out_channels", "kernel_size", "bias", "indice_key"
    names += () if "Inverse" in kind else ("stride", "dilation", "padding")
    options = {name: entry[name] for name in names if name in entry}
    return (
        getattr(ME, kind)(**options, dimension=3)
        if "Mink" in kind
        else getattr(ours, kind)(**options)
    )


@pytest.mark.parametrize("name", ["spconv_unet", "minkowski_unet"])
def test_a_u_net_agrees(name):
    record, state, io, grads = recorded(name)
    model = nn.ModuleDict({e["name"]: layer_of(e) for e in record["layers"] if "peer_class" in e})
    model.eval().load_state_dict(state)
    given = io["input.feats"].requires_grad_(), io["input.coords"]
    is_spconv = name == "spconv_unet"
    made = {
        "input": ours.SparseConvTensor(*given, [24] * 3, 2)
        if is_spconv
        else ME.SparseTensor(*given)
    }
    for entry in record["layers"]:
        inputs, op = [made[each] for each in entry["inputs"]], entry["op"]
        layer = (
            model[entry["name"]]
            if "peer_class" in entry
            else nn.ReLU()
            if is_spconv
            else ME.MinkowskiReLU()
        )
        if op == "add":
            y = inputs[0] + inputs[1]
        elif op == "concat":
            y = (ours.JoinTable() if is_spconv else ME.cat)(inputs)
        else:
            y = (ours.SparseSequential(layer) if is_spconv else layer)(*inputs)
        made[entry["name"]] = y
    made["output"] = y
    for key in (key.removesuffix(".feats") for key in io if key.endswith(".feats")):
        rows, values = in_order(made[key].indices if is_spconv else made[key].C, made[key].features)
        wanted_rows, wanted = in_order(io[f"{key}.coords"], io[f"{key}.feats"])
        assert torch.equal(rows, wanted_rows)
        assert_same(values, wanted)
    own = in_order(y.indices if is_spconv else y.C, y.features)[1]
    (own * in_order(io["output.coords"], grads.pop("output.cotangent"))[1]).sum().backward()
    for key, want in grads.items():
        assert_same(
            given[0].grad if key.startswith("input") else model.get_parameter(key).grad, want
        )


class PointTransformer:
    """Point Transformer V3 on a state dict, with the calls that Pointcept makes."""

    def __init__(self, state, args, depth):
        self.state, self.args, self.depth = state, args, depth

    def pair(self, name):
        return self.state[f"{name}.weight"], self.state.get(f"{name}.bias")

    def linear(self, name, x):
        return nn.functional.linear(x, *self.pair(name))

    def layer_norm(self, name, x):
        return nn.functional.layer_norm(x, x.shape[1:], *self.pair(name))

    def normed(self, name, x):
        running = (self.state[f"{name}.running_{part}"].detach() for part in ("mean", "var"))
        return nn.functional.gelu(nn.functional.batch_norm(x, *running, *self.pair(name), eps=1e-3))

    def conv(self, name, x, cells):
        weight, bias = self.pair(name)
        layer = ours.SubMConv3d(
            x.shape[1], len(weight), weight.shape[1], padding=1, bias=bias is not None
        )
        parameters = {"weight": weight} | ({} if bias is None else {"bias": bias})
        given = ours.SparseConvTensor(x, cells, [999] * 3, 2)
        return torch.func.functional_call(layer, parameters, given).features

    def attention(self, name, x, cells, curve, level, heads, size):
        order = np.array(
            ops.curve_order(Coordinates(cells.numpy()), curve, depth=self.depth - level)
        )
        counts = cells[:, 0].bincount().tolist()
        size, patches, own = min(size, *counts), [], np.empty(len(x), int)
        for cloud in np.split(order, np.cumsum(counts)[:-1]):
            for start in range(0, len(cloud), size):
                rows = cloud[start : start + size]
                patches.append(cloud[: start + size][-size:])
                own[rows] = np.arange(len(patches) * size)[-len(rows) :]
        qkv = self.linear(f"{name}.qkv", x)[np.concatenate(patches)].unflatten(1, (3, heads, -1))
        y = flash_attn_varlen_qkvpacked_func(qkv, torch.arange(0, len(qkv) + 1, size).int(), size)
        return self.linear(f"{name}.proj", y.flatten(1)[own])

    def stage(self, side, level, x, cells, stale=None):
        sizes = [self.args[f"{side}_{key}"][level] for key in ("num_head", "patch_size")]
        for i in range(self.args[f"{side}_depths"][level]):
            name, curve = f"{side}.{side}{level}.block{i}", self.args["order"][i % 4]
            local = self.conv(f"{name}.cpe.0", x if i or stale is None else stale, cells)
            x = x + self.layer_norm(f"{name}.cpe.2", self.linear(f"{name}.cpe.1", local))
            x = x + self.attention(
                f"{name}.attn", self.layer_norm(f"{name}.norm1.0", x), cells, curve, level, *sizes
            )
            hidden = self.linear(f"{name}.mlp.0.fc1", self.layer_norm(f"{name}.norm2.0", x))
            x = x + self.linear(f"{name}.mlp.0.fc2", nn.functional.gelu(hidden))
        return x

    def __call__(self, x, cells, level=0):
        if not level:
            x = self.normed("embedding.stem.norm", self.conv("embedding.stem.conv", x, cells))
        x = self.stage("enc", level, x, cells)
        if level == len(self.args["stride"]):
            return x
        parents, cluster, counts = (cells // torch.tensor([1, 2, 2, 2]).int()).unique(
            dim=0, return_inverse=True, return_counts=True
        )
        down, up = f"enc.enc{level + 1}.down", f"dec.dec{level}.up"
        rows, ends = (
            self.linear(f"{down}.proj", x)[cluster.argsort()],
            nn.functional.pad(counts.cumsum(0), (1, 0)),
        )
        pooled = self.normed(f"{down}.norm.0", torch_scatter.segment_csr(rows, ends, reduce="max"))
        coarse = self.normed(
            f"{up}.proj.1", self.linear(f"{up}.proj.0", self(pooled, parents, level + 1))
        )
        skip = self.normed(f"{up}.proj_skip.1", self.linear(f"{up}.proj_skip.0", x))
        return self.stage("dec", level, skip + coarse[cluster], cells, skip)


def test_point_transformer_agrees():
    record, state, io, grads = recorded("ptv3")
    for key in grads.keys() & state.keys():
        state[key].requires_grad_()
    cells = torch.cat([io["batch"][:, None], io["grid_coord"]], 1).int()
    y = PointTransformer(state, record["args"], record["depth"])(io["feat"], cells)
    assert_same(y, io["output"])
    (y * io["cotangent"]).sum().backward()
    for key in grads.keys() & state.keys():
        assert_same(state[key].grad, grads[key], 1e-4)
