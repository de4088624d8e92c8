import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...extend import Coordinates, KernelSpec
from ..arguments import axes, refuse
from ..bridge import host, untraced
from ..functions import gather_gemm, reduce_segments
from ..rows import Rows, by_output, grouped, rows_of, take
from .config import get_global_conv_config
from .tensor import SparseTensor


def _sorted(rows: Coordinates) -> Rows:
    def build() -> Rows:
        return Rows(Coordinates(rows.rows[np.lexsort(rows.rows.T[::-1])]))

    return rows.cached("sorted", build)


class Conv3d(nn.Module):
    """As in TorchSparse, the dilation does not reach the taps."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Any = 3, stride: Any = 1,
        padding: Any = 0, dilation: int = 1, bias: bool = False, transposed: bool = False,
        generative: bool = False, config: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        refuse("torchsparse's Conv3d", generative=generative)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = axes(kernel_size, 3, "kernel_size")
        self.stride = axes(stride, 3, "stride")
        sizes = zip(self.kernel_size, self.stride, axes(padding, 3, "padding"))
        self.padding = tuple(k // 2 if k % 2 and s == 1 else own for k, s, own in sizes)
        self.dilation, self.transposed, self._config = dilation, transposed, config
        self.kernel_volume = math.prod(self.kernel_size)
        taps = () if self.kernel_volume == max(self.stride) == 1 else (self.kernel_volume,)
        self.kernel = nn.Parameter(torch.empty(*taps, in_channels, out_channels))
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        channels = self.out_channels if self.transposed else self.in_channels
        bound = 1 / math.sqrt(channels * self.kernel_volume)
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def _setting(self, name: str) -> Any:
        return (self._config or get_global_conv_config() or {}).get(name)

    def _spec(self) -> KernelSpec:
        before = self.padding
        if self._setting("kmap_mode") == "hashmap":
            before = tuple((k - 1) // 2 for k in self.kernel_size)
        elif max(self.stride) == 1 and self.kernel_volume % 2 == 0:
            before = 0, 0, 0
        return KernelSpec(self.kernel_size, self.stride, before)

    def _coarser(self, x: SparseTensor, fine: Coordinates) -> tuple[Rows, Any]:
        """The output's rows, sorted, and its ``spatial_range``."""
        size, stride, padding = map(np.array, (self.kernel_size, self.stride, self.padding))
        bounds = x.spatial_range
        if bounds is not None:
            bounds = bounds[0], *((bounds[1:] + 2 * padding - size) // stride + 1).tolist()
        tiles = ((stride == size) | (size == 1)).all() and not padding.any()
        if tiles or self._setting("downsample_mode") == "minkowski":
            return _sorted(fine.parents(self.stride)), bounds
        if (fine.rows < 0).any():
            raise ValueError(
                "this strided Conv3d would drop the negative coordinates; subtract their minimum"
            )
        last = (fine.rows[:, 1:].max(axis=0, initial=0) + 2 * padding - size + 1) // stride
        window = KernelSpec(self.kernel_size, self.stride, self.padding).window("torch")
        extent = np.maximum(last + 1, 1) if bounds is None else bounds[1:]
        return _sorted(fine.reach(window, to_fine=False).within(extent)), bounds

    @untraced
    def forward(self, input: SparseTensor) -> SparseTensor:
        if self.kernel.ndim == 2:
            return input.like(nn.functional.linear(input.feats, self.kernel.T, self.bias))
        spec, own, kmaps = self._spec(), rows_of(input.coords), input._caches.kmaps
        rows, changed = own.without_repeats("torchsparse"), {}
        if self.transposed:
            stride = tuple(a // b for a, b in zip(input.stride, self.stride))
            if (stride, *self.kernel_size, *self.stride) not in kmaps:
                raise ValueError("a transposed Conv3d needs an earlier one of its size and stride")
            fine, spec, bounds = kmaps[stride, *self.kernel_size, *self.stride]
            table = rows.table_from(fine.distinct, spec.window("torch")).inverse
            changed = {
                "coords": fine.indices(input.coords.device),
                "stride": stride,
                "spatial_range": bounds,
            }
        else:
            kmaps[input.stride, *self.kernel_size, *self.stride] = own, spec, input.spatial_range
            out = own
            if max(self.stride) > 1:
                out, bounds = self._coarser(input, rows)
                stride = tuple(a * b for a, b in zip(input.stride, self.stride))
                changed = {
                    "coords": out.indices(input.coords.device),
                    "stride": stride,
                    "spatial_range": bounds,
                }
            table = out.distinct.table_from(rows, spec.window("torch"))
        weight = by_output(self.kernel, "torchsparse2.1", spec)
        return input.like(gather_gemm(input.feats, weight, self.bias, table), **changed)


class _OnFeatures(nn.Module):
    def forward(self, input: SparseTensor) -> SparseTensor:
        return input.like(super().forward(input.feats))


class BatchNorm(_OnFeatures, nn.BatchNorm1d): ...


class ReLU(_OnFeatures, nn.ReLU): ...


class LeakyReLU(_OnFeatures, nn.LeakyReLU): ...


class SiLU(_OnFeatures, nn.SiLU): ...


@untraced
def _over_batches(x: SparseTensor, values: Tensor, kind: str) -> Tensor:
    batches = host(x.coords)[:, 0]
    return reduce_segments(values, grouped(batches, int(batches.max(initial=-1)) + 1), kind)


class GroupNorm(nn.GroupNorm):
    @untraced
    def forward(self, input: SparseTensor) -> SparseTensor:
        def mean(values: Tensor) -> Tensor:
            means = _over_batches(input, values.mean(2), "mean")
            return take(means, host(input.coords)[:, 0])[..., None]

        groups = input.feats.float().unflatten(1, (self.num_groups, -1))
        centred = groups - mean(groups)
        y = (centred * (mean(centred.square()) + self.eps).rsqrt()).flatten(1)
        return input.like((y * self.weight + self.bias if self.affine else y).to(input.feats.dtype))
