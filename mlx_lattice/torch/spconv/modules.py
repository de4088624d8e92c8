"""Containers, and the layers that need no table."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .tensor import SparseConvTensor, sparse_add


class SparseModule(nn.Module):
    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


def is_spconv_module(module: nn.Module) -> bool:
    return isinstance(module, SparseModule | SparseBatchNorm | SparseReLU)


class SparseSequential(SparseModule):
    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        is_mapping = len(args) == 1 and isinstance(args[0], dict)
        for name, layer in [*(args[0].items() if is_mapping else enumerate(args)), *kwargs.items()]:
            self.add(layer, str(name))

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[nn.Module]:
        yield from self._modules.values()

    def __getitem__(self, idx: int) -> nn.Module:
        return list(self._modules.values())[idx]

    def add(self, module: nn.Module, name: str | None = None) -> None:
        if name is None and (name := str(len(self))) in self._modules:
            raise KeyError(f"there is a layer named {name} already")
        self.add_module(name, module)

    def forward(self, input: Any) -> Any:
        for layer in self._modules.values():
            if is_spconv_module(layer) or not isinstance(input, SparseConvTensor):
                input = layer(input)
            elif len(input.indices):
                input = input.replace_feature(layer(input.features))
        return input


class _OnFeatures(nn.Module):
    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d): ...


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm): ...


class SparseReLU(_OnFeatures, nn.ReLU): ...


class SparseIdentity(_OnFeatures, nn.Identity): ...


class Identity(nn.Identity): ...


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> torch.Tensor:
        return x.dense()


def _aligned(tensors: list[SparseConvTensor]) -> list[torch.Tensor]:
    if not all(torch.equal(x.indices, tensors[0].indices) for x in tensors[1:]):
        raise ValueError("these tensors have other indices; use AddTableMisaligned")
    return [x.features for x in tensors]


class JoinTable(SparseModule):
    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        return input[0].replace_feature(torch.cat(_aligned(input), 1))


class AddTable(SparseModule):
    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        return input[0].replace_feature(sum(_aligned(input)))


class AddTableMisaligned(SparseModule):
    def forward(self, input: list[SparseConvTensor]) -> Any:
        return sparse_add(*input)


class ConcatTable(SparseModule):
    def forward(self, input: Any) -> list[Any]:
        return [layer(input) for layer in self._modules.values()]

    def add(self, module: nn.Module) -> "ConcatTable":
        self.add_module(str(len(self._modules)), module)
        return self
