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
from .rows import map_rows, values_of
from .rules import differentiable
from .validated import (
    affine,
    gather_gemm,
    gather_rows,
    join_rows,
    moments,
    sampled_dot,
    segment_max,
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
    "differentiable",
    "emit",
    "gather_gemm",
    "gather_rows",
    "join_coordinates",
    "join_rows",
    "link_down",
    "link_up",
    "map_rows",
    "moments",
    "primitive",
    "sampled_dot",
    "segment_max",
    "segment_mean",
    "segment_sum",
    "values_of",
]
