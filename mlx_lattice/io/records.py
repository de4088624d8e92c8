"""The types in which values and positions are stored without loss."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..kernels import Array

type Type = np.dtype[Any]

MOST_DECIMALS = 7
COLOUR_SHIFTS = np.array([16, 8, 0], np.uint32)


def holds(kind: Type, values: Array) -> bool:
    """Whether every value is the same in that type."""
    if values.dtype == kind:
        return True
    with np.errstate(all="ignore"):
        cast = values.astype(kind)
        there_and_back = cast, cast.astype(values.dtype)
        return all(np.array_equal(own, values, equal_nan=True) for own in there_and_back)


def usual_type(values: Array) -> Type:
    """No file format has booleans or half floats."""
    return np.dtype({"b1": "u1", "f2": "f4"}.get(values.dtype.str[1:], values.dtype.str[1:]))


def exact_type(name: str, parts: Iterable[Array], types: Iterable[str]) -> Type:
    """The first of ``types`` that holds every part exactly."""
    left = [np.dtype(kind) for kind in types]
    for values in parts:
        left = [kind for kind in left if holds(kind, values)]
        if not left:
            raise ValueError(f"this format has no type that holds field {name!r} ({values.dtype})")
    return left[0]


def colour_words(packed: Array) -> Array:
    """PCL's colours as 32-bit words, even if they came through text."""
    narrow = np.float32 if packed.dtype.kind == "f" else np.uint32
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(packed, narrow).view(np.uint32)


def unpacked_colour(packed: Array) -> Array:
    return (colour_words(packed)[:, None] >> COLOUR_SHIFTS).astype(np.uint8)


def as_text(cells: Any) -> Array:
    """Of one width, unless a few long cells would make that far larger than the text."""
    text = np.asarray(cells, np.dtypes.StringDType())
    lengths = np.strings.str_len(text)
    width = int(lengths.max(initial=1))
    return text if width * len(text) > 8 * (lengths + 4).sum() + 2**20 else text.astype(f"U{width}")


def decimals_of(values: Array) -> int:
    """The fewest, from 3, that give these positions. Over ``MOST_DECIMALS`` if none do."""
    values = values[np.isfinite(values)]
    for decimals in range(3, MOST_DECIMALS + 1):
        errors = (
            np.abs(part.round(decimals) - part) - 4 * np.spacing(np.abs(part))
            for part in (values[:100], values)
        )
        if not any((own > 0).any() for own in errors):
            return decimals
    return MOST_DECIMALS + 1


def precision_of(xyz: Array) -> Array:
    """For each axis, how far a write may move a point: half of its last decimal.

    Positions that use all the digits of a double get 2 millionths of their extent, up to 0.5 mm.
    """
    xyz = xyz[np.isfinite(xyz).all(axis=1)]
    extents = np.ptp(xyz, axis=0) if len(xyz) else np.zeros(3)
    allowed = np.minimum(2e-6 * np.maximum(extents, max(*extents[:2], 0.1)), 5e-4)
    decimals = np.array([decimals_of(values) for values in xyz.T])
    return np.where(decimals > MOST_DECIMALS, allowed, 0.5 / 10.0**decimals)


def fits_float32(xyz: Array, precision: Array) -> bool:
    with np.errstate(all="ignore"):
        return not (np.abs(xyz.astype(np.float32) - xyz) > precision).any()


def as_records(columns: dict[str, Array], types: dict[str, Type]) -> Array:
    """Little-endian records, with a field for each of ``types``."""
    layout = [
        (f"f{i}", t.newbyteorder("<"), columns[n].shape[1:])
        for i, (n, t) in enumerate(types.items())
    ]
    records = np.empty(len(columns["x"]), layout)
    for i, name in enumerate(types):
        records[f"f{i}"] = columns[name]
    return records


def typed_rows(lines: list[str], layout: Type) -> Array:
    """The rows of an ASCII PLY or PCD body, where a comma can only be a decimal mark."""
    if not lines:
        return np.empty(0, layout)
    return np.loadtxt((line.replace(",", ".") for line in lines), layout, ndmin=1)
