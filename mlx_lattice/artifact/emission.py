"""For each kind of record, the dialect ops that it becomes."""

from functools import singledispatch
from typing import Any

import mlx.core as mx
import numpy as np
from lattice_contract import SSAValue

from ..core import records
from ..core.points import float_triple
from ..core.quantized import QuantizedWeight, weight_by_tap
from ..core.records import Form, Record, Value
from ..core.types import as_array
from .conventions import lists_the_same_rows, padding_under
from .plan import require
from .tracing import Tracer, type_of

_ORIGIN_SLACK = 2.0**-10  # of a voxel
_RELU = {"kind": "relu", "approximate": "none", "alpha": 0.01, "beta": 1, "threshold": 20}


@singledispatch
def write(record: Record, tracer: Tracer) -> None:
    """Add one record's ops. What the dialect cannot express is a ValueError."""
    lacking = record.lacking if isinstance(record, records.Opaque) else None
    raise ValueError(f"the lattice dialect has no {lacking or record.name}")


def _window(form: Form, convention: str) -> dict[str, Any]:
    spec, padding = form.spec, padding_under(form, convention)
    require(form.extent is None, "the dialect has no layer with an extent")
    require(padding is not None, f"the dialect cannot express this window of {form.convention!r}")
    return {
        "kernel_size": spec.size,
        "stride": spec.stride,
        "padding": padding,
        "dilation": spec.dilation,
    }


def _floor_rows(record: records.Convolution, tracer: Tracer) -> SSAValue:
    """The rows of ``convention='lattice'``, which a pooling that tiles has under either reading."""
    source, stride = tracer.sparse(record.source), record.form.spec.stride
    if max(stride) == 1:
        return source
    window = {"kernel_size": stride, "stride": stride, "padding": (0, 0, 0), "dilation": (1, 1, 1)}
    rows: SSAValue = tracer.writer.emit(
        "pool3d", input=source, mode="sum", result_type=type_of(record.source), **window
    )
    return rows


@write.register
def _convolution(record: records.Convolution, tracer: Tracer) -> None:
    form, groups, source = record.form, record.groups, record.source.array
    outputs, normalized = record.result.array.shape[1], record.eps is not None
    require(
        groups == 1 or not isinstance(record.weight, QuantizedWeight),
        "the dialect has no packed grouped convolution",
    )

    def canonical(weight: mx.array) -> mx.array:
        by_tap = weight_by_tap(weight)
        if groups > 1:  # as a dense weight with zeros between the groups
            own = mx.repeat(mx.eye(groups, dtype=mx.bool_), outputs // groups, axis=0)
            by_tap = mx.where(own[:, None, :, None], by_tap[:, :, None], 0)
        return by_tap.reshape(outputs, *form.spec.size, source.shape[1])

    kind, target = form.kind, tracer.rows_of(record.result) if record.targeted else None
    if kind == "forward" and target is None and not lists_the_same_rows(form, tracer.convention):
        target = _floor_rows(record, tracer)
    if target is not None:
        require(form.upsamples or not normalized, "the dialect has no normalized op onto a target")
        kind = "transposed" if form.upsamples else "forward"
    elif kind == "transposed" and tracer.convention == "torch":
        # Under that reading a transposed op returns to earlier rows; a generative one does not.
        plain = not any(form.spec.padding) and max(form.spec.dilation) == 1
        kind = "generative" if plain else kind
    op = {
        "forward": "conv3d",
        "submanifold": "subm_conv3d",
        "transposed": "conv_transpose3d",
        "generative": "generative_conv_transpose3d",
    }[kind]
    tracer.emit(
        "target_" * (target is not None) + "normalized_" * normalized + op,
        record.result,
        input=tracer.sparse(record.source),
        target=target,
        weight=tracer.weight(record.weight, "conv3d", source.dtype, canonical),
        bias=tracer.weight(record.bias, "bias"),
        eps=record.eps,
        **_window(form._replace(kind=kind), tracer.convention),
    )


@write.register
def _pooling(record: records.Pooling, tracer: Tracer) -> None:
    form = record.form
    require(
        lists_the_same_rows(form, tracer.convention),
        "one graph cannot hold both this pooling of convention='lattice' and a layer of 'torch'",
    )
    ops = {
        "forward": "pool3d",
        "transposed": "pool_transpose3d",
        "trilinear": "trilinear_upsample3d",
    }
    tracer.emit(
        ops[form.kind],
        record.result,
        input=tracer.sparse(record.source),
        target=tracer.rows_of(record.result) if record.targeted else None,
        mode=record.mode,
        **_window(form, tracer.convention),
    )


@write.register
def _global_pooling(record: records.GlobalPooling, tracer: Tracer) -> None:
    size, rows = record.batch_size, record.source.coordinates
    if size is None and rows is not None:
        require(
            record.result.array.shape[0] <= rows.batch_size(),
            "a program's global pooling ends with the last batch that has a row, but the example "
            "has empty batches after it; pass batch_size to ops.global_pool to keep them",
        )
    source, size = tracer.sparse(record.source), -1 if size is None else size
    tracer.emit("global_pool", record.result, input=source, mode=record.mode, batch_size=size)


@write.register
def _join(record: records.Join, tracer: Tracer) -> None:
    op = record.op
    require(op not in ("div", "and", "or", "shl", "shr"), f"the dialect has no sparse {op}")
    tracer.emit(
        "sparse.cat" if op == "cat" else "sparse.binary",
        record.result,
        lhs=tracer.sparse(record.lhs),
        rhs=tracer.sparse(record.rhs),
        op=op,
        join=record.join,
        lhs_fill=record.fills[0],
        rhs_fill=record.fills[1],
    )


@write.register
def _reindexing(record: records.Reindexing, tracer: Tracer) -> None:
    source, target = tracer.sparse(record.source), tracer.rows_of(record.result)
    tracer.emit("sparse.reindex", record.result, input=source, target=target, fill=record.fill)


def _grid(
    record: records.Voxelization | records.Devoxelization, op: str, count: str, tracer: Tracer
) -> dict[str, Any]:
    require(
        isinstance(record.batch_indices, mx.array) and isinstance(record.count, mx.array),
        f"the dialect's {op} needs batch_indices and {count} as inputs of the model",
    )
    size, origin = (
        float_triple(record.voxel_size, "voxel_size"),
        float_triple(record.origin, "origin"),
    )
    require(
        (np.abs(np.float32(origin) - np.array(origin)) <= _ORIGIN_SLACK * np.array(size)).all(),
        f"the dialect's {op} would round the origin {origin} to float32, and so move the grid; "
        "subtract it from the points first",
    )
    return {
        "points": tracer.dense(record.points),
        "batch_indices": tracer.dense(record.batch_indices),
        count: tracer.dense(record.count),
        "voxel_size": size,
        "origin": origin,
    }


@write.register
def _voxelization(record: records.Voxelization, tracer: Tracer) -> None:
    require(record.reduction != "max", "the dialect's voxelize has no max")
    grid, rows = _grid(record, "voxelize", "active_rows", tracer), record.result.coordinates
    assert rows is not None
    options = {"reduction": record.reduction, "stride": rows.stride}
    tracer.emit("voxelize", record.result, features=tracer.dense(record.feats), **grid, **options)


@write.register
def _devoxelization(record: records.Devoxelization, tracer: Tracer) -> None:
    require(record.interpolation, "the dialect's devoxelize takes no map")
    require(record.convention == "lattice", "the dialect's devoxelize has no centred convention")
    grid = _grid(record, "devoxelize", "point_active_rows", tracer)
    voxels, how = tracer.sparse(record.voxels), record.interpolation
    tracer.emit("devoxelize", record.result, voxels=voxels, interpolation=how, **grid)


@write.register
def _embedding(record: records.Embedding, tracer: Tracer) -> None:
    indices = tracer.dense(record.indices)
    weight = tracer.weight(record.weight, "embedding", record.result.array.dtype)
    tracer.emit("embedding_lookup", record.result, input=indices, weight=weight)


@write.register
def _linear(record: records.Linear, tracer: Tracer) -> None:
    source, dtype = tracer.dense(record.source), record.source.dtype
    weight = tracer.weight(record.weight, "linear", dtype, lambda w: weight_by_tap(w)[:, 0])
    bias = tracer.weight(record.bias, "bias")
    tracer.emit("linear", record.result, input=source, weight=weight, bias=bias)


@write.register
def _rowwise(record: records.Rowwise, tracer: Tracer) -> None:
    slope = record.attributes.get("alpha", 0)
    require(slope >= 0, "the dialect's leaky_relu has no negative slope")
    tracer.emit(record.op, record.result, input=tracer.dense(record.source), **record.attributes)


@write.register
def _normalization(record: records.Normalization, tracer: Tracer) -> None:
    source, result, emit = record.source, record.result, tracer.writer.emit
    channels, matrix = source.array.shape[1], type_of(Value(source.array))
    require(
        record.residual is None or source.coordinates is not None,
        "the dialect cannot add a residual to a plain matrix",
    )
    skip = None if record.residual is None else tracer.sparse(record.residual)
    operands = {
        "input": tracer.dense(source.array),
        "scale": tracer.weight(
            mx.ones(channels) if record.scale is None else record.scale, "channel"
        ),
    }
    if record.op != "rms_norm":
        operands["bias"] = tracer.weight(
            mx.zeros(channels) if record.bias is None else record.bias, "bias"
        )
    operands |= {role: tracer.weight(getattr(record, role), "channel") for role in ("mean", "var")}
    features = emit(record.op, eps=record.eps, result_type=matrix, **operands)
    if skip is not None:
        sum_of = {"op": "add", "join": "outer", "lhs_fill": 0, "rhs_fill": 0}
        normed = tracer.on(source, features)
        total = emit("sparse.binary", lhs=normed, rhs=skip, result_type=type_of(result), **sum_of)
        features = tracer.features(tracer.carry(result, total), result.array)
    if record.relu:
        features = emit(
            "activation", input=features, result_type=type_of(Value(result.array)), **_RELU
        )
    tracer.define(Value(result.array), features)


@write.register
def _scaling(record: records.Scaling, tracer: Tracer) -> None:
    """Arithmetic with a constant, as a batch_norm whose variance and eps add up to 1."""
    op, source, result = record.op, record.source, record.result.array
    require(not (op == "div" and record.reflected), "the dialect cannot divide by features")
    require(result.dtype == source.dtype, "the dialect cannot change the type of features")
    given = as_array(record.other, "the operand")
    require(not tracer.follows(given), "the dialect has no broadcast")
    other = mx.broadcast_to(given.astype(mx.float32).reshape(-1), (result.shape[1],))
    zeros = mx.zeros_like(other)
    scale = {"mul": other, "div": 1 / other}.get(op, zeros + (-1 if record.reflected else 1))
    shift = {"add": other, "sub": other if record.reflected else -other}.get(op, zeros)
    ends = Value(result), Value(source)
    write(
        records.Normalization(record.name, *ends, "batch_norm", 1, scale, shift, zeros, zeros),
        tracer,
    )
