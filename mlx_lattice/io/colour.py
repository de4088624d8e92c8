"""The depth of a cloud's colours, which each format stores in its own way."""

from collections.abc import Iterable

import numpy as np

from ..kernels import Array
from .cloud import PointCloud

RGB = ("red", "green", "blue")


def has_colour(cloud: PointCloud) -> bool:
    return all(c in cloud and cloud[c].ndim == 1 and cloud[c].dtype.kind in "iuf" for c in RGB)


def white_by_type(cloud: PointCloud) -> int | None:
    """The value of white, if the colours' type tells it."""
    kinds = {cloud[name].dtype.name for name in RGB} if has_colour(cloud) else set()
    return {"uint8": 255, "uint16": 65535}.get(kinds.pop()) if len(kinds) == 1 else None


def brightest(cloud: PointCloud) -> float:
    return max(float(cloud[name].max(initial=0)) for name in RGB)


def white_by_values(chunks: Iterable[PointCloud]) -> int | None:
    """The value of white: 1, 255 or 65535. None if the values fit none of these."""
    highest, whole, floats = 0.0, True, False
    for values in (chunk[name] for chunk in chunks for name in RGB):
        if not (values >= 0).all():
            return None
        highest, floats = max(highest, float(values.max(initial=0))), values.dtype.kind == "f"
        whole = whole and (not floats or bool((values == np.floor(values)).all()))
    if floats and highest <= 1:
        return 1
    return None if highest > 65535 or not whole else 255 if highest <= 255 else 65535


def in_16_bits(values: Array, white: int) -> Array:
    """As LAS prescribes, 8 bits are multiplied by 256."""
    if white == 1:
        return np.round(values.astype(np.float64) * 65535).astype(np.uint16)
    return values.astype(np.uint16) << (8 * (white == 255))


def in_8_bits(values: Array, white: int) -> Array:
    return (in_16_bits(values, white) >> 8).astype(np.uint8)
