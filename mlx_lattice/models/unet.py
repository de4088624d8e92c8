"""A sparse U-Net for semantic segmentation."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from mlx.nn import Module, Sequential

from .. import nn, ops
from ..core.tensor import SparseTensor
from ..core.types import integer
from ..extend import link_down
from ..kernels import plan_ahead
from ..nn.blocks import submanifold_block
from ..ops.fusion import two_readers
from .registry import MAX_DEPTH, register_model


def stages_of(widths: Sequence[int], depths: int | Sequence[int]) -> list[tuple[int, int, int]]:
    """For each halving, the checked widths before and after it, and its depth."""
    levels = list(pairwise(integer(width, "widths", 1) for width in widths))
    if not levels:
        raise ValueError(f"expected at least two widths, got {widths}")
    depths = depths if isinstance(depths, Sequence) else [depths] * len(levels)
    if len(depths) != len(levels):
        raise ValueError(f"expected one depth fewer than widths, got {depths} and {widths}")
    return [
        (*level, integer(depth, "depths", 1, MAX_DEPTH)) for level, depth in zip(levels, depths)
    ]


def _stage(inputs: int, width: int, depth: int, dimension: int) -> Sequential:
    return Sequential(
        *(
            nn.ResidualBlock(width if i else inputs, width, dimension=dimension)
            for i in range(depth)
        )
    )


class Down(Module):
    def __init__(self, inputs: int, width: int, depth: int, dimension: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        layer = nn.Conv3d if dimension == 3 else nn.Conv
        conv = layer(inputs, width, kernel_size=2, stride=2, bias=False, dimension=dimension)
        self.down = nn.ConvBlock(conv)
        self.blocks = _stage(width, width, depth, dimension)

    def __call__(self, x: SparseTensor) -> SparseTensor:
        y: SparseTensor = self.blocks(self.down(x))
        return y


class _Up(Module):
    def __init__(self, inputs: int, width: int, depth: int, dimension: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        layer = nn.ConvTranspose3d if dimension == 3 else nn.ConvTranspose
        self.up = nn.ConvBlock(layer(inputs, width, bias=False, dimension=dimension))
        self.blocks = _stage(2 * width, width, depth, dimension)

    def __call__(self, x: SparseTensor, skip: SparseTensor) -> SparseTensor:
        y: SparseTensor = self.blocks(ops.cat([self.up(x, skip), skip]))
        return y


@register_model("unet", task="segmentation")
class MinkUNet(Module):
    """A residual U-Net that gives ``out_channels`` scores for each input row.

    Args:
        in_channels: The channels of the input.
        out_channels: The scores for each row.
        widths: The channels of each level, finest first. Each further level halves the resolution.
        depths: The residual blocks of a stage: one number for all, or one for each halving, used
            on the way down and on the way up.
        dimension: The number of spatial axes, from 1 to 4.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        widths: Sequence[int] = (32, 32, 64, 128),
        depths: int | Sequence[int] = 1,
        *,
        dimension: int = 3,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        stages = stages_of(widths, depths)
        self.stem = submanifold_block(in_channels, widths[0], 3, dimension)
        self.encoder = [Down(fine, coarse, depth, dimension) for fine, coarse, depth in stages]
        self.decoder = [
            _Up(coarse, fine, depth, dimension) for fine, coarse, depth in reversed(stages)
        ]
        self.head = nn.Linear(widths[0], out_channels)

    @staticmethod
    def config_from_widths(widths: Sequence[int], depth: int) -> dict[str, Any]:
        """The constructor's arguments for a run's settings.

        Args:
            widths: The channels of each level.
            depth: The blocks of each stage.
        """
        return {"widths": list(widths), "depths": depth}

    @property
    def reach(self) -> int:
        """The voxels of context that a tile needs: two cells of the coarsest level."""
        return 2 << len(self.encoder)

    def prepare(self, x: SparseTensor) -> None:
        """Build the coordinate sets, tables and launch plans that a training step on ``x`` needs.

        They are kept with ``x``. The work is all on the CPU, so a loader thread can do it.
        """
        level = x.coordinates
        for stage in self.encoder:
            coarser, table = link_down(level, stage.down.conv.spec)
            plan_ahead(table)
            plan_ahead(link_down(level, self.stem.conv.spec).table)
            level = coarser
        plan_ahead(link_down(level, self.stem.conv.spec).table)

    def __call__(self, x: SparseTensor) -> SparseTensor:
        x, skips = self.stem(x), []
        for down in self.encoder:
            x, skip = two_readers(x)
            skips.append(skip)
            x = down(x)
        for up in self.decoder:
            x = up(x, skips.pop())
        return self.head(x)
