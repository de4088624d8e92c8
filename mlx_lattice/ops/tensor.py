"""Building, joining and selecting sparse tensors, under one import path."""

from ..core.joins import build_sparse_alignment
from ..core.tensor import sparse_binary
from .build import from_dense, sparse_collate, sparse_from_coordinates, to_dense
from .join import (
    align_sparse,
    cat,
    gather_aligned_features,
    reindex_sparse,
    replace_feature,
    sparse_add,
    sparse_and,
    sparse_binary_op,
    sparse_cat_aligned,
    sparse_div,
    sparse_maximum,
    sparse_minimum,
    sparse_mul,
    sparse_or,
    sparse_shl,
    sparse_shr,
    sparse_sub,
)
from .select import crop, prune, prune_mask, topk_rows

__all__ = [
    "align_sparse",
    "build_sparse_alignment",
    "cat",
    "crop",
    "from_dense",
    "gather_aligned_features",
    "prune",
    "prune_mask",
    "reindex_sparse",
    "replace_feature",
    "sparse_add",
    "sparse_and",
    "sparse_binary",
    "sparse_binary_op",
    "sparse_cat_aligned",
    "sparse_collate",
    "sparse_div",
    "sparse_from_coordinates",
    "sparse_maximum",
    "sparse_minimum",
    "sparse_mul",
    "sparse_or",
    "sparse_shl",
    "sparse_shr",
    "sparse_sub",
    "to_dense",
    "topk_rows",
]
