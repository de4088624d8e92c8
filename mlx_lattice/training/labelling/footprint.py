"""How much memory a model needs for a voxel, and how far it looks."""

from typing import Any

import numpy as np
from mlx.nn import Module
from mlx.utils import tree_flatten

from ... import ops
from ...kernels import Array
from ...models import MinkUNet

_GEOMETRY = 300  # bytes for a row of any level: its coordinates, its index and its tables


def reach_of(model: Any) -> int:
    """In voxels: two cells of our U-Net's coarsest level, or else a guess."""
    return 2 * 2 ** len(model.encoder) if isinstance(model, MinkUNet) else 32


def _widths(model: Any) -> list[int]:
    """The channels of each level. Of a model that is not ours, only the weights can be seen."""
    if isinstance(model, MinkUNet):
        return [
            model.head.weight.shape[1],
            *(stage.down.conv.out_channels for stage in model.encoder),
        ]
    weights = model.parameters() if isinstance(model, Module) else getattr(model, "weights", {})
    sizes = [array.shape[0] for array in dict(tree_flatten(weights)).values() if array.ndim == 1]
    return [max(sizes, default=64)] * 5


def bytes_per_voxel(model: Any, voxels: Array) -> float:
    """For a scan with these ``(N, 3)`` voxels. In a sparse one, coarser levels are no smaller."""
    coords, shares = np.pad(voxels, ((0, 0), (1, 0))), [1.0]
    for _ in (widths := _widths(model))[1:]:
        coords = np.asarray(ops.downsample_coords(coords, 2).coords)
        shares.append(len(coords) / max(len(voxels), 1))
    layers = [4 * width * share for width, share in zip(widths, shares)]
    # Each level keeps its skip connection, and the one at work about seven more layers.
    return float(sum(layers) + 7 * max(layers) + _GEOMETRY * sum(shares))
