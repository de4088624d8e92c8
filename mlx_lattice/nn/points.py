"""The layers of PointNet++, on ``PointTensor``s."""

from collections.abc import Sequence
from itertools import pairwise

import mlx.core as mx
from mlx import nn

from .. import ops
from ..core.point_tensor import PointTensor
from ..core.types import integer, positive
from ..extend import join_rows
from .feature import Linear
from .norm import BatchNorm


class PointMLP(nn.Module):
    """A linear map, batch norm and ReLU for each width, on a matrix.

    Args:
        in_channels: The channels of the input.
        widths: The channels after each step.
    """

    def __init__(self, in_channels: int, widths: Sequence[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        sizes = [integer(size, "the channels", 1) for size in (in_channels, *widths)]
        self.linears = [Linear(*pair, bias=False) for pair in pairwise(sizes)]
        self.norms = [BatchNorm(size) for size in sizes[1:]]

    def __call__(self, x: mx.array) -> mx.array:
        for linear, norm in zip(self.linears, self.norms):
            x = norm(linear(x), relu=True)
        return x


class SetAbstraction(nn.Module):
    """Samples centres from a ``PointTensor``, and gives each the maximum of an MLP over its ball.

    The MLP reads each neighbour's offset from the centre, and then its features.

    Args:
        in_channels: The features of a point.
        widths: The MLP's channels; the last are the result's.
        centres: How many points of each batch farthest-point sampling keeps.
        radius: The radius of a ball.
        max_neighbors: How many of a ball's nearest points count.
        dimension: The number of spatial axes.
    """

    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int],
        centres: int,
        radius: float,
        max_neighbors: int | None = 32,
        *,
        dimension: int = 3,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.centres, self.radius = integer(centres, "centres", 1), positive(radius, "radius")
        self.max_neighbors, self.mlp = max_neighbors, PointMLP(dimension + in_channels, widths)

    def __call__(self, x: PointTensor) -> PointTensor:
        centres = x.select(ops.farthest_points(x, self.centres))
        balls = ops.ball_segments(x, centres, self.radius, self.max_neighbors)
        encoded = self.mlp(ops.group_points(x, centres, balls))
        return centres.with_values(ops.segment_reduce(encoded, balls.offsets, "max"))


class FeaturePropagation(nn.Module):
    """``layer(coarse, fine)`` interpolates coarse features onto fine points, beside their own.

    Args:
        in_channels: The features of a coarse point.
        skip_channels: The features of a fine point.
        widths: The channels of the MLP that follows; the last are the result's.
    """

    def __init__(self, in_channels: int, skip_channels: int, widths: Sequence[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.mlp = PointMLP(in_channels + skip_channels, widths)

    def __call__(self, x: PointTensor, skip: PointTensor) -> PointTensor:
        return skip.with_values(
            self.mlp(join_rows(ops.interpolate_points(x, skip), skip.values, "cat"))
        )
