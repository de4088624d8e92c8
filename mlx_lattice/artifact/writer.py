"""Graph text through the contract's builder, with exact floats and escaped keys."""

import itertools
import math
import re
from typing import Any

import lattice_contract as contract
import mlx.core as mx
import numpy as np
from lattice_contract import LATTICE_DIALECT, SSAValue

from ..core.quantized import QuantizedWeight
from .plan import CONVENTION_ATTRIBUTE, DTYPES, require
from .rules import LAYOUTS
from .weights import PACKED_PARTS


def dtype_name(dtype: mx.Dtype) -> str:
    names = [name for name in ("f32", "f16", "i32") if DTYPES[name] == dtype]
    require(names, f"an artifact holds float32, float16 and int32, not {dtype}")
    return names[0]


def tensor_type(array: mx.array, rows: int | str = "?") -> str:
    require(array.ndim in (1, 2), f"an artifact's tensors have one axis or two, got {array.shape}")
    return f"tensor<{'x'.join(map(str, [rows, *array.shape[1:], dtype_name(array.dtype)]))}>"


def _float_text(value: np.floating[Any]) -> str:
    if math.isfinite(value):
        return np.format_float_scientific(value, trim="0")
    return f"0x{int(value.view(np.uint32)):08X}"


class GraphWriter:
    """The builder rounds floats to 12 decimals, so it is given their numbers in a list instead."""

    def __init__(self) -> None:
        self.builder = contract.MLIRModuleBuilder()
        self.weights: dict[str, mx.array] = {}
        self._floats: list[np.floating[Any]] = []
        self._names = (f"v{i}_" for i in itertools.count())

    def _stand_in(self, value: np.floating[Any]) -> int:
        self._floats.append(value)
        return len(self._floats) - 1

    def emit(self, name: str, /, **arguments: Any) -> Any:
        definition = LATTICE_DIALECT.resolve_op(name)
        for attribute in definition.attributes:
            if attribute.kind == "f32":
                arguments[attribute.name] = self._stand_in(np.float32(arguments[attribute.name]))
            elif attribute.kind == "f64_triple":
                arguments[attribute.name] = [
                    self._stand_in(np.float64(v)) for v in arguments[attribute.name]
                ]
        return self.builder.emit(definition, result=next(self._names), **arguments)

    def weight(
        self, key: str, value: mx.array | QuantizedWeight, family: str, dtype: mx.Dtype
    ) -> SSAValue:
        while any(
            f"{key}{suffix}" in self.weights for suffix in ("", *(f".{p}" for p in PACKED_PARTS))
        ):
            key += "_"
        packing = contract.dense_packing()
        if isinstance(value, QuantizedWeight):
            options: dict[str, Any] = {
                "group_size": value.group_size,
                "scale_dtype": dtype_name(value.scales.dtype),
            }
            packing = contract.quantized_packing(f"int{value.bits}", **options)
            self.weights.update({f"{key}.{part}": getattr(value, part) for part in PACKED_PARTS})
        else:
            self.weights[key] = value.astype(dtype)
        escaped = re.sub(rb"[^\w./-]", lambda byte: b"\\%02X" % byte[0][0], key.encode()).decode()
        bound: SSAValue = self.emit(
            "weight",
            sym_name=next(self._names),
            storage_key=escaped,
            layout=LAYOUTS[family],
            packing=packing,
            result_type=contract.WeightType(family, dtype_name(dtype)),
        )
        return bound

    def text(self, convention: str) -> str:
        def restore(match: re.Match[str]) -> str:
            return re.sub(
                r"(\d+)\.0", lambda number: _float_text(self._floats[int(number[1])]), match[0]
            )

        text = re.sub(r"= \d+\.0 : f32|array<f64: [^>]*>", restore, self.builder.to_mlir())
        return text.replace("{", f'{{{CONVENTION_ATTRIBUTE} = "{convention}",', 1)
