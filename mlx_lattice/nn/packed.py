"""What every quantized layer stores, and which layers can become one."""

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from ..core.quantized import QuantizedWeight, QuantizedWeightLayout, quantize_weight
from ..core.types import Axes


def check_quantize_options(mode: str, quantize_input: bool = False) -> None:
    if mode != "affine" or quantize_input:
        raise ValueError(
            f"only weights are quantized, with mode='affine'; got mode={mode!r} and "
            f"quantize_input={quantize_input}"
        )


def refuse_subclass(layer: nn.Module) -> None:
    """A quantized layer is one of ours, so whatever a subclass adds to its work would be lost."""
    bases = type(layer).__mro__
    ours = next(base for base in bases if base.__module__.startswith(("mlx_lattice.", "mlx.")))
    added = {name for base in bases[: bases.index(ours)] for name in vars(base)}
    if "to_quantized" in added:
        return
    lost = sorted(added & {"__call__", "_operator", "weight", "bias"})
    own = dict(tree_flatten(layer.parameters()))
    if lost := lost + sorted(own.keys() - {"weight", "bias"}):
        raise ValueError(
            f"cannot quantize {type(layer).__name__}: a quantized {ours.__name__} would lose its "
            f"{', '.join(lost)}. Give it a to_quantized of its own, hold the {ours.__name__} in an "
            "attribute, or leave it out with class_predicate"
        )


def pack(
    layer: nn.Module, weight: mx.array, group_size: int | None, bits: int, dimension: int = 3
) -> None:
    """Give a layer the frozen ``weight``, ``scales`` and ``biases`` of a ``QuantizedWeight``."""
    packed = quantize_weight(weight, group_size=group_size, bits=bits, dimension=dimension)
    layer.weight, layer.scales, layer.biases = packed.weight, packed.scales, packed.biases
    layer.group_size, layer.bits, layer.mode = packed.group_size, packed.bits, "affine"
    layer.freeze()


def packed_weight(
    layer: nn.Module, inputs: int, outputs: int, size: Axes, layout: QuantizedWeightLayout
) -> QuantizedWeight:
    stored = layer["weight"], layer["scales"], layer["biases"]
    return QuantizedWeight(*stored, layer.group_size, layer.bits, inputs, outputs, size, layout)
