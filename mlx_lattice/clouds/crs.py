"""What positions mean: their coordinate reference system and their units."""

from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

_LOCAL = "local coordinates"  # names a system that tells only units
_MODEL, _GEODETIC, _PROJECTED, _VERTICAL = 1024, 2048, 3072, 4096  # GeoTIFF's keys
_HORIZONTAL_UNIT, _VERTICAL_UNIT = 3076, 4099
_WKT = 2112  # the number of a LAS record


class Unit(NamedTuple):
    """A unit's ``name``, and its length in ``metres``, which is None for an angle."""

    name: str
    metres: float | None


class Units(NamedTuple):
    """The ``horizontal`` unit, of x and y, and the ``vertical`` one. Either may be None."""

    horizontal: Unit | None = None
    vertical: Unit | None = None


METRE = Unit("metre", 1.0)


class Frame(NamedTuple):
    """What positions mean.

    Args:
        crs: The coordinate reference system as a ``pyproj.CRS``, or None.
        units: The units, which count where the system has others.
        unreadable: The text of a system that PROJ cannot read.
    """

    crs: Any = None
    units: Units = Units()
    unreadable: str = ""

    @classmethod
    def of(cls, crs: Any) -> "Frame":
        """With the units of ``crs``, which is anything that ``pyproj.CRS`` takes."""
        import pyproj

        crs, found = pyproj.CRS(crs), {}
        for axis in crs.axis_info:
            is_upright = axis.direction in ("up", "down")
            is_angle = crs.is_geographic and not is_upright
            found[is_upright] = Unit(
                axis.unit_name, None if is_angle else axis.unit_conversion_factor
            )
        return cls(None if crs.name == _LOCAL else crs, Units(found.get(False), found.get(True)))

    def wkt(self) -> str:
        """As WKT, with the units in it; empty if there is nothing to say but metres."""
        import pyproj

        flat, upright = self.units
        if not self.crs and all(not unit or unit.metres == 1 for unit in self.units):
            return self.unreadable
        whole = self.crs or pyproj.CRS(f'LOCAL_CS["{_LOCAL}",UNIT["metre",1]]')
        parts = whole.sub_crs_list or [
            whole if whole.is_geocentric or whole.is_engineering else whole.to_2d()
        ]
        if len(parts) == 1 and upright and upright.metres != (flat or upright).metres:
            height = pyproj.CRS('VERT_CS["height",VERT_DATUM["unknown",2005],UNIT["metre",1]]')
            parts = [parts[0].to_2d(), height]
        parts = [_in_unit(part, unit) for part, unit in zip(parts, (flat or upright, upright))]
        whole = pyproj.crs.CompoundCRS(whole.name, parts) if len(parts) > 1 else parts[0]
        with suppress(pyproj.exceptions.CRSError):  # WKT 1 lacks some projections, and alters some
            older = str(whole.to_wkt("WKT1_GDAL"))
            if _projection(pyproj.CRS(older)) == _projection(whole):
                return older
        return str(whole.to_wkt())


def _projection(crs: Any) -> Any:
    flat = (crs.sub_crs_list or [crs])[0]
    return (flat.source_crs if flat.is_bound else flat).coordinate_operation


def _in_unit(crs: Any, unit: Unit | None) -> Any:
    if (
        not (unit and unit.metres)
        or abs(crs.axis_info[0].unit_conversion_factor / unit.metres - 1) < 1e-9
    ):
        return crs
    record = crs.to_json_dict()
    own = record.get("source_crs", record)
    own.pop("id", None)
    own["name"] += "" if own["name"] == _LOCAL else f" in {unit.name}"
    for axis in own["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "LinearUnit", "name": unit.name, "conversion_factor": unit.metres}
    return crs.from_json_dict(record)


@lru_cache(64)
def frame_in_text(text: str) -> Frame:
    """Words that are no WKT and no code, such as ``unknown``, say nothing."""
    if not (text := text.strip("\0 \r\n\t")) or not {"[", ":", "+"} & set(text):
        return Frame()
    from pyproj.exceptions import CRSError

    try:
        return Frame.of(text)
    except CRSError:
        return Frame(unreadable=text)


@lru_cache(64)
def _frame_in_keys(pairs: tuple[tuple[int, int], ...]) -> Frame:
    """GeoTIFF's. Under a projection of the user's own, the geodetic system is only its base."""
    import pyproj

    keys = dict(pairs)
    is_projected = keys.get(_MODEL) == 1 or _PROJECTED in keys
    codes = keys.get(_PROJECTED if is_projected else _GEODETIC), keys.get(_VERTICAL)
    flat, upright = (frame_in_text(f"EPSG:{code}" if code else "") for code in codes)
    lengths = pyproj.database.get_units_map(auth_name="EPSG", category="linear").values()
    named = {int(unit.code): Unit(unit.name, unit.conv_factor) for unit in lengths}
    is_angle = flat.crs and flat.crs.is_geographic
    horizontal = named.get(0 if is_angle else keys.get(_HORIZONTAL_UNIT, 0), flat.units.horizontal)
    vertical = named.get(keys.get(_VERTICAL_UNIT, 0), upright.units.vertical)
    crs = flat.crs
    if crs and len(crs.axis_info) == 2 and upright.crs and upright.crs.is_vertical:
        crs = pyproj.crs.CompoundCRS(f"{crs.name} + {upright.crs.name}", [crs, upright.crs])
    return Frame(crs, Units(horizontal, vertical))


def frame_in_records(header: Any) -> Frame:
    """That of a laspy header. A flag tells whether its WKT or its GeoTIFF keys come first."""
    records = [r for r in (*header.vlrs, *(header.evlrs or ())) if r.user_id == "LASF_Projection"]
    texts = (r.record_data_bytes().decode(errors="replace") for r in records if r.record_id == _WKT)
    keys = [key for record in records for key in getattr(record, "geo_keys", ())]
    pairs = tuple((key.id, key.value_offset) for key in keys if not key.tiff_tag_location)
    written, keyed = frame_in_text(next(texts, "")), _frame_in_keys(pairs) if pairs else Frame()
    first, second = (written, keyed) if header.global_encoding.wkt else (keyed, written)
    units = Units(*(own or other for own, other in zip(first.units, second.units)))
    crs = first.crs or second.crs
    return Frame(crs, units, "" if crs else written.unreadable)
