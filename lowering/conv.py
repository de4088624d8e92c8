"""The ten convolutions."""

from typing import Any

from lattice_contract import dialect

import mlx_lattice.ops as ops
from mlx_lattice.artifact.registry import artifact_lowering, lattice_lowering
from mlx_lattice.artifact.weights import BoundWeight, fitted
from mlx_lattice.core import SparseTensor


def _convolve(
    op: Any, x: SparseTensor, weight: BoundWeight, bias: Any, **attributes: Any
) -> SparseTensor:
    del attributes["accumulation"]  # sums are always float32
    y: SparseTensor = op(
        x, fitted(weight, x.channels, attributes["kernel_size"]), bias, **attributes
    )
    return y


@artifact_lowering(op=lattice_lowering(op=dialect.conv3d)(ops.conv3d))
def conv3d(
    x: SparseTensor, weight: BoundWeight, bias: Any = None, *, convention: str, **attributes: Any
) -> SparseTensor:
    return _convolve(ops.conv3d, x, weight, bias, convention=convention, **attributes)


@artifact_lowering(op=lattice_lowering(op=dialect.subm_conv3d)(ops.subm_conv3d))
def subm_conv3d(
    x: SparseTensor, weight: BoundWeight, bias: Any = None, **attributes: Any
) -> SparseTensor:
    return _convolve(ops.subm_conv3d, x, weight, bias, **attributes)


@artifact_lowering(
    op=lattice_lowering(op=dialect.normalized_subm_conv3d)(ops.normalized_subm_conv3d)
)
def normalized_subm_conv3d(
    x: SparseTensor, weight: BoundWeight, bias: Any = None, **attributes: Any
) -> SparseTensor:
    return _convolve(ops.normalized_subm_conv3d, x, weight, bias, **attributes)


@artifact_lowering(op=lattice_lowering(op=dialect.conv_transpose3d)(ops.conv_transpose3d))
def conv_transpose3d(
    x: SparseTensor, weight: BoundWeight, bias: Any = None, **attributes: Any
) -> SparseTensor:
    return _convolve(ops.conv_transpose3d, x, weight, bias, **attributes)


@artifact_lowering(
    op=lattice_lowering(op=dialect.normalized_conv_transpose3d)(ops.normalized_conv_transpose3d)
)
def normalized_conv_transpose3d(
    x: SparseTensor, weight: BoundWeight, bias: Any = None, **attributes: Any
) -> SparseTensor:
    return _convolve(ops.normalized_conv_transpose3d, x, weight, bias, **attributes)


@artifact_lowering(
    op=lattice_lowering(op=dialect.generative_conv_transpose3d)(ops.generative_conv_transpose3d)
)
def generative_conv_transpose3d(
    x: SparseTensor, weight: BoundWeight, bias: Any = None, **attributes: Any
) -> SparseTensor:
    return _convolve(ops.generative_conv_transpose3d, x, weight, bias, **attributes)


@artifact_lowering(
    op=lattice_lowering(op=dialect.normalized_generative_conv_transpose3d)(
        ops.normalized_generative_conv_transpose3d
    )
)
def normalized_generative_conv_transpose3d(
    x: SparseTensor, weight: BoundWeight, bias: Any = None, **attributes: Any
) -> SparseTensor:
    return _convolve(ops.normalized_generative_conv_transpose3d, x, weight, bias, **attributes)


@artifact_lowering(op=dialect.target_conv3d)
def target_conv3d(
    x: SparseTensor,
    target: SparseTensor,
    weight: BoundWeight,
    bias: Any = None,
    *,
    convention: str,
    **attributes: Any,
) -> SparseTensor:
    return _convolve(
        ops.conv3d, x, weight, bias, coordinates=target, convention=convention, **attributes
    )


@artifact_lowering(op=dialect.target_conv_transpose3d)
def target_conv_transpose3d(
    x: SparseTensor, target: SparseTensor, weight: BoundWeight, bias: Any = None, **attributes: Any
) -> SparseTensor:
    return _convolve(ops.conv_transpose3d, x, weight, bias, coordinates=target, **attributes)


@artifact_lowering(op=dialect.target_normalized_conv_transpose3d)
def target_normalized_conv_transpose3d(
    x: SparseTensor, target: SparseTensor, weight: BoundWeight, bias: Any = None, **attributes: Any
) -> SparseTensor:
    return _convolve(
        ops.normalized_conv_transpose3d, x, weight, bias, coordinates=target, **attributes
    )
