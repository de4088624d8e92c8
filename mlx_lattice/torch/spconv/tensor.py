import copy
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arguments import axes
from ..bridge import host, untraced
from ..rows import Rows


class SparseConvTensor:
    thrust_allocator = _timer = int8_scale = None
    is_quantized = False

    def __init__(
        self, features: Tensor, indices: Tensor, spatial_shape: Any, batch_size: int,
        grid: Tensor | None = None, voxel_num: Tensor | None = None,
        indice_dict: dict[Any, Any] | None = None, benchmark: bool = False,
        permanent_thrust_allocator: bool = False, enable_timer: bool = False,
        force_algo: Any = None,
    ) -> None:  # fmt: skip
        if indices.ndim != 2 or indices.dtype != torch.int32:
            raise ValueError(
                f"indices must be an int32 matrix, got {indices.dtype} {tuple(indices.shape)}"
            )
        self._features, self.indices, self.batch_size = features, indices, batch_size
        self.spatial_shape = list(axes(spatial_shape, indices.shape[1] - 1, "spatial_shape"))
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid, self.voxel_num, self.force_algo = grid, voxel_num, force_algo
        self.benchmark = benchmark
        self.benchmark_record: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, value: Tensor) -> None:
        raise ValueError("features cannot be assigned; write x = x.replace_feature(features)")

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        cells = (x != 0).any(-1).nonzero()
        return cls(x[tuple(cells.T)], cells.int(), x.shape[1:-1], len(x))

    def shadow_copy(self) -> "SparseConvTensor":
        return copy.copy(self)

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        other = copy.copy(self)
        other._features = feature
        return other

    def moved(self, features: Tensor, indices: Tensor, shape: Any, keys: Any) -> "SparseConvTensor":
        other = self.replace_feature(features)
        other.indices, other.spatial_shape, other.indice_dict = indices, list(shape), keys
        return other

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        features, indices = self.features[valid_indices], self.indices[valid_indices]
        return self.moved(features, indices, self.spatial_shape, {})

    def find_indice_pair(self, key: Any) -> Any:
        return self.indice_dict.get(key)

    @untraced
    def dense(self, channels_first: bool = True) -> Tensor:
        shape, cells = (int(self.batch_size), *self.spatial_shape), host(self.indices)
        outside = cells[((cells < 0) | (cells >= shape)).any(axis=1)]
        if len(outside):
            raise ValueError(f"the row {outside[0].tolist()} is outside the dense shape {shape}")
        batch, *position = self.indices.to(self.features.device).long().T
        if not channels_first:
            grid = self.features.new_zeros(*shape, self.features.shape[1])
            grid[batch, *position] = self.features
        else:
            grid = self.features.new_zeros(shape[0], self.features.shape[1], *shape[1:])
            grid[batch, :, *position] = self.features
        return grid

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        term = other.features if isinstance(other, SparseConvTensor) else other
        return self.replace_feature(self.features + term)

    __radd__ = __add__


@untraced
def sparse_add(*tensors: SparseConvTensor) -> SparseConvTensor:
    """The sum on the union of the rows. It keeps the keys of the longest, if that has them all."""
    longest, *others = sorted(tensors, key=lambda x: -len(x.indices))
    if any(x.spatial_shape != longest.spatial_shape for x in others):
        raise ValueError("the terms of sparse_add must have one spatial_shape")
    rows = Rows.of(np.concatenate([host(x.indices) for x in (longest, *others)]))
    features = rows.merge(torch.cat([x.features for x in (longest, *others)]))
    keys = longest.indice_dict if len(features) == len(longest.indices) else {}
    indices = Rows(rows.distinct).indices(longest.indices.device)
    return longest.moved(features, indices, longest.spatial_shape, keys)


sparse_add_hash_based = sparse_add
