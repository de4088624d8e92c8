"""Pooling and upsampling."""

from typing import Any

import mlx.core as mx
from lattice_contract import dialect

import mlx_lattice.ops as ops
from mlx_lattice.artifact.registry import artifact_lowering, lattice_lowering
from mlx_lattice.core import SparseTensor


@artifact_lowering(op=lattice_lowering(op=dialect.pool3d)(ops.pool3d))
def pool3d(x: SparseTensor, *, convention: str, **attributes: Any) -> SparseTensor:
    return ops.pool3d(x, convention=convention, **attributes)


@artifact_lowering(op=lattice_lowering(op=dialect.pool_transpose3d)(ops.pool_transpose3d))
def pool_transpose3d(
    x: SparseTensor, target: SparseTensor | None = None, **attributes: Any
) -> SparseTensor:
    return ops.pool_transpose3d(x, target, **attributes)


@artifact_lowering(op=lattice_lowering(op=dialect.trilinear_upsample3d)(ops.trilinear_upsample3d))
def trilinear_upsample3d(
    x: SparseTensor, target: SparseTensor | None = None, **attributes: Any
) -> SparseTensor:
    return ops.trilinear_upsample3d(x, target, **attributes)


@artifact_lowering(op=lattice_lowering(op=dialect.global_pool)(ops.global_pool))
def global_pool(x: SparseTensor, *, mode: str, batch_size: int) -> mx.array:
    occupied = max(x.coordinates.batch_range[1], 0)
    return ops.global_pool(x, mode=mode, batch_size=occupied if batch_size < 0 else batch_size)
