"""Strides and channels, which types do not carry, worked out before anything runs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import mlx.core as mx

from ..core.quantized import weight_by_tap
from ..core.types import Axes
from ..core.window import coarser, finer
from ..ops.conv import kernel_spec
from .plan import DTYPES, PlanOperation, RuntimePlan, ValueType, located, require
from .rules import kernel_of
from .weights import BoundWeight, UnfittedWeight, fitted

_RANKS = {"conv3d": (5, 3, 2), "linear": (2,), "embedding": (2,), "channel": (1,), "bias": (1,)}


@dataclass(frozen=True)
class Known:
    """What is known of a value before the run."""

    channels: int | None = None
    stride: Axes | None = None


def _declared(value_type: ValueType) -> int | None:
    return value_type.shape[1] if len(value_type.shape) == 2 else None


def _check_stored(op: PlanOperation, weight: BoundWeight) -> None:
    declared, key = op.result_types[0], op.attrs["storage_key"]
    if isinstance(weight, mx.array):
        require(
            weight.dtype == DTYPES[declared.dtype],
            f"{key!r} is declared {declared.dtype} but stored as {weight.dtype}",
        )
        require(
            weight.ndim in _RANKS[declared.family],
            f"{key!r} has shape {weight.shape}, which is not its layout's",
        )


def _stride(op: PlanOperation, inputs: dict[str, Known]) -> Axes | None:
    name, step = op.definition.name, kernel_of(op).stride
    if op.result_types[0].kind != "sparse_tensor":
        return None
    strides = [known.stride for known in inputs.values() if known.stride]
    if not strides:  # a sparse argument's is not known before the call
        return step if name in ("sparse.make", "voxelize") else None
    if "input" in inputs and not inputs["input"].stride:
        return None
    first, *others = strides
    stride = (finer if "transpose" in name or "upsample" in name else coarser)(first, step)
    for other in others:
        require(
            other == stride,
            f"{'target' if 'target' in inputs else 'rhs'} must have stride {stride}, got {other}",
        )
    return stride


def _through_weight(op: PlanOperation, channels: int | None, weight: BoundWeight) -> int:
    spec, types = kernel_of(op), op.by_operand(op.operand_types)
    if isinstance(weight, UnfittedWeight):
        channels = weight.most_inputs if channels is None else channels
    elif "kernel_size" in op.attrs:
        require(
            types["weight"].dtype == types["input"].dtype,
            "the weight and the features must have one dtype",
        )
    usable = fitted(weight, channels or 0, spec.size)
    kernel_spec(usable, spec.size)
    outputs, taps, inputs = weight_by_tap(usable).shape
    require(taps == spec.volume, f"kernel_size has {spec.volume} taps, but the weight has {taps}")
    require(
        channels in (None, inputs),
        f"the weight expects {inputs} input channels, but the input has {channels}",
    )
    return outputs


def _channels(
    op: PlanOperation, inputs: dict[str, Known], bound: Mapping[str, BoundWeight]
) -> int | None:
    name = op.definition.name
    weights = {
        role: bound[label] for role, label in op.by_operand(op.operands).items() if label in bound
    }
    channels = next(
        inputs[role].channels for role in ("features", "voxels", "input", "lhs") if role in inputs
    )
    if "rhs" in inputs:
        other = inputs["rhs"].channels
        if name == "sparse.cat":
            return None if channels is None or other is None else channels + other
        require(
            None in (channels, other) or channels == other,
            f"both sides need equal channels, got {channels} and {other}",
        )
        return other if channels is None else channels
    if (weight := weights.pop("weight", None)) is not None:
        embedding = name == "embedding_lookup" and isinstance(weight, mx.array)
        channels = weight.shape[1] if embedding else _through_weight(op, channels, weight)  # type: ignore[union-attr]
    for role, vector in weights.items():
        assert isinstance(vector, mx.array)
        require(
            channels in (None, vector.size),
            f"{role} must have length {channels}, got {vector.size}",
        )
        channels = vector.size
    return channels


def infer(plan: RuntimePlan, bound: Mapping[str, BoundWeight] | None) -> dict[str, Known]:
    """What is known of each value. Without the weights, only strides are."""
    known = {arg.name: Known(_declared(arg.type)) for arg in plan.args}
    for op in plan.ops:
        with located(op.line, op.name):
            if op.definition.name == "weight":
                if bound is not None:
                    _check_stored(op, bound[op.results[0]])
                continue
            inputs = {
                role: known[label]
                for role, label in op.by_operand(op.operands).items()
                if label in known
            }
            result = Known(
                None if bound is None else _channels(op, inputs, bound), _stride(op, inputs)
            )
            for definition, label, declared in zip(
                op.definition.results, op.results, op.result_types
            ):
                written = _declared(declared)
                if definition.name in ("result", "features") and written is not None:
                    require(
                        result.channels in (None, written),
                        f"its result has {result.channels} channels, but is declared {declared}",
                    )
                own = definition.name in ("result", "features") and written is None
                known[label] = result if own else replace(result, channels=written)
    return known
