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
_FIRST_POINTS = 100
_STEPS = 16  # of a map's scale, in a doubling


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
        if cloud.frame.unreadable:
            raise ValueError("its CRS is WKT that cannot be read; name its `units`")
        return None
    if flat.metres is None:
        raise ValueError(f"its x and y are in {flat.name}s; project it first, or name its `units`")
    return np.array([flat.metres, flat.metres, (upright or flat).metres or flat.metres])


def map_scale(cloud: PointCloud, metres: Array) -> Array:
    """For x, y and z, the metres on the ground in one of the map, where the cloud begins.

    It comes in steps of 4%, so that the tiles of a survey agree, and is 1 for the usual maps of
    surveys. ``metres`` is the unit in use: if it is not the system's own, neither counts.
    """
    start = cloud.select(slice(_FIRST_POINTS))
    crs, places = cloud.crs, start.xyz[start.finite, :2]
    if not (crs and crs.is_projected and len(places)):
        return np.ones(3)
    if not np.isclose(crs.axis_info[0].unit_conversion_factor, metres[0], rtol=1e-4):
        return np.ones(3)
    import pyproj

    corners = np.median(places, axis=0) + np.array([[0, 0], [0, 0], [1, 0], [0, 1]])
    try:
        east, north = pyproj.Proj(crs)(corners[:, 0], corners[:, 1], inverse=True)
    except pyproj.exceptions.ProjError:  # a projection that PROJ cannot undo
        return np.ones(3)
    scales = crs.get_geod().inv(east[:2], north[:2], east[2:], north[2:])[2] / metres[:2]
    if not (scales > 0).all():  # the points lie off the map
        return np.ones(3)
    return np.asarray(np.r_[2 ** (np.round(_STEPS * np.log2(scales)) / _STEPS), 1])


def units_in_words(cloud: PointCloud, units: str | None, corrects_scale: bool) -> str:
    """The unit in use, and where it came from."""
    metres = metres_per_unit(cloud, units)
    if metres is None:
        return "m, assumed since no unit is named"
    known = {f"{length:.7g}": name for name, length in _METRES.items()}
    flat, _, upright = (known.get(f"{length:.7g}", f"units of {length:.7g} m") for length in metres)
    words = flat if flat == upright else f"{flat} with heights in {upright}"
    words += ", as you said" if units else ", as the file says"
    if corrects_scale and ((scale := map_scale(cloud, metres)) != 1).any():
        words += f"; x times {scale[0]:.2f} and y times {scale[1]:.2f} for the projection's scale"
    return words
