"""Between points and voxels."""

from typing import Any

import mlx.core as mx
from lattice_contract import dialect

import mlx_lattice.ops as ops
from mlx_lattice.artifact.registry import artifact_lowering, lattice_lowering
from mlx_lattice.core import SparseTensor


@artifact_lowering(op=lattice_lowering(op=dialect.voxelize)(ops.voxelize))
def voxelize(
    points: mx.array, features: mx.array, batches: mx.array, count: mx.array, **attributes: Any
) -> SparseTensor:
    return ops.voxelize(points, features, batch_indices=batches, active_rows=count, **attributes)


@artifact_lowering(op=lattice_lowering(op=dialect.devoxelize)(ops.devoxelize))
def devoxelize(
    points: mx.array, voxels: SparseTensor, batches: mx.array, count: mx.array, **attributes: Any
) -> mx.array:
    return ops.devoxelize(
        points, voxels, batch_indices=batches, point_active_rows=count, **attributes
    )
