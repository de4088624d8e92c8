"""The metres in a unit of a scan's positions."""

import numpy as np

from ..kernels import Array
from .cloud import PointCloud

_METRES = {"m": 1.0, "ft": 0.3048, "us-ft": 1200 / 3937, "cm": 0.01, "mm": 0.001}
_SPELLED_OUT = {
    "metre": "m",
    "metres": "m",
    "meter": "m",
    "meters": "m",
    "foot": "ft",
    "feet": "ft",
}


def parse_units(units: str) -> Array:
    """The metres in a unit of each axis, from one name, or from a horizontal and a vertical one."""
    names = [_SPELLED_OUT.get(name.strip(), name.strip()) for name in str(units).lower().split(",")]
    if len(names) > 2 or set(names) - set(_METRES):
        raise ValueError(f"units must be one or two of {', '.join(_METRES)}, got {units!r}")
    return np.array([_METRES[names[i]] for i in (0, 0, -1)])


def metres_per_unit(cloud: PointCloud, units: str | None) -> Array | None:
    """By the caller's word, or else the file's. A unit that is not told is like the other."""
    if units:
        return parse_units(units)
    flat, upright = cloud.units
    if not (flat := flat or upright):
        return None
    if flat.metres is None:
        raise ValueError(f"its x and y are in {flat.name}s; project it first, or name its `units`")
    return np.array([flat.metres, flat.metres, (upright or flat).metres or flat.metres])
