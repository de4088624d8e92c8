"""What loaders call."""

from typing import Any

import numpy as np
import torch

from ..bridge import Array
from .tensor import SparseTensor


def sparse_collate(inputs: list[SparseTensor]) -> SparseTensor:
    if len({x.stride for x in inputs}) != 1:
        raise ValueError("sparse_collate takes tensors of one stride")
    coords = [
        torch.nn.functional.pad(torch.as_tensor(x.coords), (1, 0), value=number)
        for number, x in enumerate(inputs)
    ]
    feats = torch.cat([torch.as_tensor(x.feats) for x in inputs])
    return SparseTensor(feats, torch.cat(coords), inputs[0].stride)


def sparse_collate_fn(inputs: list[Any]) -> Any:
    if not isinstance(inputs[0], dict):
        return inputs

    def joined(values: list[Any]) -> Any:
        if isinstance(values[0], SparseTensor):
            return sparse_collate(values)
        if isinstance(values[0], np.ndarray | torch.Tensor):
            return torch.stack([*map(torch.as_tensor, values)])
        return sparse_collate_fn(values)

    return {name: joined([sample[name] for sample in inputs]) for name in inputs[0]}


def sparse_quantize(
    coords: Array, voxel_size: Any = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    cells = np.floor(coords / np.asarray(voxel_size)).astype(np.int32)
    options: Any = {"return_index": return_index, "return_inverse": return_inverse}
    found = np.unique(cells, axis=0, **options)
    return list(found) if isinstance(found, tuple) else found
