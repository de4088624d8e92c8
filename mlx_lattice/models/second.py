"""The sparse backbone of the SECOND detector."""

from collections.abc import Sequence
from typing import Any, cast

import mlx.core as mx
from mlx.nn import Module, Sequential

from .. import nn, ops
from ..core.tensor import SparseTensor, sparse
from ..core.types import Axes, choice, per_axis
from ..extend import Coordinates, primitive
from ..nn.blocks import submanifold_block
from .registry import register_model
from .unet import stages_of


@primitive
def _with_axes_reversed(x: SparseTensor) -> SparseTensor:
    own = sparse(x).coordinates
    own.check_dimension(3, "the backbone")
    rows = own.cached("reversed", lambda: Coordinates(own.rows[:, [0, 3, 2, 1]], own.stride[::-1]))
    return x.moved_to(rows, x.values)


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
        variant: ``'plain'``, or ``'openpcdet'`` for that project's ``VoxelBackBone8x`` with its
            height compression, so that its weights load with the source ``'spconv'``. That adds a
            cell to the height, and ends with a layer of 128 channels that halves it again.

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
        variant: str = "plain",
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        cells, stages = per_axis(extent, "extent", 1, 3), stages_of(widths, depths)
        if choice(variant, ("plain", "openpcdet"), "variant") == "openpcdet":
            self._build_openpcdet(in_channels, widths[0], cells, list(stages))
            return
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

    def _build_openpcdet(
        self, in_channels: int, width: int, cells: Axes, stages: list[tuple[int, int, int]]
    ) -> None:
        """Its layers take the axes as z, y and x."""
        if len(stages) != 3:
            raise ValueError(f"variant 'openpcdet' has four widths, got {len(stages) + 1}")
        extent: Axes = (cells[2] + 1, cells[1], cells[0])

        def unit(conv: Module, channels: int) -> Sequential:
            relu = nn.ReLU()  # type: ignore[no-untyped-call]
            return Sequential(conv, nn.BatchNorm(channels, eps=1e-3, momentum=0.01), relu)

        def same(inputs: int, outputs: int) -> Sequential:
            return unit(nn.SubmConv3d(inputs, outputs, bias=False), outputs)

        def strided(inputs: int, outputs: int, **window: Any) -> Sequential:
            nonlocal extent
            conv = nn.Conv3d(
                inputs, outputs, bias=False, convention="torch", extent=extent, **window
            )
            extent = conv.out_extent or extent
            return unit(conv, outputs)

        self.conv_input, self.conv1 = same(in_channels, width), Sequential(same(width, width))
        for number, (fine, coarse, depth) in enumerate(stages, 2):
            halve = strided(fine, coarse, stride=2, padding=(0, 1, 1) if number == 4 else 1)
            self[f"conv{number}"] = Sequential(halve, *(same(coarse, coarse) for _ in range(depth)))
        self.conv_out = strided(coarse, 128, kernel_size=(3, 1, 1), stride=(2, 1, 1))
        self.map_extent, self.height = extent[:0:-1], extent[0]
        self.out_channels = 128 * self.height

    def _encoded(self, x: SparseTensor) -> SparseTensor:
        if "encoder" in self:
            return cast(SparseTensor, self.encoder(x))
        x = _with_axes_reversed(x)
        for name in ("conv_input", "conv1", "conv2", "conv3", "conv4", "conv_out"):
            x = self[name](x)
        return _with_axes_reversed(x)

    def sparse_map(self, x: SparseTensor) -> SparseTensor:
        """The map's occupied cells, as a two-dimensional tensor, for a sparse head."""
        return ops.collapse_height(self._encoded(x), "stack", height=self.height)

    def __call__(self, x: SparseTensor) -> mx.array:
        return ops.dense_map(self.sparse_map(x), self.map_extent)
