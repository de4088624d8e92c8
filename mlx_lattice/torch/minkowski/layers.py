"""The layers that need no table."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...extend import Coordinates, Segments
from ..bridge import host, untraced
from ..functions import reduce_segments
from ..rows import grouped, take
from .tensor import CoordinateMapKey, Features, SparseTensor


class MinkowskiNetwork(nn.Module):
    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D


class _Wrapper(nn.Module):
    """Holds a layer of PyTorch's under the name that MinkowskiEngine's checkpoints have."""

    _NAME, _LAYER = "module", nn.Identity

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.add_module(self._NAME, self._LAYER(*args, **kwargs))

    def forward(self, input: Features) -> Features:
        return input.like(getattr(self, self._NAME)(input.F))


for _name in [
    *("ReLU", "ReLU6", "LeakyReLU", "PReLU", "ELU", "SELU", "CELU", "GELU", "SiLU", "Hardswish"),
    *("Sigmoid", "Tanh", "Softplus", "Softmax", "LogSoftmax", "Dropout", "AlphaDropout"),
]:
    _own = f"Minkowski{_name}"
    globals()[_own] = type(
        _own, (_Wrapper,), {"_LAYER": getattr(nn, _name), "__module__": __name__}
    )


class MinkowskiLinear(_Wrapper):
    _NAME, _LAYER = "linear", nn.Linear


class MinkowskiBatchNorm(_Wrapper):
    _NAME, _LAYER = "bn", nn.BatchNorm1d


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    _LAYER = nn.SyncBatchNorm

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        return nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)


@untraced
def _by_batch(x: Features) -> tuple[Any, Any, Segments]:
    """The batches that have rows, each row's place among them, and their rows."""
    batches, places = np.unique(x.batches(), return_inverse=True)
    return batches, places, grouped(places, len(batches))


class MinkowskiInstanceNorm(nn.Module):
    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def forward(self, input: Features) -> Features:
        _, places, batches = _by_batch(input)
        centred = input.F - take(reduce_segments(input.F, batches, "mean"), places)
        gains = (reduce_segments(centred.square(), batches, "mean") + 1e-8).rsqrt()
        return input.like(centred * take(gains, places) * self.weight + self.bias)


class MinkowskiGlobalPooling(nn.Module):
    _KIND = "mean"

    def forward(self, input: Features) -> SparseTensor:
        (numbers, _, batches), manager = _by_batch(input), input.coordinate_manager
        key = CoordinateMapKey((0,) * input.D, str(numbers.tolist()))
        origins = np.pad(numbers[:, None], [(0, 0), (0, input.D)])
        manager.sets.setdefault(key, Coordinates(origins, dimension=input.D))
        return SparseTensor(reduce_segments(input.F, batches, self._KIND), None, 1, key, manager)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling): ...


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    _KIND = "sum"


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    _KIND = "max"


@untraced
def _for_each_row(x: Features, pooled: SparseTensor) -> Tensor:
    rows = np.asarray(pooled.rows.lookup(np.pad(x.batches()[:, None], [(0, 0), (0, x.D)])))
    if (rows < 0).any():
        raise ValueError("input_glob must be a global pooling of the same batches")
    return take(pooled.F, rows)


class MinkowskiBroadcastAddition(nn.Module):
    def forward(self, input: Features, input_glob: SparseTensor) -> Features:
        return input.like(input.F + _for_each_row(input, input_glob))


class MinkowskiBroadcastMultiplication(nn.Module):
    def forward(self, input: Features, input_glob: SparseTensor) -> Features:
        return input.like(input.F * _for_each_row(input, input_glob))


class MinkowskiPruning(nn.Module):
    @untraced
    def forward(self, input: SparseTensor, mask: Tensor) -> SparseTensor:
        if mask.dtype != torch.bool or mask.shape != (len(input),):
            raise ValueError(
                f"mask must be {len(input)} bools, got {mask.dtype} {tuple(mask.shape)}"
            )
        kept = np.flatnonzero(host(mask))
        key = input.coordinate_manager.add(input.rows.subset(kept), "pruned")
        return input.on(key, take(input.F, kept))


class MinkowskiUnion(nn.Module):
    def forward(self, first: SparseTensor, *others: SparseTensor) -> Any:
        return sum(others, first)


class MinkowskiToFeature(nn.Module):
    def forward(self, x: Features) -> Tensor:
        return x.F


def cat(*sparse_tensors: Any) -> Features:
    first, *others = (
        sparse_tensors[0] if isinstance(sparse_tensors[0], list | tuple) else sparse_tensors
    )
    if not all(map(first.shares_rows, others)):
        raise ValueError("cat takes tensors that have one coordinate_map_key")
    joined: Features = first.like(torch.cat([x.F for x in (first, *others)], 1))
    return joined
