"""A sparse residual network that classifies whole clouds."""

from collections.abc import Sequence

import mlx.core as mx
from mlx.nn import Module, Sequential

from .. import nn, ops
from ..core.tensor import SparseTensor
from ..nn.blocks import submanifold_block
from .registry import register_model
from .unet import Down, stages_of


@register_model("resnet")
class SparseResNet(Module):
    """Maps a tensor to ``(batches, out_channels)`` scores, through the mean of its last level.

    Args:
        in_channels: The channels of the input.
        out_channels: The scores for each batch.
        widths: The channels of each level, finest first. Each further level halves the resolution.
        depths: The residual blocks after each halving: one number for all, or one for each.
        dropout: In training, the chance that a pooled feature is dropped.
        dimension: The number of spatial axes, from 1 to 4.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        widths: Sequence[int] = (32, 64, 128, 256),
        depths: int | Sequence[int] = 2,
        *,
        dropout: float = 0.0,
        dimension: int = 3,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.encoder = Sequential(*(Down(*stage, dimension) for stage in stages_of(widths, depths)))
        self.stem = submanifold_block(in_channels, widths[0], 3, dimension)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(widths[-1], out_channels)

    def __call__(self, x: SparseTensor) -> mx.array:
        return self.head(self.dropout(ops.global_avg_pool(self.encoder(self.stem(x)))))
