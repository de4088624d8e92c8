"""Four PyTorch models on our stand-ins, beside real spconv and PyTorch's own attention.

Each side has one thread.
"""

import argparse
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import mlx_lattice
from mlx_lattice.torch import flash_attn
from mlx_lattice.torch.spconv import conv, modules, tensor

from .cases import Scan
from .timing import check_agreement, geometric_mean, interleave, timer

_PATCH = 1024


def _unit(library: Any, layer: Any) -> Any:
    return library.SparseSequential(
        layer, nn.BatchNorm1d(layer.out_channels, 1e-3, 0.01), nn.ReLU()
    )


def _same(library: Any, inputs: int, outputs: int, key: str) -> Any:
    return _unit(library, library.SubMConv3d(inputs, outputs, 3, bias=False, indice_key=key))


class UNet(nn.Module):
    def __init__(
        self, library: Any, widths: tuple[int, ...] = (32, 32, 64, 128, 256), inputs: int = 4
    ) -> None:
        super().__init__()
        fine, key = widths[0], str(len(widths))
        self.before = library.SparseSequential(
            _same(library, inputs, fine, key), _same(library, fine, fine, key)
        )
        if len(widths) > 1:
            down = library.SparseConv3d(fine, widths[1], 2, 2, bias=False, indice_key=f"down{key}")
            up = library.SparseInverseConv3d(widths[1], fine, 2, f"down{key}", bias=False)
            self.down, self.up = _unit(library, down), _unit(library, up)
            self.inner, self.after = (
                UNet(library, widths[1:], widths[1]),
                _same(library, 2 * fine, fine, key),
            )

    def forward(self, x: Any) -> Any:
        x = self.before(x)
        if not hasattr(self, "inner"):
            return x
        y = self.up(self.inner(self.down(x)))
        return self.after(y.replace_feature(torch.cat([x.features, y.features], 1)))


def detector(library: Any) -> Any:
    """The shape and the names of OpenPCDet's VoxelBackBone8x."""
    stages = OrderedDict(conv_input=_same(library, 4, 16, "1"))
    stages["conv1"] = library.SparseSequential(_same(library, 16, 16, "1"))
    for number, fine, coarse, padding in ((2, 16, 32, 1), (3, 32, 64, 1), (4, 64, 64, (0, 1, 1))):
        down = _unit(library, library.SparseConv3d(fine, coarse, 3, 2, padding, bias=False))
        others = (_same(library, coarse, coarse, str(number)) for _ in range(2))
        stages[f"conv{number}"] = library.SparseSequential(down, *others)
    stages["conv_out"] = _unit(
        library, library.SparseConv3d(64, 128, (3, 1, 1), (2, 1, 1), bias=False)
    )
    return library.SparseSequential(stages)


class PatchBlock(nn.Module):
    """Point Transformer V3's block, on patches of consecutive rows."""

    def __init__(self, library: Any, channels: int = 64) -> None:
        super().__init__()
        self.local, self.attend = (
            library.SubMConv3d(channels, channels, 3, indice_key="0"),
            library.attend,
        )
        self.position = nn.Sequential(nn.Linear(channels, channels), nn.LayerNorm(channels))
        self.qkv = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, 3 * channels))
        self.proj = nn.Linear(channels, channels)
        widen, narrow = nn.Linear(channels, 4 * channels), nn.Linear(4 * channels, channels)
        self.mlp = nn.Sequential(nn.LayerNorm(channels), widen, nn.GELU(), narrow)

    def forward(self, x: Any) -> Any:
        y = x.features + self.position(self.local(x).features)
        y = y + self.proj(self.attend(self.qkv(y).view(len(y), 3, -1, 16)).flatten(1))
        return x.replace_feature(y + self.mlp(y))


class DecoderBlock(nn.Module):
    def __init__(self, library: Any, channels: int = 512) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            library.SubMConv3d(channels, channels, 3, indice_key="0") for _ in "12"
        )
        self.norms = nn.ModuleList(nn.LayerNorm(channels) for _ in "12")

    def forward(self, x: Any) -> Any:
        y = x
        for norm, layer in zip(self.norms, self.convs):
            y = layer(y.replace_feature(nn.functional.silu(norm(y.features))))
        return x + y


def _our_attention(qkv: Tensor) -> Tensor:
    return flash_attn.flash_attn_varlen_qkvpacked_func(
        qkv, torch.arange(0, len(qkv) + 1, _PATCH), _PATCH
    )


def _their_attention(qkv: Tensor) -> Tensor:
    q, k, v = qkv.unflatten(0, (-1, _PATCH)).permute(2, 0, 3, 1, 4)
    return nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(0, 1)


def _two(block: Any) -> Callable[[Any], Any]:
    return lambda library: nn.Sequential(block(library), block(library))


def _forward(library: Any, model: Any, features: Tensor, cells: Tensor) -> Any:
    """From new indices, so that the tables are built too."""
    shape = [max(int(size) + 1, 41) for size in cells[:, 1:].amax(0)]
    with torch.no_grad():
        return model(library.SparseConvTensor(features, cells.clone(), shape, 1))


def _step(library: Any, model: Any, features: Tensor, cells: Tensor) -> None:
    shape = [max(int(size) + 1, 41) for size in cells[:, 1:].amax(0)]
    model.zero_grad()
    model(
        library.SparseConvTensor(features, cells.clone(), shape, 1)
    ).features.square().mean().backward()
    torch.optim.SGD(model.parameters(), 1e-4).step()


def main() -> None:
    import spconv.pytorch as real

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", metavar="FILE[@VOXEL_SIZE]", help="default: generated")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    mlx_lattice.set_num_threads(1)
    real.ops.get_current_stream = lambda: 0  # its backward pass asks CUDA for one
    libraries = {
        "ours": SimpleNamespace(**vars(conv) | vars(modules) | vars(tensor), attend=_our_attention),
        "theirs": SimpleNamespace(**vars(real), attend=_their_attention),
    }
    cells = (Scan.read(arguments.scan) if arguments.scan else Scan.generated()).coords
    ratios: dict[str, list[float]] = {"forward": [], "step": []}
    for name, build, rows, channels in (
        ("U-Net", UNet, cells, 4),
        ("detector's backbone", detector, cells[:, [0, 3, 2, 1]], 4),
        (
            "patch transformer",
            _two(PatchBlock),
            cells[: min(len(cells) // _PATCH, 32) * _PATCH],
            64,
        ),
        ("512-channel decoder", _two(DecoderBlock), Scan.cube(2500).coords, 512),
    ):
        given = torch.randn(len(rows), channels), torch.tensor(np.ascontiguousarray(rows)).int()
        models = {side: build(library) for side, library in libraries.items()}
        models["ours"].load_state_dict(models["theirs"].state_dict())
        results = [_forward(libraries[side], models[side], *given) for side in libraries]
        ordered = (y.features[np.lexsort(y.indices.numpy().T)].numpy() for y in results)
        check_agreement(name, *ordered)
        for work, function in (("forward", _forward), ("step", _step)):
            for layer in (each for model in models.values() for each in model.modules()):
                # spconv's CPU build refuses a bias in evaluation mode.
                layer.training = work == "step" or not isinstance(layer, nn.BatchNorm1d)
            timers = {
                side: timer(partial(function, libraries[side], models[side], *given))
                for side in libraries
            }
            times = interleave(timers, arguments.rounds)
            ratios[work].append(times["theirs"] / times["ours"])
            print(
                f"{name}, {work}: {ratios[work][-1]:.2f} x  [{1e3 * times['ours']:.0f} ms]",
                flush=True,
            )
    for work, own in ratios.items():
        print(f"geometric mean, {work}: {geometric_mean(own):.2f} x")


if __name__ == "__main__":
    main()
