import math
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...extend import Coordinates, KernelSpec, Table, link_down
from ..arguments import refuse
from ..bridge import untraced
from ..functions import gather_gemm
from ..rows import Rows, rows_of
from .constants import ConvAlgo
from .cumm import Activation
from .tensor import SparseConvTensor
from .windows import Windowed, for_each_dimension


def _halves(rows: Coordinates, spec: KernelSpec) -> tuple[Table, Table]:
    """The taps before the centre, and those after it."""

    def build() -> tuple[Table, Table]:
        before, _, after = np.split(link_down(rows, spec).table.host(), [middle, middle + 1])
        return Table(before, len(rows)), Table(after, len(rows))

    middle = spec.volume // 2
    return rows.cached(("halves", spec), build)


def _with_repeats(x: Tensor, weight: Tensor, bias: Any, rows: Rows, spec: KernelSpec) -> Tensor:
    """spconv links each row to the first copy of each later neighbour, in both directions."""
    (before, after), middle = _halves(rows.distinct, spec), spec.volume // 2
    earlier = gather_gemm(rows.merge(x), weight[:, :middle], None, before)
    later = gather_gemm(rows.merge(x, "first"), weight[:, middle + 1 :], None, after)
    own = gather_gemm(x, weight[:, middle : middle + 1], bias, Table.identity(len(x)))
    firsts = torch.tensor(rows.firsts, dtype=torch.int64, device=x.device)
    return (own + rows.spread(later)).index_add(0, firsts, earlier)


class SparseConvolution(Windowed):
    def __init__(
        self, ndim: int, in_channels: int, out_channels: int, kernel_size: Any = 3, stride: Any = 1,
        padding: Any = 0, dilation: Any = 1, groups: int = 1, bias: bool = True, subm: bool = False,
        output_padding: Any = 0, transposed: bool = False, inverse: bool = False,
        indice_key: Any = None, algo: ConvAlgo | None = None, fp32_accum: bool | None = None,
        record_voxel_count: bool = False, act_type: Activation = Activation.None_,
        act_alpha: float = 0, act_beta: float = 0, large_kernel_fast_algo: bool = False,
        name: str | None = None, device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__(name)
        refuse("spconv's convolution", groups=groups != 1, act_type=act_type)
        self.set_window(
            ndim,
            indice_key,
            record_voxel_count and not subm and not inverse,
            kernel_size=kernel_size,
            stride=stride,
            padding=padding or 0,
            dilation=dilation,
            output_padding=output_padding,
        )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.subm, self.transposed, self.inverse = subm, transposed, inverse
        self.algo, self.fp32_accum, self.act_type = algo, fp32_accum, act_type
        self.conv1x1 = max(self.kernel_size) == 1 and (subm or max(self.stride) == 1)
        if self.conv1x1 and not subm and any(self.padding):
            raise ValueError("a convolution of kernel_size 1 and stride 1 takes no padding")
        self.weight_shape = [out_channels, *self.kernel_size, in_channels]
        made = {"device": device, "dtype": dtype}
        self.weight = nn.Parameter(torch.empty(self.weight_shape, **made))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(out_channels, **made)) if bias else None
        )
        self.reset_parameters()
        self._register_load_state_dict_pre_hook(self._load_weight_different_layout)

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def _load_weight_different_layout(
        self, state_dict: dict[str, Tensor], prefix: str, *_: Any
    ) -> None:
        """spconv's pickles name this hook."""
        refuse("spconv", SPCONV_SAVED_WEIGHT_LAYOUT=os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT"))
        for name, buffer in self.named_buffers():
            state_dict.setdefault(prefix + name, buffer)

    def _submanifold(self, x: SparseConvTensor, weight: Tensor) -> SparseConvTensor:
        spec = KernelSpec(self.kernel_size, dilation=self.dilation, dimension=self.ndim)
        spec, rows = spec.require_submanifold(), rows_of(x.indices)
        if rows.places is not None:
            return x.replace_feature(_with_repeats(x.features, weight, self.bias, rows, spec))
        table = link_down(rows.distinct, spec).table
        return x.replace_feature(gather_gemm(x.features, weight, self.bias, table))

    def _inverse(self, x: SparseConvTensor, weight: Tensor) -> SparseConvTensor:
        if (pairs := x.find_indice_pair(self.indice_key)) is None:
            raise ValueError(f"no strided layer has stored the indice_key {self.indice_key!r}")
        stored = list(pairs.spec.size), len(pairs.outputs.values)
        if stored != (self.kernel_size, len(x.indices)):
            raise ValueError(
                f"the indice_key {self.indice_key!r} is for kernel_size {stored[0]} and "
                f"{stored[1]} rows, but this layer has {self.kernel_size} and {len(x.indices)}"
            )
        features = pairs.inputs.spread(
            gather_gemm(x.features, weight, self.bias, pairs.table.inverse)
        )
        indices = pairs.inputs.indices(x.indices.device)
        return x.moved(features, indices, pairs.spatial_shape, x.indice_dict)

    @untraced
    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        refuse("spconv's convolution", act_type=self.act_type)
        if isinstance(input, Tensor):
            raise ValueError(f"{type(self).__name__} takes a SparseConvTensor, got a dense tensor")
        if self.conv1x1:  # whatever its shape, spconv reads the weight's memory as (I, O)
            refuse("spconv's convolution of kernel_size 1", add_input=add_input)
            matrix = self.weight.reshape(self.in_channels, self.out_channels)
            return input.replace_feature(nn.functional.linear(input.features, matrix.T, self.bias))
        weight = self.weight.flatten(1, -2)
        if self.subm:
            y = self._submanifold(input, weight)
        elif self.inverse:
            y = self._inverse(input, weight)
        else:
            pairs, shape = self.pairs(input, self.transposed)
            features = gather_gemm(
                pairs.inputs.merge(input.features), weight, self.bias, pairs.table
            )
            y = self.result(input, features, pairs, shape)
        return y if add_input is None else y + add_input


class _Forward(SparseConvolution):
    _AXES, _KIND = 0, ""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Any, stride: Any = 1,
        padding: Any = 0, dilation: Any = 1, groups: int = 1, bias: bool = True,
        indice_key: Any = None, algo: ConvAlgo | None = None, fp32_accum: bool | None = None,
        record_voxel_count: bool = False, large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:  # fmt: skip
        super().__init__(
            self._AXES,
            *(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias),
            subm=self._KIND == "submanifold",
            transposed=self._KIND == "transposed",
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            record_voxel_count=record_voxel_count,
            name=name,
        )


class _Transposed(_Forward):
    _KIND = "transposed"


class _Submanifold(_Forward):
    _KIND = "submanifold"


class _Inverse(SparseConvolution):
    _AXES = 0

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Any, indice_key: Any,
        bias: bool = True, algo: ConvAlgo | None = None, fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False, name: str | None = None,
    ) -> None:  # fmt: skip
        sizes = self._AXES, in_channels, out_channels, kernel_size
        super().__init__(
            *sizes, bias=bias, inverse=True, indice_key=indice_key, algo=algo, name=name
        )


for_each_dimension(globals(), _Forward, "SparseConv")
for_each_dimension(globals(), _Transposed, "SparseConvTranspose")
for_each_dimension(globals(), _Submanifold, "SubMConv")
for_each_dimension(globals(), _Inverse, "SparseInverseConv")
