"""Coordinate sets, their manager, and the functions on coordinate arrays."""

from .compat.manager import CoordinateManager, CoordinateMapKey
from .joins import SparseAlignment, build_sparse_alignment
from .octree import (
    CoordinateOrdering,
    OccupancyExpansion,
    SparseOccupancy,
    child_coords_from_indices,
    morton_codes,
    morton_order,
    morton_sort_coords,
    occupancy_downsample,
    occupancy_expand,
)
from .setops import (
    CoordinateSet,
    contains_coords,
    downsample_coords,
    intersection_coords,
    inverse_map,
    lookup_coords,
    union_coords,
)
from .window import kernel_offsets

__all__ = [
    "CoordinateManager",
    "CoordinateMapKey",
    "CoordinateOrdering",
    "CoordinateSet",
    "OccupancyExpansion",
    "SparseAlignment",
    "SparseOccupancy",
    "build_sparse_alignment",
    "child_coords_from_indices",
    "contains_coords",
    "downsample_coords",
    "intersection_coords",
    "inverse_map",
    "kernel_offsets",
    "lookup_coords",
    "morton_codes",
    "morton_order",
    "morton_sort_coords",
    "occupancy_downsample",
    "occupancy_expand",
    "union_coords",
]
