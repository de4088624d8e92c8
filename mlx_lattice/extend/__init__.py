"""What an op is written with, ours or yours: geometry, index tables, kernels and derivative rules.

An op builds a table from its input's coordinates, runs a kernel that reads the table, and puts the
result on coordinates. Every kernel is differentiable to any order and runs on every back end.
"""

from ..core.coordinates import Coordinates
from ..core.joins import Joined, join_coordinates
from ..core.links import Link, link_down, link_up
from ..core.observe import primitive
from ..core.records import Opaque, Value, emit
from ..core.window import KernelSpec
from ..kernels import AttentionGroups, RowMap, Segments, Table
from .backward import (
    affine_backward,
    attention_backward,
    gather_gemm_backward,
    gather_rows_backward,
    join_rows_backward,
    normalize_backward,
    sampled_dot_backward,
    segment_max_backward,
    segment_mean_backward,
    segment_sum_backward,
)
from .rows import map_rows, values_of
from .rules import differentiable
from .validated import (
    affine,
    attention,
    gather_gemm,
    gather_rows,
    join_rows,
    moments,
    normalize,
    sampled_dot,
    segment_max,
    segment_max_with_rows,
    segment_mean,
    segment_sum,
)

__all__ = [
    "AttentionGroups",
    "Coordinates",
    "Joined",
    "KernelSpec",
    "Link",
    "Opaque",
    "RowMap",
    "Segments",
    "Table",
    "Value",
    "affine",
    "affine_backward",
    "attention",
    "attention_backward",
    "differentiable",
    "emit",
    "gather_gemm",
    "gather_gemm_backward",
    "gather_rows",
    "gather_rows_backward",
    "join_coordinates",
    "join_rows",
    "join_rows_backward",
    "link_down",
    "link_up",
    "map_rows",
    "moments",
    "normalize",
    "normalize_backward",
    "primitive",
    "sampled_dot",
    "sampled_dot_backward",
    "segment_max",
    "segment_max_backward",
    "segment_max_with_rows",
    "segment_mean",
    "segment_mean_backward",
    "segment_sum",
    "segment_sum_backward",
    "values_of",
]
