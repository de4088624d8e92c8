"""Per-channel sums and maps: batch normalization in two launches each way, and the epilogue."""

import math
from collections.abc import Mapping
from functools import lru_cache

import mlx.core as mx

from ...operands import AdamLaw, Epilogue, Running
from ..norm import Normalized, ThreeArrays
from .launch import UNUSED_FLOATS, Grid, blocks, float_bits, launch, per_four

_GIVEN_CENTRES, _TYPICAL_CENTRE, _MEAN_CENTRE = range(3)  # as in channel_sums.metal
_DOWN = 32  # as in channels.h


def bound_epilogue(
    epilogue: Epilogue, like: mx.array, fused: bool = True
) -> tuple[dict[str, mx.array], dict[str, int]]:
    """The inputs and sizes that epilogue.h expects. ``like`` has the type of the result."""
    bias, mean, var, scale, shift, residual, eps, relu = epilogue
    inputs = {"bias": UNUSED_FLOATS if bias is None else bias}
    if not fused:
        return inputs, {"steps": bias is not None}
    for name, vector in (("mean", mean), ("var", var), ("scale", scale), ("shift", shift)):
        inputs[name] = UNUSED_FLOATS if vector is None else vector
    inputs["residual"] = like if residual is None else residual
    steps = (bias is not None) + 2 * (mean is not None) + 4 * (residual is not None) + 8 * relu
    return inputs, {"steps": steps, "eps": float_bits(eps)}


def finish(x: mx.array, epilogue: Epilogue) -> mx.array:
    inputs, sizes = bound_epilogue(epilogue, x)
    inputs["x"], sizes["channels"] = x, x.shape[1]
    outputs, shape = {"out": (x.shape, x.dtype)}, per_four(*x.shape)
    return launch("finish", x.dtype, inputs, sizes, outputs, shape, constants=(("FUSED", 1),))[0]


def affine(x: mx.array, coefficients: mx.array, residual: mx.array | None, relu: bool) -> mx.array:
    inputs = {"x": x, "residual": x if residual is None else residual, "coefficients": coefficients}
    sizes = {"channels": x.shape[1], "has_residual": residual is not None, "relu": relu}
    outputs = {"out": (x.shape, x.dtype)}
    return launch("affine", x.dtype, inputs, sizes, outputs, per_four(*x.shape))[0]


@lru_cache(maxsize=32)
def _strips(rows: int, channels: int) -> tuple[Mapping[str, int], tuple[Grid, Grid]]:
    """The sizes and launch shape that ``strip_of`` in channels.h expects."""
    columns = blocks(channels, 32)
    across = blocks(channels, 4 * max(columns, 1))
    parts = min(blocks(math.isqrt(rows), 2), blocks(rows, 2 * _DOWN))
    sizes = {"rows": rows, "channels": channels, "parts": parts, "across": across}
    return sizes, ((across * columns, _DOWN * parts, 1), (across, _DOWN, 1))


def _sums_by_part(
    a: mx.array, b: mx.array, gate: mx.array | None, centres: mx.array, centring: int
) -> mx.array:
    strips, shape = _strips(*a.shape)
    sizes = {**strips, "centring": centring, "gated": gate is not None}
    inputs = {"a": a, "b": b, "y": a if gate is None else gate, "centres": centres}
    outputs = {"out": ((sizes["parts"], 2, a.shape[1]), mx.float32)}
    return launch("channel_sums", a.dtype, inputs, sizes, outputs, shape)[0]


def channel_sums(a: mx.array, b: mx.array, centres: mx.array) -> mx.array:
    return _sums_by_part(a, b, None, centres, _GIVEN_CENTRES).sum(axis=0)


def normalize(
    x: mx.array,
    scale: mx.array,
    shift: mx.array,
    residual: mx.array | None,
    running: Running,
    eps: float,
    relu: bool,
) -> Normalized:
    inputs = {
        "x": x,
        "partial": _sums_by_part(x, x, None, UNUSED_FLOATS, _TYPICAL_CENTRE),
        "scale": scale,
        "shift": shift,
        "residual": x if residual is None else residual,
        "running_mean": running.mean,
        "running_var": running.var,
    }
    strips, shape = _strips(*x.shape)
    sizes = {**strips, "steps": (residual is not None) + 2 * relu}
    sizes.update(eps=float_bits(eps), momentum=float_bits(running.momentum))
    vector = scale.shape, mx.float32
    outputs = {
        "out": (x.shape, x.dtype),
        "moments": ((2, x.shape[1]), mx.float32),
        "moved_mean": vector,
        "moved_var": vector,
    }
    y, moments, mean, var = launch("normalize", x.dtype, inputs, sizes, outputs, shape)
    return y, moments, mean, var


def normalize_gradient(
    x: mx.array,
    scale: mx.array,
    moments: mx.array,
    grad: mx.array,
    gate: mx.array | None,
    eps: float,
) -> ThreeArrays:
    inputs = {
        "x": x,
        "grad": grad,
        "y": x if gate is None else gate,
        "partial": _sums_by_part(grad, x, gate, moments, _MEAN_CENTRE),
        "scale": scale,
        "moments": moments,
    }
    strips, shape = _strips(*x.shape)
    sizes = {**strips, "gated": gate is not None, "eps": float_bits(eps)}
    vector = scale.shape, mx.float32
    outputs = {"by_x": (x.shape, x.dtype), "by_scale": vector, "by_shift": vector}
    by_x, by_scale, by_shift = launch("normalize_gradient", x.dtype, inputs, sizes, outputs, shape)
    return by_x, by_scale, by_shift


def adam_step(
    values: mx.array,
    grad: mx.array,
    mean: mx.array,
    square: mx.array,
    rates: mx.array,
    law: AdamLaw,
) -> ThreeArrays:
    inputs = {"values": values, "grad": grad, "mean": mean, "square": square, "rates": rates}
    numbers = (*law, 1 - law.first_decay, 1 - law.second_decay)
    names = (*law._fields, "first_gain", "second_gain")
    sizes = {f"{name}_bits": float_bits(number) for name, number in zip(names, numbers)}
    outputs = dict.fromkeys(("out", "new_mean", "new_square"), (values.shape, mx.float32))
    values, mean, square = launch(
        "adam_step", mx.float32, inputs, sizes, outputs, ((values.size, 1, 1), (256, 1, 1))
    )
    return values, mean, square
