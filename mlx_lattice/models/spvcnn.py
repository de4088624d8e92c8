"""A U-Net over voxels with a second branch that keeps each point's own features."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from .. import nn
from ..core.point_tensor import PointTensor
from ..core.tensor import SparseTensor, sparse
from ..extend import join_rows
from .registry import register_model
from .unet import MinkUNet


def _centres(x: SparseTensor) -> PointTensor:
    """Kept with the coordinates, and so without features."""
    bare = x.with_values(np.zeros((len(x.coordinates), 0), np.float32))
    return x.coordinates.cached("_centres", lambda: PointTensor.at_centres(bare))


@register_model(task="segmentation")
class SPVCNN(MinkUNet):
    """Sparse point-voxel convolution: ``out_channels`` scores for each point.

    The points take the voxels' features after the stem, at the coarsest level and at the end, and
    carry their own along through an MLP. It maps a ``PointTensor`` to one on the same points. Given
    a ``SparseTensor``, it puts a point at the centre of each voxel and gives a tensor back.

    Args:
        in_channels: The channels of the input.
        out_channels: The scores for each point.
        widths: The channels of each level, finest first. Each further level halves the resolution.
        depths: The residual blocks of a stage: one number for all, or one for each halving.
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
        super().__init__(in_channels, out_channels, widths, depths, dimension=dimension)
        steps = (in_channels, widths[0]), (widths[0], widths[-1]), (widths[-1], widths[0])
        self.point_branch = [nn.PointMLP(inputs, [outputs]) for inputs, outputs in steps]

    def _fuse(self, step: int, points: PointTensor, voxels: SparseTensor) -> PointTensor:
        own = self.point_branch[step](points.values)
        return points.with_values(join_rows(points.from_voxels(voxels).values, own, "add"))

    def _scores(self, points: PointTensor, x: SparseTensor) -> mx.array:
        x = self.stem(x)
        points, skips = self._fuse(0, points, x), []
        x = points.to_voxels(x)
        for down in self.encoder:
            skips.append(x)
            x = down(x)
        points = self._fuse(1, points, x)
        x = points.to_voxels(x)
        for up in self.decoder:
            x = up(x, skips.pop())
        return self.head(self._fuse(2, points, x).values)

    def __call__[T: (PointTensor, SparseTensor)](self, x: T) -> T:
        if isinstance(x, PointTensor):
            return x.with_values(self._scores(x, x.to_voxels()))
        return x.with_values(self._scores(_centres(sparse(x)).with_values(x.values), x))
