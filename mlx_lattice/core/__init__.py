"""Geometry and the sparse tensor."""

from .compat.manager import CoordinateManager, CoordinateMapKey
from .compat.relations import KernelRelation
from .coordinates import Coordinates
from .joins import SparseAlignment, build_sparse_alignment
from .neighbors import NeighborRelation
from .octree import (
    CoordinateOrdering,
    OccupancyExpansion,
    SparseOccupancy,
    child_coords_from_indices,
    occupancy_downsample,
    occupancy_expand,
)
from .point_tensor import PointTensor
from .points import (
    PointVoxelMap,
    SparseQuantization,
    build_point_voxel_map,
    interpolate_point_features,
)
from .quantized import QuantizedWeight, QuantizedWeightLayout, dequantize_weight, quantize_weight
from .setops import CoordinateSet
from .tensor import SparseTensor, SparseTensorComponents
from .types import Triple, triple
from .window import KernelSpec

__all__ = [
    "CoordinateManager",
    "CoordinateMapKey",
    "CoordinateOrdering",
    "CoordinateSet",
    "Coordinates",
    "KernelRelation",
    "KernelSpec",
    "NeighborRelation",
    "OccupancyExpansion",
    "PointTensor",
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
