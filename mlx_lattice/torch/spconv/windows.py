"""The rows that a strided or transposed layer makes, and what its ``indice_key`` remembers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...extend import KernelSpec, Table, link_down
from ..arguments import axes
from ..rows import Rows, rescaled, rows_of
from .modules import SparseModule
from .tensor import SparseConvTensor

_MOST_VOXELS = "max_num_voxels_during_training"


class Pairs(NamedTuple):
    """The table reads the distinct ones of the ``inputs``."""

    inputs: Rows
    outputs: Rows
    spatial_shape: list[int]
    spec: KernelSpec
    transposed: bool

    @property
    def table(self) -> Table:
        window, (inputs, outputs) = self.spec.window("torch"), self[:2]
        if self.transposed:
            return inputs.distinct.table_from(outputs.distinct, window).inverse
        return outputs.distinct.table_from(inputs.distinct, window)


class Windowed(SparseModule):
    """A layer with a window. An unpickled one has only spconv's own attributes."""

    def set_window(self, ndim: int, indice_key: Any, counts_voxels: bool, **sizes: Any) -> None:
        self.ndim, self.indice_key, self.record_voxel_count = ndim, indice_key, counts_voxels
        for name, value in sizes.items():
            setattr(self, name, list(axes(value, ndim, name)))
        if counts_voxels:
            self.register_buffer(_MOST_VOXELS, torch.zeros(1, dtype=torch.int32))

    def extra_repr(self) -> str:
        names = "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation"
        return ", ".join(f"{name}={vars(self)[name]}" for name in names if name in vars(self))

    def get_max_num_voxels(self) -> Tensor | None:
        return getattr(self, _MOST_VOXELS, None)

    def _out_shape(self, shape: list[int], transposed: bool) -> list[int]:
        sizes = zip(shape, self.kernel_size, self.stride, self.padding, self.dilation)
        if transposed:  # spconv leaves the dilation out of this
            spans = [(n - 1) * s - 2 * p + k for n, k, s, p, _ in sizes]
            result = [span + more for span, more in zip(spans, self.output_padding)]
        else:
            result = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in sizes]
        if min(result) < 1:
            raise ValueError(
                f"{self} turns the spatial_shape {shape} into {result}, which is empty"
            )
        return result

    def pairs(self, x: SparseConvTensor, transposed: bool = False) -> tuple[Pairs, list[int]]:
        """The layer's links, and its output's shape."""
        sizes = self.kernel_size, self.stride, self.padding, self.dilation
        spec, inputs = KernelSpec(*sizes, dimension=self.ndim), rows_of(x.indices)
        inputs.distinct.check_dimension(self.ndim, type(self).__name__)
        shape = self._out_shape(x.spatial_shape, transposed)
        if transposed:
            coarse = rescaled(inputs.distinct, spec.stride)
            out = coarse.reach(spec.window("torch"), to_fine=True).within(shape)
        else:
            out = link_down(inputs.distinct, spec, convention="torch", extent=shape).out
        return Pairs(inputs, Rows(out), x.spatial_shape, spec, transposed), shape

    def result(
        self, x: SparseConvTensor, features: Tensor, pairs: Pairs, shape: list[int]
    ) -> SparseConvTensor:
        keys = (
            x.indice_dict if self.indice_key is None else {**x.indice_dict, self.indice_key: pairs}
        )
        if (most := self.get_max_num_voxels()) is not None:
            most.clamp_(min=len(features))
        return x.moved(features, pairs.outputs.indices(x.indices.device), shape, keys)


def for_each_dimension(module: dict[str, Any], base: type, name: str) -> None:
    """Adds ``name1d`` to ``name4d`` to a module's globals, where pickle finds them."""
    for count in range(1, 5):
        own = f"{name}{count}d"
        module[own] = type(own, (base,), {"_AXES": count, "__module__": module["__name__"]})
