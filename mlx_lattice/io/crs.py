"""What a file's header tells of its coordinate reference system and its units."""

from contextlib import suppress
from typing import Any, NamedTuple

_HORIZONTAL_UNIT_KEY, _VERTICAL_CRS_KEY, _VERTICAL_UNIT_KEY = 3076, 4096, 4099  # GeoTIFF's


class Unit(NamedTuple):
    """A unit's ``name``, and its length in ``metres``, which is None for an angle."""

    name: str
    metres: float | None


class Units(NamedTuple):
    """The ``horizontal`` unit, of x and y, and the ``vertical`` one. Either may be None."""

    horizontal: Unit | None = None
    vertical: Unit | None = None


def crs_of(header: Any) -> Any:
    """None if the header names no system, or one that PROJ does not know."""
    if not hasattr(header, "parse_crs"):
        return None
    from pyproj.exceptions import CRSError

    with suppress(CRSError):
        return header.parse_crs()
    return None


def _axis_units(crs: Any) -> Units:
    found: dict[bool, Unit] = {}
    for axis in crs.axis_info if crs else ():
        upright = axis.direction in ("up", "down")
        angle = crs.is_geographic and not upright
        found[upright] = Unit(axis.unit_name, None if angle else axis.unit_conversion_factor)
    return Units(found.get(False), found.get(True))


def _geotiff_units(header: Any) -> Units:
    """Before LAS 1.4 the units have keys of their own, and laspy reads only the projection's."""
    keys = {
        key.id: str(key.value_offset)
        for record in header.vlrs.get("GeoKeyDirectoryVlr")
        for key in record.geo_keys
        if key.tiff_tag_location == 0
    }
    if not keys:
        return Units()
    import pyproj

    lengths = pyproj.database.get_units_map(auth_name="EPSG", category="linear").values()
    units: dict[str | None, Unit] = {u.code: Unit(u.name, u.conv_factor) for u in lengths}
    vertical = units.get(keys.get(_VERTICAL_UNIT_KEY))
    if not vertical and _VERTICAL_CRS_KEY in keys:
        with suppress(pyproj.exceptions.CRSError):
            vertical = _axis_units(pyproj.CRS.from_epsg(keys[_VERTICAL_CRS_KEY])).vertical
    return Units(units.get(keys.get(_HORIZONTAL_UNIT_KEY)), vertical)


def units_of(header: Any) -> Units:
    named = _axis_units(crs_of(header))
    if not hasattr(header, "vlrs"):
        stated = getattr(header, "units", Units())
        return Units(named.horizontal or stated.horizontal, named.vertical or stated.vertical)
    keyed = _geotiff_units(header)
    angles = named.horizontal is not None and named.horizontal.metres is None
    first, second = (named, keyed) if header.global_encoding.wkt or angles else (keyed, named)
    return Units(first.horizontal or second.horizontal, first.vertical or second.vertical)
