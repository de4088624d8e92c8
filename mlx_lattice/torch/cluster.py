"""The searches of torch_cluster that point networks import."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import ops
from .arguments import refuse
from .bridge import host, untraced


@untraced
def knn(
    x: Tensor, y: Tensor, k: int, batch_x: Tensor | None = None, batch_y: Tensor | None = None,
    cosine: bool = False, num_workers: int = 1, batch_size: int | None = None,
) -> Tensor:  # fmt: skip
    """``(2, pairs)``: a row of ``y``, and one of its nearest in ``x``."""
    refuse("knn", cosine=cosine)
    batches = [None if batch is None else host(batch) for batch in (batch_x, batch_y)]
    points, queries = (host(each).reshape(len(each), -1) for each in (x, y))
    found = ops.nearest_points(
        points, queries, k, batch_indices=batches[0], query_batch_indices=batches[1]
    )
    rows = np.asarray(found.rows)
    return torch.tensor(np.stack([np.nonzero(rows >= 0)[0], rows[rows >= 0]]), device=x.device)


def grid_cluster(
    pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None
) -> Tensor:
    """Each point's cell as one number, the first axis fastest."""
    points = pos.reshape(len(pos), -1)
    low = points.amin(0) if start is None else start
    counts = (((points.amax(0) if end is None else end) - low) / size).long() + 1
    return (((points - low) / size).long() * (counts.cumprod(0) // counts)).sum(1)


def voxel_grid(
    pos: Tensor, size: Any, batch: Tensor | None = None, start: Any = None, end: Any = None
) -> Tensor:
    points = pos.reshape(len(pos), -1)
    batches = points.new_zeros(len(points)) if batch is None else batch.to(points.dtype)

    def with_batch(values: Any, last: Any) -> Any:
        if values is None:
            return None
        own = torch.as_tensor(values).to(points).expand(points.shape[1])
        return torch.cat([own, points.new_tensor([last])])

    sizes = with_batch(size, 1), with_batch(start, 0), with_batch(end, float(batches.max()))
    return grid_cluster(torch.cat([points, batches[:, None]], 1), *sizes)
