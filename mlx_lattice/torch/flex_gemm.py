"""flex_gemm's submanifold convolution and grid sampling."""

from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..extend import KernelSpec, Segments, link_down
from .arguments import refuse
from .bridge import host, untraced
from .functions import gather_gemm, reduce_segments
from .rows import Rows, rows_of


class Algorithm:
    EXPLICIT_GEMM = "explicit_gemm"
    IMPLICIT_GEMM = "implicit_gemm"
    IMPLICIT_GEMM_SPLITK = "implicit_gemm_splitk"
    MASKED_IMPLICIT_GEMM = "masked_implicit_gemm"
    MASKED_IMPLICIT_GEMM_SPLITK = "masked_implicit_gemm_splitk"


def set_algorithm(algorithm: str) -> None:
    """It changes no result."""


def set_hashmap_ratio(ratio: float) -> None:
    """It changes no result."""


@untraced
def sparse_submanifold_conv3d(
    feats: Tensor, coords: Tensor, shape: Any, weight: Tensor, bias: Tensor | None = None,
    neighbor_cache: Any = None, dilation: Any = (1, 1, 1),
) -> tuple[Tensor, Rows]:  # fmt: skip
    """The cache that it gives only keeps the tables alive, so a stale one does no harm."""
    rows, spec = rows_of(coords), KernelSpec(tuple(weight.shape[1:4]), dilation=dilation)
    table = link_down(rows.without_repeats("flex_gemm"), spec.require_submanifold()).table
    return gather_gemm(feats, weight.flatten(1, 3), bias, table), rows


@untraced
def grid_sample_3d(
    feats: Tensor, coords: Tensor, shape: Any, grid: Tensor, mode: str = "trilinear"
) -> Tensor:
    """``(B, L, C)`` at ``(B, L, 3)`` positions in cells, weighted over the centres that exist."""
    if mode not in ("nearest", "trilinear") or grid.ndim != 3 or grid.shape[2] != 3:
        raise ValueError(
            f"expected 'nearest' or 'trilinear', and (B, L, 3); got {mode!r}, {tuple(grid.shape)}"
        )
    refuse("grid_sample_3d", **{"gradient of grid": grid.requires_grad and torch.is_grad_enabled()})
    cells = rows_of(coords).without_repeats("flex_gemm")
    batches = np.arange(len(grid)).repeat(grid.shape[1])
    points = host(grid).reshape(-1, 3).astype(np.float32) - (0.5 if mode == "trilinear" else 0)
    low = np.floor(points)
    corners = list(product((0, 1), repeat=3)) if mode == "trilinear" else [(0, 0, 0)]
    queries = np.column_stack([batches, low.astype(np.int64)])
    rows = np.column_stack(
        [np.asarray(cells.lookup(np.add(queries, (0, *corner)))) for corner in corners]
    )
    weights = (rows >= 0).astype(np.float32)
    if mode == "trilinear":
        weights *= np.column_stack([(1 - abs(points - low - corner)).prod(1) for corner in corners])
    weights /= np.maximum(weights.sum(1, keepdims=True), 1e-12)
    used = weights > 0
    segments = Segments(
        np.cumulative_sum(used.sum(1), include_initial=True), rows[used], len(cells)
    )
    return reduce_segments(feats, segments, "sum", weights[used]).view(
        *grid.shape[:2], feats.shape[1]
    )
