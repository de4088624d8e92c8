"""Ops on plain matrices."""

from typing import Any

import mlx.core as mx
from lattice_contract import dialect

import mlx_lattice.ops as ops
from mlx_lattice.artifact.registry import artifact_lowering, lattice_lowering
from mlx_lattice.artifact.weights import BoundWeight, fitted


@artifact_lowering(op=lattice_lowering(op=dialect.linear)(ops.linear_features))
def linear(x: mx.array, weight: BoundWeight, bias: mx.array | None = None) -> mx.array:
    return ops.linear_features(x, fitted(weight, x.shape[1]), bias)


@artifact_lowering(op=lattice_lowering(op=dialect.embedding_lookup)(ops.embedding_lookup))
def embedding_lookup(indices: mx.array, weight: mx.array) -> mx.array:
    return ops.embedding_lookup(indices, weight)


@artifact_lowering(op=lattice_lowering(op=dialect.elementwise)(ops.elementwise))
def elementwise(x: mx.array, *, kind: str) -> mx.array:
    return ops.elementwise(x, kind=kind)


@artifact_lowering(op=lattice_lowering(op=dialect.softmax)(ops.softmax))
def softmax(x: mx.array, *, axis: int) -> mx.array:
    return ops.softmax(x)


@artifact_lowering(op=lattice_lowering(op=dialect.activation)(ops.activation))
def activation(x: mx.array, **attributes: Any) -> mx.array:
    return ops.activation(x, **attributes)


@artifact_lowering(op=lattice_lowering(op=dialect.batch_norm)(ops.batch_norm_features))
def batch_norm(
    x: mx.array, scale: mx.array, bias: mx.array, mean: mx.array, var: mx.array, *, eps: float
) -> mx.array:
    return ops.batch_norm_features(x, scale, bias, mean, var, eps=eps)


@artifact_lowering(op=lattice_lowering(op=dialect.layer_norm)(ops.layer_norm_features))
def layer_norm(x: mx.array, scale: mx.array, bias: mx.array, *, eps: float) -> mx.array:
    return ops.layer_norm_features(x, scale, bias, eps=eps)


@artifact_lowering(op=lattice_lowering(op=dialect.rms_norm)(ops.rms_norm_features))
def rms_norm(x: mx.array, scale: mx.array, *, eps: float) -> mx.array:
    return ops.rms_norm_features(x, scale, eps=eps)
