from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import ops
from ..bridge import Array, host
from . import cumm
from .windows import for_each_dimension


class _Voxelizer:
    """Its attributes and the cells that it gives have the axes reversed: z, y, x."""

    def __init__(
        self, vsize_xyz: Any, coors_range_xyz: Any, num_point_features: int, max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:  # fmt: skip
        size, corners = (
            np.array([*map(float, v)], np.float32) for v in (vsize_xyz, coors_range_xyz)
        )
        low, high = corners.reshape(2, -1)
        self._grid, self.ndim = (size, corners), len(size)
        self.vsize, self.coors_range = (
            size[::-1].tolist(),
            [*low[::-1].tolist(), *high[::-1].tolist()],
        )
        self.grid_size = np.floor((high - low) / size + 0.5).astype(int)[::-1].tolist()
        self.num_point_features, self.max_num_voxels = num_point_features, max_num_voxels
        self.max_num_points_per_voxel = max_num_points_per_voxel

    def _voxels(self, given: Array, empty_mean: bool) -> list[Array]:
        if given.shape[1:] != (self.num_point_features,):
            raise ValueError(
                f"expected points of {self.num_point_features} features, got {given.shape}"
            )
        points = given.astype(np.float32, copy=False)
        limits: Any = {
            "max_points": self.max_num_points_per_voxel,
            "max_voxels": self.max_num_voxels,
        }
        cells, rows, counts, ids = map(
            np.array, ops.group_voxels(points[:, : self.ndim], *self._grid, **limits)
        )
        voxels = np.pad(points, [(0, 1), (0, 0)])[rows]  # -1 finds the zeros
        if empty_mean:
            means = voxels.sum(axis=1) / counts[:, None].astype(np.float32)
            voxels = np.where(rows[:, :, None] < 0, means[:, None], voxels)
        return [voxels, cells[:, ::-1].copy(), counts, ids.astype(np.int64)]


class _ForArrays(_Voxelizer):
    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[cumm.Tensor, ...]:
        return tuple(map(cumm.Tensor, self._voxels(points.numpy_view(), False)[:3]))

    def point_to_voxel_empty_mean(
        self, points: Any, clear_voxels: bool = True
    ) -> tuple[cumm.Tensor, ...]:
        return tuple(map(cumm.Tensor, self._voxels(points.numpy_view(), True)[:3]))


for_each_dimension(globals(), _ForArrays, "Point2VoxelCPU")


class PointToVoxel(_Voxelizer):
    def __init__(
        self, vsize_xyz: Any, coors_range_xyz: Any, num_point_features: int, max_num_voxels: int,
        max_num_points_per_voxel: int, device: Any = "cpu",
    ) -> None:  # fmt: skip
        limits = max_num_voxels, max_num_points_per_voxel
        super().__init__(vsize_xyz, coors_range_xyz, num_point_features, *limits)
        self.device = device

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, ...]:
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, ...]:
        return tuple(torch.from_numpy(a).to(pc.device) for a in self._voxels(host(pc), empty_mean))


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    filler = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, filler])[pc_voxel_id.to(filler.device)]
