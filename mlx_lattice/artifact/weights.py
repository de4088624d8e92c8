"""Weights as a graph binds them."""

from collections.abc import Mapping
from dataclasses import dataclass

import mlx.core as mx
from lattice_contract import Packing

from ..core.quantized import QuantizedWeight
from ..core.types import Axes, as_array
from ..kernels import alias
from .plan import DTYPES, require

PACKED_PARTS = ("weight", "scales", "biases")


class StoredWeights(dict[str, mx.array]):
    """A file's arrays with its ``metadata``, which tells who wrote them and goes where they go."""

    def __init__(self, arrays: Mapping[str, mx.array], metadata: dict[str, str]) -> None:
        super().__init__(arrays)
        self.metadata = metadata


@dataclass(frozen=True)
class UnfittedWeight:
    """Packed storage, whose input channels and kernel shape come from the op that uses it."""

    parts: tuple[mx.array, mx.array, mx.array]
    packing: Packing

    @property
    def most_inputs(self) -> int:
        scales = self.parts[1]
        return scales.shape[2 if scales.shape[0] == 1 else 1] * self.packing.group_size

    def fit(self, inputs: int, kernel_size: Axes) -> QuantizedWeight:
        words, bits = self.parts[0], int(self.packing.kind.removeprefix("int"))
        outputs = words.shape[1 if words.shape[0] == 1 else 2]
        return QuantizedWeight(
            *self.parts, self.packing.group_size, bits, inputs, outputs, kernel_size, "dense_5d"
        )


type BoundWeight = mx.array | UnfittedWeight


def fitted(
    weight: BoundWeight, inputs: int, kernel_size: Axes = (1, 1, 1)
) -> mx.array | QuantizedWeight:
    """A bound weight as the public ops take it."""
    return weight.fit(inputs, kernel_size) if isinstance(weight, UnfittedWeight) else weight


def bind(weights: Mapping[str, mx.array], storage_key: str, packing: Packing) -> BoundWeight:
    """The stored arrays behind a key, safe from later assignments to the caller's."""

    def stored(key: str) -> mx.array:
        require(key in weights, f"the storage key {key!r} is absent from the weights")
        array = alias(as_array(weights[key], key))
        return array

    if packing.kind == "dense":
        return stored(storage_key)
    words, scales, biases = (stored(f"{storage_key}.{part}") for part in PACKED_PARTS)
    require(
        words.ndim == scales.ndim == 3, f"the packed arrays of {storage_key!r} must have three axes"
    )
    wanted = DTYPES[packing.scale_dtype]
    require(
        scales.dtype == biases.dtype == wanted,
        f"the scales of {storage_key!r} must be scale_dtype {packing.scale_dtype}, got "
        f"{scales.dtype}",
    )
    return UnfittedWeight((words, scales, biases), packing)
