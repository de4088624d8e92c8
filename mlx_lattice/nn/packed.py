"""What every quantized layer stores."""

import mlx.core as mx
from mlx import nn

from ..core.quantized import QuantizedWeight, QuantizedWeightLayout, quantize_weight
from ..core.types import Triple


def check_quantize_options(mode: str, quantize_input: bool = False) -> None:
    if mode != "affine" or quantize_input:
        raise ValueError(
            f"only weights are quantized, with mode='affine'; got mode={mode!r} and "
            f"quantize_input={quantize_input}"
        )


class Packed(nn.Module):
    """Frozen ``weight``, ``scales`` and ``biases``, as in a ``QuantizedWeight``."""

    def _pack(self, weight: mx.array, group_size: int | None, bits: int) -> None:
        packed = quantize_weight(weight, group_size=group_size, bits=bits)
        self.weight, self.scales, self.biases = packed.weight, packed.scales, packed.biases
        self.group_size, self.bits, self.mode = packed.group_size, packed.bits, "affine"
        self.freeze()

    def _packed(
        self, inputs: int, outputs: int, size: Triple, layout: QuantizedWeightLayout
    ) -> QuantizedWeight:
        return QuantizedWeight(
            self.weight,
            self.scales,
            self.biases,
            self.group_size,
            self.bits,
            inputs,
            outputs,
            size,
            layout,
        )
