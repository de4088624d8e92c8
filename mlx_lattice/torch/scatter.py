"""torch_scatter 2.1. An empty group gives 0, and a maximum's gradient goes to its first row."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..extend import Segments
from .arguments import refuse
from .bridge import KERNEL_TYPES, host, untraced
from .functions import reduce_segments


def _spread(index: Tensor, src: Tensor, dim: int) -> Tensor:
    leading = (1,) * (dim % src.ndim) if index.ndim == 1 else ()
    trailing = (1,) * (src.ndim - index.ndim - len(leading))
    return index.long().reshape(*leading, *index.shape, *trailing).expand_as(src)


def _zeros(src: Tensor, index: Tensor, dim: int, dim_size: int | None) -> Tensor:
    shape = list(src.shape)
    if dim_size is None:
        dim_size = int(index.max()) + 1 if index.numel() else 0
    shape[dim] = int(dim_size)
    return src.new_zeros(shape)


def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:  # fmt: skip
    total = _zeros(src, index, dim, dim_size) if out is None else out
    return total.scatter_add_(dim, _spread(index, src, dim), src)


def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:  # fmt: skip
    total = scatter_sum(src, index, dim, out, dim_size)
    own_dim = min(dim % src.ndim, index.ndim - 1)
    counts = scatter_sum(torch.ones_like(index), index, own_dim, None, total.shape[dim])
    rounding = None if src.is_floating_point() else "floor"
    return total.div_(_spread(counts.clamp(min=1), total, dim), rounding_mode=rounding)


def _extreme(
    kind: str, src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The values, and the row of each; that of an empty group is one past the last."""
    refuse("torch_scatter's maximum and minimum", out=out)
    groups, values, count = _spread(index, src, dim), src.detach(), src.shape[dim]
    best = _zeros(src, index, dim, dim_size).scatter_reduce_(
        dim, groups, values, kind, include_self=False
    )
    is_best = (values == best.gather(dim, groups)) | values.isnan()
    numbers = _spread(torch.arange(count, device=src.device), src, dim).where(is_best, count)
    rows = torch.full_like(best, count, dtype=torch.int64).scatter_reduce_(
        dim, groups, numbers, "amin"
    )
    if not src.requires_grad:
        return best, rows
    return torch.cat([src, _zeros(src, index, dim, 1)], dim).gather(dim, rows), rows


def scatter_max(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return _extreme("amax", *args, **kwargs)


def scatter_min(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return _extreme("amin", *args, **kwargs)


scatter_add = scatter_sum
_SCATTERS: dict[str, Any] = {
    "sum": scatter_sum,
    "add": scatter_sum,
    "mean": scatter_mean,
    "max": lambda *args: scatter_max(*args)[0],
    "min": lambda *args: scatter_min(*args)[0],
}


def scatter(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None,
    dim_size: int | None = None, reduce: str = "sum",
) -> Tensor:  # fmt: skip
    if reduce not in _SCATTERS:
        raise ValueError(f"reduce must be one of {', '.join(_SCATTERS)}, got {reduce!r}")
    return _SCATTERS[reduce](src, index, dim, out, dim_size)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    groups = _spread(index, src, dim)
    shifted = src - scatter_max(src.detach(), index, dim, None, dim_size)[0].gather(dim, groups)
    totals = scatter_sum(shifted.exp(), index, dim, None, dim_size)
    return shifted - (totals.gather(dim, groups) + eps).log()


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    return scatter_log_softmax(src, index, dim, 0, dim_size).exp()


def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:  # fmt: skip
    groups = index.expand(src.shape[: index.ndim])
    return scatter(src, groups, index.ndim - 1, out, dim_size, reduce)


@untraced
def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    refuse("segment_csr", out=out, **{"indptr of several axes": indptr.ndim > 1})
    ends = host(indptr)
    runs = Segments(ends - ends[0], np.arange(ends[0], ends[-1]), len(src))
    if src.dtype not in KERNEL_TYPES or reduce not in ("sum", "mean", "max"):
        owners = torch.tensor(runs.owners(), device=src.device)
        return scatter(src[ends[0] : ends[-1]], owners, 0, None, runs.count, reduce)
    matrix = src if src.ndim == 2 else src[..., None].flatten(1)
    return reduce_segments(matrix, runs, reduce).reshape(runs.count, *src.shape[1:])
