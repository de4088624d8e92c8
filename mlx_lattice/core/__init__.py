"""Geometry and the sparse tensor."""

from .joins import SparseAlignment, build_sparse_alignment
from .manager import CoordinateManager
from .neighbors import NeighborRelation
from .octree import (
    CoordinateOrdering,
    OccupancyExpansion,
    SparseOccupancy,
    child_coords_from_indices,
    occupancy_downsample,
    occupancy_expand,
)
from .points import (
    PointVoxelMap,
    SparseQuantization,
    build_point_voxel_map,
    interpolate_point_features,
)
from .quantized import QuantizedWeight, QuantizedWeightLayout, dequantize_weight, quantize_weight
from .relation import KernelRelation
from .setops import CoordinateSet
from .sites import CoordinateMapKey
from .tensor import SparseTensor, SparseTensorComponents
from .types import Triple, triple
from .window import KernelSpec

__all__ = [
    "CoordinateManager",
    "CoordinateMapKey",
    "CoordinateOrdering",
    "CoordinateSet",
    "KernelRelation",
    "KernelSpec",
    "NeighborRelation",
    "OccupancyExpansion",
    "PointVoxelMap",
    "QuantizedWeight",
    "QuantizedWeightLayout",
    "SparseAlignment",
    "SparseOccupancy",
    "SparseQuantization",
    "SparseTensor",
    "SparseTensorComponents",
    "Triple",
    "build_point_voxel_map",
    "build_sparse_alignment",
    "child_coords_from_indices",
    "dequantize_weight",
    "interpolate_point_features",
    "occupancy_downsample",
    "occupancy_expand",
    "quantize_weight",
    "triple",
]
