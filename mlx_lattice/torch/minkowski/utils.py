"""What loaders and initializers call."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..bridge import host
from ..rows import Rows


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """A matrix counts as a linear layer's ``(O, I)``, although a pointwise kernel is ``(I, O)``."""
    taps, inputs, outputs = tensor.shape if tensor.ndim == 3 else (1, *tensor.shape[::-1])
    fan = taps * {"fan_in": inputs, "fan_out": outputs}[mode.lower()]
    return nn.init.normal_(tensor, std=nn.init.calculate_gain(nonlinearity, a) / math.sqrt(fan))


def batched_coordinates(
    coords: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None
) -> Tensor:
    batches = []
    for number, given in enumerate(coords):
        cells = torch.as_tensor(given)
        if cells.is_floating_point() and not dtype.is_floating_point:
            cells = cells.floor()
        batches.append(nn.functional.pad(cells.to(dtype), (1, 0), value=number))
    return torch.cat(batches).to(device)


def sparse_collate(
    coords: Sequence[Any], feats: Sequence[Any], labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32, device: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    if [len(each) for each in coords] != [len(each) for each in feats]:
        raise ValueError("each sample needs as many features as coordinates")
    joined = batched_coordinates(coords, dtype, device), torch.cat([*map(torch.as_tensor, feats)])
    if labels is None:
        return joined
    are_arrays = isinstance(labels[0], Tensor | np.ndarray)
    return *joined, torch.cat([*map(torch.as_tensor, labels)]) if are_arrays else list(labels)


def batch_sparse_collate(
    data: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None
) -> Any:
    coords, feats, *labels = zip(*data)
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


def sparse_quantize(
    coordinates: Any, features: Any = None, labels: Any = None, ignore_label: int = -100,
    return_index: bool = False, return_inverse: bool = False, return_maps_only: bool = False,
    quantization_size: Any = None, device: Any = "cpu",
) -> Any:  # fmt: skip
    """Keeps each cell's first point. A cell whose points disagree gets ``ignore_label``."""
    points = torch.as_tensor(coordinates)
    if quantization_size is not None:
        is_number = isinstance(quantization_size, int | float)
        points = points / (quantization_size if is_number else torch.as_tensor(quantization_size))
    cells = (points.floor() if points.is_floating_point() else points).int()
    rows = Rows.of(np.pad(host(cells), [(0, 0), (1, 0)]))
    index = torch.tensor(rows.firsts, dtype=torch.int64)
    inverse = rows.spread(torch.arange(len(index)))
    results = [cells[index]] + ([] if features is None else [features[rows.firsts]])
    if labels is not None:
        given = torch.as_tensor(labels).int()
        agreed = given[index]
        agreed[inverse[given != agreed[inverse]]] = ignore_label
        results.append(agreed)
    if return_maps_only:
        results = []
    results += [index] if return_index or return_maps_only else []
    results += [inverse] if return_inverse else []
    if labels is not None and isinstance(coordinates, np.ndarray):
        results = [np.asarray(result) for result in results]
    return results[0] if len(results) == 1 else tuple(results)
