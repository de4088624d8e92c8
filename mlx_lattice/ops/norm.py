"""Normalization of a tensor or a plain matrix. Statistics are float32, with divisor N."""

from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from .. import kernels
from ..core.records import Normalization, Opaque, Value, current_listener, emit, recording
from ..core.tensor import SparseTensor, sparse, value_of
from ..core.types import ArrayLike, as_floats, integer, per_channel, positive
from ..extend import (
    Coordinates,
    RowMap,
    affine,
    join_rows,
    map_rows,
    moments,
    primitive,
    segment_mean,
    values_of,
)
from . import feature

type Rows = SparseTensor | mx.array


def _parameter(value: ArrayLike | None, default: float, channels: int, name: str) -> mx.array:
    return (
        kernels.constant(channels, default) if value is None else per_channel(value, channels, name)
    )


def rides_along(residual: Any, out: Coordinates | None, channels: int, dtype: mx.Dtype) -> bool:
    """Whether a residual can be added in the pass that stores a result, with no join or cast."""
    if residual is None:
        return True
    if out is not None and sparse(residual, "residual").coordinates is not out:
        return False
    return bool((residual.shape[1], residual.dtype) == (channels, dtype))


def _checked_residual(x: Rows, residual: Any) -> Any:
    if residual is None or isinstance(x, SparseTensor):
        return residual
    if (matrix := as_floats(residual, "residual")).shape != x.shape:
        raise ValueError(f"residual must have the shape of x, {x.shape}, got {matrix.shape}")
    return matrix


def _then_add(x: Any, residual: Any, relu: bool, normalize: Any) -> Any:
    """``normalize(values, residual values, relu)``, with a join after it where one is needed."""
    values, residual = values_of(x), _checked_residual(x, residual)
    out = x.coordinates if isinstance(x, SparseTensor) else None
    if not rides_along(residual, out, values.shape[1], values.dtype):
        with recording(None):
            y = map_rows(x, lambda values: normalize(values, None, False)) + residual
            return feature.relu(y) if relu else y
    result = normalize(values, None if residual is None else values_of(residual), bool(relu))
    if out is None:
        return result
    return x.with_values(result) if residual is None else x.moved_to(out, result, residual)


class StoredNorm(NamedTuple):
    """Batch normalization by statistics that are given."""

    scale: ArrayLike | None
    bias: ArrayLike | None
    mean: ArrayLike
    var: ArrayLike
    eps: float

    def epilogue(self, channels: int, residual: Rows | None, relu: bool) -> kernels.Epilogue:
        return kernels.Epilogue(
            mean=per_channel(self.mean, channels, "mean"),
            var=per_channel(self.var, channels, "var"),
            scale=_parameter(self.scale, 1.0, channels, "weight"),
            shift=_parameter(self.bias, 0.0, channels, "bias"),
            residual=None if residual is None else values_of(residual),
            eps=positive(self.eps, "eps"),
            relu=bool(relu),
        )

    def __call__[T: (SparseTensor, mx.array)](
        self, x: T, residual: T | None = None, relu: bool = False, name: str = "batch_norm"
    ) -> T:
        def normalize(values: mx.array, skip: mx.array | None, relu: bool) -> mx.array:
            return kernels.finish(values, self.epilogue(values.shape[1], skip, relu))

        y: T = _then_add(x, residual, relu, normalize)
        if current_listener():
            skip = None if residual is None else value_of(residual)
            emit(
                Normalization(
                    name, value_of(y), value_of(x), "batch_norm", self.eps, *self[:4], skip, relu
                )
            )
        return y


def training_norm[T: (SparseTensor, mx.array)](
    x: T,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    eps: float,
    residual: T | None,
    relu: bool,
    running: kernels.Running | None = None,
) -> tuple[T, list[mx.array]]:
    """``batch_norm`` by the rows' own statistics, and the running ones moved towards them."""
    moved: list[mx.array] = []

    def normalize(values: mx.array, skip: mx.array | None, relu: bool) -> mx.array:
        channels = values.shape[1]
        scale = _parameter(weight, 1.0, channels, "weight")
        shift = _parameter(bias, 0.0, channels, "bias")
        before = running or kernels.Running(scale, shift, 0.0)  # any vectors will do
        y, _, *moved[:] = kernels.normalize(
            values, scale, shift, skip, before, positive(eps, "eps"), relu
        )
        return y

    y: T = _then_add(x, residual, relu, normalize)
    if current_listener():
        arrays = tuple(array for array in (weight, bias) if isinstance(array, mx.array))
        emit(
            Opaque("batch_norm", value_of(y), arrays, lacking="norm by its input's own statistics")
        )
    return y, moved


def batch_norm[T: (SparseTensor, mx.array)](
    x: T,
    *,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    eps: float = 1e-5,
    residual: T | None = None,
    relu: bool = False,
) -> T:
    """``(x - mean) / sqrt(var + eps) * weight + bias``; absent statistics are the rows' own.

    ``residual`` is then added and ``relu`` applied, in the same pass over the features.

    Args:
        x: A sparse tensor or a matrix, of C channels.
        weight: ``(C,)``; 1 by default.
        bias: ``(C,)``, added last.
        mean: ``(C,)``.
        var: ``(C,)``.
        eps: Keeps the divisor from 0.
        residual: Rows like the result's, to add to it.
        relu: Whether ReLU comes last.
    """
    if mean is None and var is None:
        return training_norm(x, weight, bias, eps, residual, relu)[0]
    if mean is None or var is None:
        own = moments(values_of(x))
        mean, var = own[0] if mean is None else mean, own[1] if var is None else var
    return StoredNorm(weight, bias, mean, var, eps)(x, residual, relu)


def batch_norm_features(
    x: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    *,
    eps: float = 1e-5,
) -> mx.array:
    """``(x - mean) / sqrt(var + eps) * scale + bias`` for each row of a matrix.

    Args:
        x: An ``(N, C)`` matrix.
        scale: ``(C,)``.
        bias: ``(C,)``, added last.
        mean: ``(C,)``.
        var: ``(C,)``.
        eps: Keeps the divisor from 0.
    """
    return StoredNorm(scale, bias, mean, var, eps)(as_floats(x, "x"), name="batch_norm_features")


def _scaled(unit: mx.array, scale: ArrayLike | None, bias: ArrayLike | None) -> mx.array:
    channels = unit.shape[1]
    gain, shift = (
        _parameter(scale, 1.0, channels, "weight"),
        _parameter(bias, 0.0, channels, "bias"),
    )
    return affine(unit, scale=gain, shift=shift)


def _row_norm(
    name: str, op: Any, x: mx.array, scale: ArrayLike | None, bias: ArrayLike | None, eps: float
) -> mx.array:
    gain, shift = (
        None if vector is None else per_channel(vector, x.shape[1], role)
        for vector, role in ((scale, "weight"), (bias, "bias"))
    )
    y = kernels.row_norm(x, gain, shift, positive(eps, "eps"), op == "layer_norm")
    emit(Normalization(name, Value(y), Value(x), op, eps, scale, bias))
    return y


def layer_norm_features(
    x: ArrayLike, scale: ArrayLike | None, bias: ArrayLike | None, *, eps: float = 1e-5
) -> mx.array:
    """Each row of a matrix to mean 0 and variance 1, then ``* scale + bias``.

    Args:
        x: An ``(N, C)`` matrix.
        scale: ``(C,)``.
        bias: ``(C,)``, added last.
        eps: Keeps the divisor from 0.
    """
    return _row_norm("layer_norm_features", "layer_norm", as_floats(x, "x"), scale, bias, eps)


def rms_norm_features(x: ArrayLike, scale: ArrayLike | None, *, eps: float = 1e-5) -> mx.array:
    """``x / sqrt(mean(x ** 2) + eps) * scale`` for each row of a matrix.

    Args:
        x: An ``(N, C)`` matrix.
        scale: ``(C,)``.
        eps: Keeps the divisor from 0.
    """
    return _row_norm("rms_norm_features", "rms_norm", as_floats(x, "x"), scale, None, eps)


def layer_norm[T: (SparseTensor, mx.array)](
    x: T, *, weight: ArrayLike | None = None, bias: ArrayLike | None = None, eps: float = 1e-5
) -> T:
    """Each row to mean 0 and variance 1, then ``* weight + bias``, which are ``(C,)``.

    Args:
        x: A sparse tensor or a matrix, of C channels.
        weight: ``(C,)``; 1 by default.
        bias: ``(C,)``, added last.
        eps: Keeps the divisor from 0.
    """
    return map_rows(x, lambda v: _row_norm("layer_norm", "layer_norm", v, weight, bias, eps))


def rms_norm[T: (SparseTensor, mx.array)](
    x: T, *, weight: ArrayLike | None = None, eps: float = 1e-5
) -> T:
    """``x / sqrt(mean(x ** 2) + eps) * weight`` for each row; ``weight`` is ``(C,)``.

    Args:
        x: A sparse tensor or a matrix, of C channels.
        weight: ``(C,)``; 1 by default.
        eps: Keeps the divisor from 0.
    """
    return map_rows(x, lambda v: _row_norm("rms_norm", "rms_norm", v, weight, None, eps))


def _sample_norm[T: (SparseTensor, mx.array)](
    x: T, groups: int, weight: ArrayLike | None, bias: ArrayLike | None, eps: float
) -> T:
    values = values_of(x)
    rows, channels = values.shape
    if channels % groups:
        raise ValueError(f"num_groups ({groups}) must divide the channels ({channels})")
    if isinstance(x, SparseTensor):
        batches = x.coordinates.batches(x.coordinates.batch_size())
    else:
        batches = RowMap(np.zeros(rows, np.int32), 1)

    def mean(v: mx.array) -> mx.array:
        by_channel = segment_mean(v, batches.readers)
        by_group = by_channel.reshape(batches.sources, groups, channels // groups).mean(axis=2)
        return mx.repeat(by_group, channels // groups, axis=1)

    wide = values.astype(mx.float32)
    centred = join_rows(wide, mean(wide), "sub", (None, batches))
    inverse = mx.rsqrt(mean(centred * centred) + positive(eps, "eps"))
    unit = join_rows(centred, inverse, "mul", (None, batches))
    return map_rows(x, lambda _: _scaled(unit, weight, bias).astype(values.dtype))


@primitive
def group_norm[T: (SparseTensor, mx.array)](
    x: T,
    num_groups: int,
    *,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> T:
    """Normalize over each sample's rows and each run of channels. A matrix is one sample.

    Args:
        x: A sparse tensor or a matrix, of C channels.
        num_groups: Into how many runs the channels are cut.
        weight: ``(C,)``; 1 by default.
        bias: ``(C,)``, added last.
        eps: Keeps the divisor from 0.
    """
    return _sample_norm(x, integer(num_groups, "num_groups", 1), weight, bias, eps)


@primitive
def instance_norm[T: (SparseTensor, mx.array)](
    x: T, *, weight: ArrayLike | None = None, bias: ArrayLike | None = None, eps: float = 1e-5
) -> T:
    """Normalize each channel over each sample's rows. A matrix is one sample.

    Args:
        x: A sparse tensor or a matrix, of C channels.
        weight: ``(C,)``; 1 by default.
        bias: ``(C,)``, added last.
        eps: Keeps the divisor from 0.
    """
    return _sample_norm(x, max(values_of(x).shape[1], 1), weight, bias, eps)
