"""Pointcept's pointops. An ``offset`` holds each cloud's end, with no leading 0."""

import numpy as np
import torch
from torch import Tensor

from .. import ops
from .bridge import Array, host, untraced

_FAR = 1e5  # the distance of a neighbour that a small cloud lacks


def _counts(offset: Tensor) -> Array:
    return np.diff(host(offset), prepend=0)


def _batches(offset: Tensor) -> Array:
    return np.arange(len(offset)).repeat(_counts(offset))


def offset2batch(offset: Tensor) -> Tensor:
    return torch.tensor(_batches(offset), device=offset.device)


def batch2offset(batch: Tensor) -> Tensor:
    return batch.bincount().cumsum(0).int()


@untraced
def knn_query(
    nsample: int, xyz: Tensor, offset: Tensor, new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if new_xyz is None or new_offset is None:
        new_xyz, new_offset = xyz, offset
    batches = {"batch_indices": _batches(offset), "query_batch_indices": _batches(new_offset)}
    rows, distances = map(
        np.array, ops.nearest_points(host(xyz), host(new_xyz), nsample, **batches)
    )
    distances[rows < 0] = _FAR
    return torch.from_numpy(rows).to(xyz.device), torch.from_numpy(distances).to(xyz.device)


@untraced
def farthest_point_sampling(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    if (_counts(new_offset) > _counts(offset)).any():
        raise ValueError(f"new_offset {new_offset.tolist()} asks for more points than a cloud has")
    rows = ops.farthest_points(host(xyz), _counts(new_offset), batch_indices=_batches(offset))
    return torch.tensor(np.asarray(rows), device=xyz.device)


def _rows(values: Tensor, idx: Tensor) -> Tensor:
    return torch.cat([values, values.new_zeros(1, values.shape[1])])[
        idx.long()
    ]  # -1 finds the zeros


def grouping(
    idx: Tensor, feat: Tensor, xyz: Tensor, new_xyz: Tensor | None = None, with_xyz: bool = False
) -> Tensor:
    if not with_xyz:
        return _rows(feat, idx)
    offsets = _rows(xyz, idx) - (xyz if new_xyz is None else new_xyz)[:, None]
    return torch.cat([offsets * (idx >= 0)[..., None], _rows(feat, idx)], -1)


def knn_query_and_group(
    feat: Tensor, xyz: Tensor, offset: Tensor | None = None, new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None, idx: Tensor | None = None, nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if idx is None:
        if nsample is None or offset is None:
            raise ValueError("knn_query_and_group needs idx, or else nsample and offset")
        idx = knn_query(nsample, xyz, offset, new_xyz, new_offset)[0]
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def interpolation(
    xyz: Tensor, new_xyz: Tensor, feat: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    idx, distances = knn_query(k, xyz, offset, new_xyz, new_offset)
    weights = 1 / (distances + 1e-8)
    return (_rows(feat, idx) * (weights / weights.sum(1, keepdim=True))[..., None]).sum(1)
