"""Normalisation. Statistics are float32 with divisor N, and padding takes no part in them."""

import mlx.core as mx

from .. import kernels
from ..core.observe import observed
from ..core.tensor import SparseTensor, sparse, sparse_binary
from ..core.types import ArrayLike, as_floats, integer, per_channel, positive
from . import feature


def _parameter(value: ArrayLike | None, default: float, channels: int, name: str) -> mx.array:
    return (
        kernels.constant(channels, default) if value is None else per_channel(value, channels, name)
    )


def norm_epilogue(
    channels: int,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    mean: ArrayLike,
    var: ArrayLike,
    eps: float,
    residual: mx.array | None = None,
    relu: bool = False,
) -> kernels.Epilogue:
    """Batch normalisation by stored statistics, as what follows a product."""
    return kernels.Epilogue(
        mean=per_channel(mean, channels, "mean"),
        var=per_channel(var, channels, "var"),
        scale=_parameter(scale, 1.0, channels, "scale"),
        shift=_parameter(bias, 0.0, channels, "bias"),
        residual=residual,
        eps=positive(eps, "eps"),
        relu=bool(relu),
    )


def stored_norm(
    x: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    *,
    eps: float,
    residual: mx.array | None = None,
    relu: bool = False,
) -> mx.array:
    """Batch normalisation of a matrix by a given scale, bias, mean and variance."""
    x = as_floats(x, "x")
    return kernels.finish(x, norm_epilogue(x.shape[1], scale, bias, mean, var, eps, residual, relu))


def batch_norm_with_statistics(
    x: SparseTensor,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    statistics: tuple[ArrayLike | None, ArrayLike | None],
    eps: float,
    residual: SparseTensor | None,
    relu: bool,
    running: kernels.Running | None = None,
) -> tuple[SparseTensor, mx.array, mx.array]:
    """``batch_norm``, and the ``running`` statistics moved towards those that it used."""
    values, channels, eps = as_floats(sparse(x)._values), x.channels, positive(eps, "eps")
    if residual is not None and not (
        x.same_coords(sparse(residual, "residual"))
        and (x.shape, x.dtype) == (residual.shape, residual.dtype)
    ):
        y, mean, var = batch_norm_with_statistics(
            x, weight, bias, statistics, eps, None, False, running
        )
        y = sparse_binary(y, residual, "add")
        return feature.relu(y) if relu else y, mean, var
    scale = _parameter(weight, 1.0, channels, "weight")
    shift = _parameter(bias, 0.0, channels, "bias")
    skip = None if residual is None else residual._values
    if statistics[0] is None and statistics[1] is None:
        zeros = kernels.constant(channels, 0.0)
        running = running or kernels.Running(zeros, zeros, 0.0)
        feats, _, mean, var = kernels.normalize(
            values, scale, shift, skip, running, eps, bool(relu)
        )
    else:
        mean, var = (
            kernels.moments(values)[i] if given is None else per_channel(given, channels, name)
            for i, (given, name) in enumerate(zip(statistics, ("mean", "var")))
        )
        feats = stored_norm(values, scale, shift, mean, var, eps=eps, residual=skip, relu=relu)
        mean, var = kernels.moved(running, mean, var) if running else (mean, var)
    return x._with(feats) if residual is None else x._moved(x._sites, feats, residual), mean, var


@observed
def batch_norm(
    x: SparseTensor,
    *,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    eps: float = 1e-5,
    residual: SparseTensor | None = None,
    relu: bool = False,
) -> SparseTensor:
    """``(x - mean) / sqrt(var + eps) * weight + bias``; absent statistics are the rows' own.

    ``residual`` is then added and ``relu`` applied, in the same pass over the features.
    """
    return batch_norm_with_statistics(x, weight, bias, (mean, var), eps, residual, relu)[0]


@observed
def batch_norm_features(
    x: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    *,
    eps: float = 1e-5,
) -> mx.array:
    """``batch_norm`` on a matrix, with stored statistics."""
    return stored_norm(x, scale, bias, mean, var, eps=eps)


def _scaled(
    unit: mx.array, scale: ArrayLike | None, bias: ArrayLike | None, like: mx.array
) -> mx.array:
    channels = like.shape[1]
    gain = _parameter(scale, 1.0, channels, "weight")
    shift = _parameter(bias, 0.0, channels, "bias")
    return kernels.affine(unit, scale=gain, shift=shift).astype(like.dtype)


def _unit_rows(x: mx.array, eps: float) -> mx.array:
    return x * mx.rsqrt((x * x).mean(axis=1, keepdims=True) + positive(eps, "eps"))


@observed
def layer_norm_features(
    x: ArrayLike, scale: ArrayLike | None, bias: ArrayLike | None, *, eps: float = 1e-5
) -> mx.array:
    """Each row of a matrix to mean 0 and variance 1, then ``* scale + bias``."""
    x = as_floats(x, "x")
    wide = x.astype(mx.float32)
    return _scaled(_unit_rows(wide - wide.mean(axis=1, keepdims=True), eps), scale, bias, x)


@observed
def rms_norm_features(x: ArrayLike, scale: ArrayLike | None, *, eps: float = 1e-5) -> mx.array:
    """``x / sqrt(mean(x ** 2) + eps) * scale`` for each row of a matrix."""
    x = as_floats(x, "x")
    return _scaled(_unit_rows(x.astype(mx.float32), eps), scale, None, x)


@observed
def layer_norm(
    x: SparseTensor,
    *,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> SparseTensor:
    """``layer_norm_features`` on the features."""
    return sparse(x)._with(layer_norm_features(x._values, weight, bias, eps=eps))


@observed
def rms_norm(
    x: SparseTensor, *, weight: ArrayLike | None = None, eps: float = 1e-5
) -> SparseTensor:
    """``rms_norm_features`` on the features."""
    return sparse(x)._with(rms_norm_features(x._values, weight, eps=eps))


@observed
def group_norm(
    x: SparseTensor,
    num_groups: int,
    *,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> SparseTensor:
    """Normalise over each sample's rows and each group of consecutive channels."""
    values, groups = as_floats(sparse(x)._values), integer(num_groups, "num_groups", 1)
    if x.channels % groups:
        raise ValueError(f"num_groups ({groups}) must divide the channels ({x.channels})")
    size, width = x._sites.batch_size(), x.channels // groups
    batches = x._sites.batches(size)

    def mean(v: mx.array) -> mx.array:
        by_group = (
            kernels.segment_mean(v, batches.readers).reshape(size, groups, width).mean(axis=2)
        )
        return mx.repeat(by_group, width, axis=1)

    wide = values.astype(mx.float32)
    centred = kernels.join_rows(wide, mean(wide), "sub", (None, batches))
    inverse = mx.rsqrt(mean(centred * centred) + positive(eps, "eps"))
    unit = kernels.join_rows(centred, inverse, "mul", (None, batches))
    return x._with(_scaled(unit, weight, bias, values))


@observed
def instance_norm(
    x: SparseTensor,
    *,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> SparseTensor:
    """Normalise each channel over each sample's rows."""
    return group_norm(x, max(sparse(x).channels, 1), weight=weight, bias=bias, eps=eps)
