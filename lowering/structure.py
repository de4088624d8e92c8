"""Weights, the sparse value itself, and joins."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from lattice_contract import Packing, dialect

import mlx_lattice.ops as ops
from mlx_lattice.artifact.arguments import physical_coords
from mlx_lattice.artifact.registry import artifact_lowering, lattice_lowering
from mlx_lattice.artifact.weights import BoundWeight, bind
from mlx_lattice.core import SparseTensor
from mlx_lattice.core.types import Triple, active, host_coords


@artifact_lowering(op=dialect.weight)
def weight(
    *, storage_key: str, layout: str, packing: Packing, weights: Mapping[str, mx.array]
) -> BoundWeight:
    return bind(weights, storage_key, packing)


@artifact_lowering(op=dialect.sparse_make)
def make(
    coords: mx.array, features: mx.array, count: mx.array, *, stride: Triple, coord_order: str
) -> SparseTensor:
    rows = host_coords(coords)
    if stride != (1, 1, 1):
        logical, rest = np.divmod(rows, np.array((1, *stride), rows.dtype))
        if (off_grid := rest[: active(count, len(rows))].any(axis=1)).any():
            raise ValueError(
                f"physical coordinate {tuple(rows[np.argmax(off_grid)].tolist())} is not "
                f"divisible by the stride {stride}; pass logical coordinates as a SparseTensor "
                "with that stride"
            )
        rows = logical
    x = SparseTensor(rows, features, stride, active_rows=count)
    x.coordinates.index  # noqa: B018  (finds repeated coordinates)
    return x


@artifact_lowering(op=dialect.sparse_decompose)
def decompose(x: SparseTensor) -> tuple[mx.array, mx.array, mx.array]:
    return physical_coords(x.coordinates), x.feats, x.active_rows


@artifact_lowering(op=lattice_lowering(op=dialect.sparse_with_features)(ops.replace_feature))
def with_features(x: SparseTensor, features: mx.array) -> SparseTensor:
    return ops.replace_feature(x, features)


@artifact_lowering(op=lattice_lowering(op=dialect.sparse_reindex)(ops.reindex_sparse))
def reindex(x: SparseTensor, target: SparseTensor, *, fill: float) -> SparseTensor:
    return ops.reindex_sparse(x, target, fill=fill)


@artifact_lowering(op=lattice_lowering(op=dialect.sparse_binary)(ops.sparse_binary))
def binary(lhs: SparseTensor, rhs: SparseTensor, **attributes: Any) -> SparseTensor:
    return ops.sparse_binary(lhs, rhs, **attributes)


@artifact_lowering(op=lattice_lowering(op=dialect.sparse_cat)(ops.sparse_cat_aligned))
def cat(lhs: SparseTensor, rhs: SparseTensor, *, join: str) -> SparseTensor:
    return ops.sparse_cat_aligned(lhs, rhs, join=join)
