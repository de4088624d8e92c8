"""The sparse backbone of the SECOND detector."""

from collections.abc import Sequence

import mlx.core as mx
from mlx.nn import Module, Sequential

from .. import nn, ops
from ..core.tensor import SparseTensor
from ..core.types import per_axis
from ..nn.blocks import submanifold_block
from .registry import register_model
from .unet import stages_of


@register_model("second")
class SECONDBackbone(Module):
    """Maps voxels inside a fixed extent to a dense view from above, ``(B, X, Y, out_channels)``.

    Each level halves the grid with a 3x3x3 convolution, as spconv does. The heights that remain
    are stacked as channels.

    Args:
        in_channels: The channels of the input.
        extent: The cells along x, y and z. Coordinates must be from 0 to ``extent - 1``.
        widths: The channels of each level, finest first.
        depths: The submanifold convolutions after each halving: one number, or one for each.

    Attributes:
        out_channels: The channels of the map.
        map_extent: Its cells along x and y.
    """

    def __init__(
        self,
        in_channels: int,
        extent: Sequence[int],
        widths: Sequence[int] = (16, 32, 64, 64),
        depths: int | Sequence[int] = 2,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        cells, stages = per_axis(extent, "extent", 1, 3), stages_of(widths, depths)
        layers = [submanifold_block(in_channels, widths[0], 3, 3)]
        for fine, coarse, depth in stages:
            halve = nn.Conv3d(
                fine, coarse, stride=2, padding=1, bias=False, convention="torch", extent=cells
            )
            layers += [
                nn.ConvBlock(halve),
                *(submanifold_block(coarse, coarse, 3, 3) for _ in range(depth)),
            ]
            cells = halve.out_extent or cells
        self.encoder, self.map_extent, self.height = Sequential(*layers), cells[:2], cells[2]
        self.out_channels = widths[-1] * self.height

    def sparse_map(self, x: SparseTensor) -> SparseTensor:
        """The map's occupied cells, as a two-dimensional tensor, for a sparse head."""
        return ops.collapse_height(self.encoder(x), "stack", height=self.height)

    def __call__(self, x: SparseTensor) -> mx.array:
        return ops.dense_map(self.sparse_map(x), self.map_extent)
