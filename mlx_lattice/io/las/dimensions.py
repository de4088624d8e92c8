"""Between a cloud's fields and the numbers that a LAS point stores."""

from typing import Any

import numpy as np

from ...kernels import Array
from ..records import holds

STAND_IN = "replaces the standard field"
"""Describes the extra bytes ``extra_NAME``, where the field cannot go under its own name."""


def by_field_name(header: Any) -> dict[str, Any]:
    """The dimensions after x, y and z. Extra bytes may differ from another name only in case."""
    found: dict[str, Any] = {}
    for dimension in header.point_format.dimensions:
        name = dimension.name.lower()
        if dimension.description == STAND_IN:
            found[name.removeprefix("extra_")] = dimension
            continue
        while name in found:
            name = f"extra_{name}"
        found[name] = dimension
    return dict(list(found.items())[3:])


def view_of(points: Any, dimension: Any) -> Any:
    """The stored numbers. By name, laspy would give another field for some extra bytes."""
    return points[dimension.name] if dimension.is_standard else points.array[dimension.name]


def decoded(points: Any, dimension: Any) -> Array:
    values = np.array(view_of(points, dimension))
    if dimension.scales is None:
        return values
    with np.errstate(all="ignore"):
        return np.asarray(values * np.asarray(dimension.scales) + np.asarray(dimension.offsets))


def limits(dimension: Any) -> tuple[int, int]:
    bits = dimension.num_bits // dimension.num_elements
    signed = dimension.kind.name == "SignedInteger"
    return -(2 ** (bits - 1)) * signed, 2 ** (bits - signed) - 1


def encoded(values: Array, dimension: Any) -> Array | None:
    """What to store, or None if the values do not fit. A scale rounds them."""
    if values.shape[1:] != ((), (dimension.num_elements,))[dimension.num_elements > 1]:
        return None
    kind = np.dtype("u1") if dimension.kind.name == "BitField" else dimension.dtype.base
    if dimension.scales is not None:
        with np.errstate(all="ignore"):
            values = (values - np.asarray(dimension.offsets)) / np.asarray(dimension.scales)
            values = values.astype(kind) if kind.kind == "f" else np.round(values)
        if dimension.no_data is not None and kind.kind != "f":
            values = np.where(np.isnan(values), dimension.no_data, values)
    if not holds(kind, values):
        return None
    if dimension.kind.name == "BitField" and values.max(initial=0) > limits(dimension)[1]:
        return None
    return values.astype(kind, copy=False)
