"""The descriptors of extra bytes: the fields that a point has beyond its format's."""

from typing import Any

import numpy as np

from ...kernels import Array
from ..encoding import decode

DESCRIPTOR = np.dtype(
    [
        *[("reserved", "V2"), ("type", "u1"), ("options", "u1"), ("name", "S32"), ("unused", "V4")],
        *[(name, "V24") for name in ("no_data", "min", "max")],
        *[("scale", "<f8", 3), ("offset", "<f8", 3), ("description", "S32")],
    ]
)
UNDESCRIBED = "ExtraBytes"
"""laspy's name for the bytes at a point's end that no descriptor covers."""

_TYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")
_NO_DATA, _MIN, _MAX, _SCALE, _OFFSET = 1, 2, 4, 8, 16


def _widened(values: Any, kind: np.dtype[Any]) -> bytes:
    return np.asarray(values).astype(f"<{kind.base.kind}8").tobytes().ljust(24, b"\0")


def _text(raw: bytes) -> str:
    raw = raw.split(b"\0")[0]
    return raw.decode() if raw.isascii() else decode(raw)


def parameters_of(descriptor: Any) -> Any:
    """laspy's ``ExtraBytesParams``, or None for a descriptor of no bytes or of an unknown type."""
    import laspy

    code, options = int(descriptor["type"]), int(descriptor["options"])
    if code > 30 or code == options == 0:
        return None
    width, base = (1 + (code - 1) // 10, _TYPES[(code - 1) % 10]) if code else (options, "u1")
    options, kind = options * bool(code), np.dtype(base if width == 1 else f"{width}{base}")
    given: dict[str, Array] = {}
    if options & (_SCALE | _OFFSET):
        given["scales"] = descriptor["scale"][:width] if options & _SCALE else np.ones(width)
        given["offsets"] = descriptor["offset"][:width] if options & _OFFSET else np.zeros(width)
    if options & _NO_DATA:
        with np.errstate(all="ignore"):
            stored = np.frombuffer(descriptor["no_data"].tobytes(), f"<{base[0]}8", width)
            given["no_data"] = stored.astype(base)
    names = _text(descriptor["name"]), _text(descriptor["description"])
    return laspy.ExtraBytesParams(names[0], kind, names[1], **given)


class Description:
    """The descriptors of a dimension that is being written, and the range of its values so far."""

    def __init__(self, dimension: Any, as_read: bytes | None) -> None:
        self._dimension, kind, width = dimension, dimension.dtype, dimension.num_elements
        self._ends = [np.zeros(0, kind.base)] * width
        self._record = record = np.zeros(1, DESCRIPTOR)
        earlier = np.frombuffer(as_read, DESCRIPTOR)[0] if as_read else None
        if earlier is not None and parameters_of(earlier).type == kind:
            record[0] = earlier  # keeps the bytes of its text, in whatever encoding
        else:
            record["name"] = dimension.name.encode()
            record["description"] = dimension.description.encode()
            record["type"] = 0 if width > 3 else _TYPES.index(kind.base.str[1:]) + 10 * width - 9
        if not record["type"]:
            self._record = np.repeat(record, -(-width // 255))
            self._record["options"] = np.diff([*range(0, width, 255), width])
            return
        record["options"] &= _SCALE | _OFFSET
        if dimension.scales is not None:
            record["scale"][0, :width] = dimension.scales
            record["offset"][0, :width] = dimension.offsets
            if earlier is None or not record["options"]:
                record["options"] |= _SCALE | _OFFSET
        if dimension.no_data is not None:
            record["no_data"] = _widened(dimension.no_data, kind)
            record["options"] |= _NO_DATA

    def include(self, stored: Array) -> None:
        no_data = self._dimension.no_data
        for i, values in enumerate(stored.reshape(len(stored), len(self._ends)).T):
            real = values[np.isfinite(values) & (no_data is None or values != no_data[i])]
            seen = np.concatenate([self._ends[i], real])
            if len(seen):
                self._ends[i] = np.array([seen.min(), seen.max()])

    def encoded(self) -> bytes:
        record = self._record.copy()
        if record["type"][0] and all(map(len, self._ends)):
            for name, ends in zip(("min", "max"), np.transpose(self._ends)):
                record[name] = _widened(ends, self._dimension.dtype)
            record["options"] |= _MIN | _MAX
        return record.tobytes()
