from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...extend import Segments
from ..arguments import refuse
from ..bridge import host, untraced
from ..functions import reduce_segments
from ..rows import grouped, members, take
from .constants import ConvAlgo
from .modules import SparseModule
from .tensor import SparseConvTensor
from .windows import Windowed, for_each_dimension


class _ToEveryMaximum(torch.autograd.Function):
    """spconv gives a maximum's whole gradient to each of the rows that equal it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, maxima: Tensor, segments: Segments) -> Tensor:
        ctx.segments = segments
        ctx.save_for_backward(x, maxima)
        return maxima.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, maxima = ctx.saved_tensors
        rows, owners = np.asarray(ctx.segments.indices), ctx.segments.owners()
        terms = take(grad, owners) * (take(x, rows) == take(maxima, owners))
        return reduce_segments(terms, grouped(rows, len(x)), "sum"), None, None


class _Pool(Windowed):
    def __init__(
        self, ndim: int, kernel_size: Any = 3, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
        indice_key: Any = None, subm: bool = False, algo: ConvAlgo | None = None,
        record_voxel_count: bool = False, name: str | None = None,
    ) -> None:  # fmt: skip
        super().__init__(name)
        refuse("spconv's pooling", subm=subm)
        self.algo, stride = algo, kernel_size if stride is None else stride
        sizes = {
            "kernel_size": kernel_size,
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
        }
        self.set_window(ndim, indice_key, record_voxel_count, **sizes)


class SparseMaxPool(_Pool):
    @untraced
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        (pairs, shape), x = self.pairs(input), input.features
        windows = members(pairs.table)
        merged = pairs.inputs.merge(x.detach(), "max")
        maxima = reduce_segments(merged, windows, "max")
        if self.algo == ConvAlgo.Native:  # that algorithm starts from zero
            maxima = maxima.clamp(min=0)
        if torch.is_grad_enabled() and x.requires_grad:
            # A sum of the copies that equal their cell's maximum has that gradient, too.
            share = pairs.inputs.merge((x - x.detach()).where(x == pairs.inputs.spread(merged), 0))
            maxima = _ToEveryMaximum.apply(merged + share.nan_to_num(), maxima, windows)
        return self.result(input, maxima, pairs, shape)


class SparseAvgPool(_Pool):
    @untraced
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        pairs, shape = self.pairs(input)
        means = reduce_segments(
            pairs.inputs.merge(input.features, "mean"), members(pairs.table), "mean"
        )
        return self.result(input, means, pairs, shape)


class _OfFixedDimension(_Pool):
    _AXES = 0

    def __init__(
        self, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
        indice_key: Any = None, algo: ConvAlgo | None = None, record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:  # fmt: skip
        sizes = self._AXES, kernel_size, stride, padding, dilation
        super().__init__(*sizes, indice_key, False, algo, record_voxel_count, name)


class _Max(_OfFixedDimension, SparseMaxPool): ...


class _Avg(_OfFixedDimension, SparseAvgPool): ...


for_each_dimension(globals(), _Max, "SparseMaxPool")
for_each_dimension(globals(), _Avg, "SparseAvgPool")


class SparseGlobalMaxPool(SparseModule):
    _KIND = "max"

    @untraced
    def forward(self, input: SparseConvTensor) -> Tensor:
        batches = grouped(host(input.indices)[:, 0], int(input.batch_size))
        return reduce_segments(input.features, batches, self._KIND)


class SparseGlobalAvgPool(SparseModule):
    _KIND, forward = "mean", SparseGlobalMaxPool.forward
