"""spconv's and PyTorch's side of the benchmark. It runs in an environment of its own."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import spconv.pytorch as spconv
import torch
from spconv.core import ConvAlgo
from spconv.pytorch import ops
from torch.nn.attention import SDPBackend, sdpa_kernel

from .timing import serve, timer

ops.get_current_stream = lambda: 0  # its CPU backward pass asks CUDA for one


class UNet:
    """``MinkUNet`` with three halvings and one block a stage, on that model's own parameters."""

    def __init__(self, data: Any) -> None:
        self.data = data
        self.layers = torch.nn.ModuleDict()

    def _layer(self, name: str, make: Callable[[], Any]) -> Any:
        key = name.replace(".", "_")
        if key not in self.layers:
            self.layers[key] = layer = make().train(self.layers.training)
            for field, tensor in layer.state_dict().items():
                if f"{name}.{field}" in self.data:
                    tensor.copy_(
                        torch.from_numpy(self.data[f"{name}.{field}"]).reshape(tensor.shape)
                    )
        return self.layers[key]

    def _block(
        self, name: str, x: Any, kind: Any, key: str, residual: Any = None, relu: bool = True
    ) -> Any:
        outputs, size, _, _, inputs = self.data[f"{name}.conv.weight"].shape
        if size == 1:
            linear = self._layer(
                f"{name}.conv", lambda: torch.nn.Linear(inputs, outputs, bias=False)
            )
            x = x.replace_feature(linear(x.features))
        else:
            options = {
                "bias": False,
                "indice_key": key,
                **({"stride": 2} if kind is spconv.SparseConv3d else {}),
            }
            x = self._layer(f"{name}.conv", lambda: kind(inputs, outputs, size, **options))(x)
        y = self._layer(f"{name}.norm", lambda: torch.nn.BatchNorm1d(outputs))(x.features)
        y = y if residual is None else y + residual.features
        return x.replace_feature(torch.relu_(y) if relu else y)

    def _residual(self, name: str, x: Any, level: int) -> Any:
        name, options = f"{name}.blocks.layers.0", (spconv.SubMConv3d, f"subm{level}")
        projects = f"{name}.shortcut.conv.weight" in self.data
        skip = self._block(f"{name}.shortcut", x, *options, relu=False) if projects else x
        return self._block(
            f"{name}.layers.1", self._block(f"{name}.layers.0", x, *options), *options, skip
        )

    def __call__(self, x: Any) -> Any:
        x, skips = self._block("stem", x, spconv.SubMConv3d, "subm0"), []
        for i in range(3):
            skips.append(x)
            x = self._block(f"encoder.{i}.down", x, spconv.SparseConv3d, f"down{i}")
            x = self._residual(f"encoder.{i}", x, i + 1)
        for i in range(3):
            x = self._block(f"decoder.{i}.up", x, spconv.SparseInverseConv3d, f"down{2 - i}")
            x = x.replace_feature(torch.cat([x.features, skips.pop().features], dim=1))
            x = self._residual(f"decoder.{i}", x, 2 - i)
        outputs, inputs = self.data["head.weight"].shape
        return self._layer("head", lambda: torch.nn.Linear(inputs, outputs))(x.features)


class Spconv:
    def prepare(self, case: str, path: str) -> None:
        """Set up a case from the arrays in ``path``, and leave its result there."""
        torch.set_num_threads(1)
        data = dict(np.load(path))
        self.work = self._attention(case, data) if "qkv" in data else self._sparse(case, data)
        result = self.work()
        if "qkv" in data:
            result = result.transpose(1, 2).flatten(0, 1)
        np.savez(path, result=result.detach().numpy())

    def _attention(self, case: str, data: Any) -> Callable[[], Any]:
        """On (patches, heads, rows, size), laid out beforehand as the fused kernel likes best."""
        backward, qkv = case != "attention", torch.from_numpy(data["qkv"])
        qkv = qkv.unflatten(1, (-1, int(data["patch"]))).transpose(2, 3).contiguous()
        leaves = [part.clone().requires_grad_(backward) for part in qkv]

        def work() -> Any:
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                y = torch.nn.functional.scaled_dot_product_attention(*leaves)
            return torch.autograd.grad(y, leaves, qkv[2])[1] if backward else y

        return work

    def _sparse(self, case: str, data: Any) -> Callable[[], Any]:
        coords, feats = torch.from_numpy(data["coords"]), torch.from_numpy(data["feats"])
        shape = [(int(most) // 8 + 1) * 8 for most in data["coords"][:, 1:].max(axis=0)]

        def tensor(feats: Any, **more: Any) -> Any:
            return spconv.SparseConvTensor(feats, coords, shape, 1, **more)

        if case == "relation":
            window = [3] * 3, [1] * 3, [1] * 3, [1] * 3, [0] * 3
            return lambda: ops.get_indice_pairs(
                coords, 1, shape, ConvAlgo.Native, *window, subm=True
            )[2]
        if case in ("forward", "backward"):
            return self._convolution(case, data, feats, tensor)
        return self._network(case, data, lambda: tensor(feats))

    def _convolution(self, case: str, data: Any, feats: Any, tensor: Any) -> Callable[[], Any]:
        conv = spconv.SubMConv3d(feats.shape[1], feats.shape[1], 3, bias=False, indice_key="subm")
        conv.weight.data.copy_(torch.from_numpy(data["weight"]))
        cached = conv(tensor(feats)).indice_dict

        def work() -> Any:
            with torch.set_grad_enabled(case == "backward"):
                leaf = feats.detach().requires_grad_(case == "backward")
                y = conv(tensor(leaf, indice_dict=cached)).features
                return (
                    torch.autograd.grad(y, [leaf, conv.weight], feats)[1]
                    if case == "backward"
                    else y
                )

        return work

    def _network(self, case: str, data: Any, make: Callable[[], Any]) -> Callable[[], Any]:
        net, labels = UNet(data), torch.from_numpy(data["labels"])
        net.layers.train(case == "step")
        net(make())
        optimizer = torch.optim.SGD(net.layers.parameters(), lr=1e-3)

        def step() -> Any:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(net(make()), labels)
            loss.backward()
            optimizer.step()
            return loss

        work: Callable[[], Any] = step if case == "step" else torch.no_grad()(lambda: net(make()))
        return work

    def time(self, threads: int) -> float:
        torch.set_num_threads(threads)
        seconds = timer(self.work)()
        time.sleep(0.05)  # its threads spin for a while
        return seconds


if __name__ == "__main__":
    serve(Spconv())
