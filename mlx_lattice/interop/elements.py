"""The element types of checkpoint files, and how their bytes become MLX arrays."""

from typing import NamedTuple

import ml_dtypes
import mlx.core as mx
import numpy as np

from ..kernels import Array


class Element(NamedTuple):
    """A type, by its names in PyTorch, among PyTorch's storages and in safetensors."""

    name: str
    storage: str | None
    safetensors: str

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype(getattr(ml_dtypes, self.name, self.name))


ELEMENTS = (
    Element("float32", "FloatStorage", "F32"),
    Element("float64", "DoubleStorage", "F64"),
    Element("float16", "HalfStorage", "F16"),
    Element("bfloat16", "BFloat16Storage", "BF16"),
    Element("int64", "LongStorage", "I64"),
    Element("int32", "IntStorage", "I32"),
    Element("int16", "ShortStorage", "I16"),
    Element("int8", "CharStorage", "I8"),
    Element("uint8", "ByteStorage", "U8"),
    Element("bool", "BoolStorage", "BOOL"),
    Element("uint16", None, "U16"),
    Element("uint32", None, "U32"),
    Element("uint64", None, "U64"),
    Element("float8_e4m3fn", None, "F8_E4M3"),
    Element("float8_e5m2", None, "F8_E5M2"),
    Element("float8_e4m3fnuz", None, "F8_E4M3FNUZ"),
    Element("float8_e5m2fnuz", None, "F8_E5M2FNUZ"),
)


def element_named(name: str) -> Element:
    """The type that has this as one of its names."""
    for element in ELEMENTS:
        if name in element:
            return element
    raise ValueError(f"it has the type {name[:80]}, which cannot be read")


def decoded(values: Array, element: Element) -> mx.array:
    """A copy in MLX. Floats of 8 and of 64 bits become float32."""
    if element.name == "bfloat16":
        bits = mx.array(values.view(np.uint16).flatten())
        return bits.view(mx.bfloat16).reshape(values.shape)
    if element.name == "bool":
        return mx.array(np.asarray(values.view(np.uint8), order="C")).astype(mx.bool_)
    if element.name.startswith(("float8", "float64")):
        try:
            with np.errstate(over="raise", invalid="ignore"):
                values = values.astype(np.float32)
        except FloatingPointError:
            raise ValueError("it holds a value beyond the range of float32") from None
    return mx.array(np.array(values, order="C"))
