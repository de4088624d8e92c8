"""Chooses the header of a file that is about to be written, and a dimension for each field."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from ...clouds.cloud import PointCloud, declared_range
from ...clouds.crs import frame_in_records
from ...clouds.description import Range
from ...clouds.roles import fields_in_role, in_16_bits, plain
from ...kernels import Array
from ..chunks import Chunks
from ..records import MOST_DECIMALS, decimals_of, precision_of, usual_type
from .dimensions import STAND_IN, by_field_name, encoded

type Source = Callable[[PointCloud], Array]
type Plan = dict[str, tuple[str, Source]]
"""For each dimension that is filled: the field's name, and how to get its values from a chunk."""

_WEEK = 604_800  # seconds
_ANGLE_STEP = 0.006  # degrees


def is_on_grid(xyz: Array, header: Any) -> bool:
    for values, scale, offset in zip(xyz.T, header.scales, header.offsets):
        steps = (values - offset) / scale
        most = np.abs(steps).max(initial=0)
        rounding = 8 * np.spacing(most + abs(offset / scale))
        if most >= 2**31 or np.abs(steps - steps.round()).max(initial=0) > rounding:
            return False
    return True


def _choose_grid(header: Any, chunks: Chunks) -> None:
    """For each axis the coarsest scale that moves no point, or else the finest that fits."""
    low, high, decimals = np.full(3, np.inf), np.full(3, -np.inf), np.full(3, 3)
    for chunk in filter(len, chunks.ahead()):
        low = np.minimum(low, [values.min() for values in chunk.xyz.T])
        high = np.maximum(high, [values.max() for values in chunk.xyz.T])
        decimals = np.maximum(decimals, [decimals_of(values) for values in chunk.xyz.T])
    if np.isfinite(low).all():
        header.offsets = np.round(low / 2 + high / 2)
        finest = np.ceil(np.log10((high / 2 - low / 2 + 1) / 2e9))
        exponents = np.maximum(finest, np.where(decimals > MOST_DECIMALS, -9, -decimals))
        header.scales = np.array([float(f"1e{exponent:.0f}") for exponent in exponents])
        steps = (chunks.first.xyz - header.offsets) / header.scales
        moves = np.abs(steps - steps.round()) * header.scales
        if (moves > 1.001 * precision_of(chunks.first.xyz)).any():
            chunks.lose("the precision of its positions, which lie too far apart for LAS")


def _without_gaps(names: Iterable[str], cloud: PointCloud) -> PointCloud:
    """A gap in the classification, if that is among the names, is LAS's 0: never classified."""
    fields = dict(cloud.fields)
    for name in names:
        if plain(name) == "classification" and fields[name].dtype.kind == "f":
            fields[name] = np.where(np.isnan(fields[name]), 0, fields[name])
    return replace(cloud, fields=fields)


def _new_header(chunks: Chunks) -> tuple[Any, dict[str, str]]:
    """A header, and the standard dimension that holds each of some fields in every chunk."""
    import laspy

    first, is_week = chunks.first, True
    number = (8 if "nir" in first else 7) if fields_in_role(first.fields, "colour") else 6
    header = laspy.LasHeader(version="1.4", point_format=number)
    header.global_encoding.wkt, header.generating_software = True, "mlx-lattice"
    standard = {plain(name): dimension for name, dimension in by_field_name(header).items()}
    fitting = {name: standard[plain(name)] for name in first.fields if plain(name) in standard}
    for chunk in chunks.ahead():
        fields = _without_gaps(fitting, chunk).fields
        fitting = {n: d for n, d in fitting.items() if encoded(fields[n], d) is not None}
        times = [chunk.fields[name] for name in fitting if plain(name) == "gpstime"]
        is_week = is_week and not any(((own < 0) | (own > _WEEK)).any() for own in times)
    chunks.apply(partial(_without_gaps, fitting))
    header.global_encoding.gps_time_type = laspy.header.GpsTimeType(int(not is_week))
    return header, {name: dimension.name for name, dimension in fitting.items()}


def _set_frame(header: Any, cloud: PointCloud) -> None:
    from laspy.vlrs.known import WktCoordinateSystemVlr

    if cloud.frame != frame_in_records(header):
        for records in (header.vlrs, header.evlrs or []):
            records[:] = [record for record in records if record.user_id != "LASF_Projection"]
        if wkt := cloud.frame.wkt():
            header.vlrs.append(WktCoordinateSystemVlr(wkt))
            header.global_encoding.wkt = header.version.minor >= 4


def _add_dimension(header: Any, name: str, values: Array) -> str:
    import laspy
    from laspy.point.dims import OLD_LASPY_NAMES

    layout = header.point_format
    taken = set(map(str.lower, [*layout.dimension_names, *layout.dtype().names, *OLD_LASPY_NAMES]))
    stands_in = name.lower() in taken
    stored = f"extra_{name}" if stands_in else name
    if len(stored.encode()) > 32 or stored.lower() in taken:
        raise ValueError(f"LAS cannot hold the name {name!r}; rename that field")
    kind = usual_type(values).str[1:]
    width = values.shape[1] if values.ndim > 1 else ""
    description = STAND_IN if stands_in else ""
    layout.add_extra_dimension(laspy.ExtraBytesParams(stored, f"{width}{kind}", description))
    return stored


def _column(name: str, index: int, cloud: PointCloud) -> Array:
    values = cloud.fields[name]
    return values.reshape(len(values), int(np.prod(values.shape[1:])))[:, index]


def _in_range(name: str, limits: Range, cloud: PointCloud) -> Array:
    return in_16_bits(cloud[name], limits)


def _angle(name: str, cloud: PointCloud) -> Array:
    return np.asarray(np.round(np.nan_to_num(cloud[name]) / _ANGLE_STEP).clip(-30_000, 30_000))


def _converted(chunks: Chunks, header: Any, places: dict[str, str]) -> Plan:
    """The standard dimensions that other tools look at, for fields on another scale than theirs."""
    fields, plan = chunks.first.fields, dict[str, tuple[str, Source]]()
    standard = set(header.point_format.standard_dimension_names)
    for role in ("colour", "intensity"):
        names = [name for name in fields_in_role(fields, role) if plain(name) in standard]
        is_held = all(places.get(name) == plain(name) for name in names)
        if role == "colour":  # a copy keeps 8 bits in 16 as they are
            is_held &= all(fields[name].dtype == np.uint16 for name in names)
            is_held &= not declared_range(role, chunks.first)
        elif is_held and names and fields[names[0]].dtype.kind == "f":
            is_held = chunks.range_of(role) != (0, 1)
        if not is_held and (limits := chunks.range_of(role)):
            plan |= {plain(name): (name, partial(_in_range, name, limits)) for name in names}
    for name in fields_in_role(fields, "scan angle") if "scan_angle" in standard else ():
        if plain(name) == "scananglerank":
            plan["scan_angle"] = name, partial(_angle, name)
    return plan


def plan_for(chunks: Chunks) -> tuple[Any, Plan, bool]:
    """The header, the plan, and whether the positions are on a grid that came with them."""
    import laspy

    first, plan = chunks.first, dict[str, tuple[str, Source]]()
    if isinstance(first.header, laspy.LasHeader):
        header = copy.deepcopy(first.header)
        known = by_field_name(header)
        places = {name: known[name.lower()].name for name in first.fields if name.lower() in known}
        for dropped in set(header.point_format.extra_dimension_names) - set(places.values()):
            header.point_format.remove_extra_dimension(dropped)
        keeps_grid, standard = is_on_grid(first.xyz, header), places
    else:
        (header, standard), keeps_grid = _new_header(chunks), False
        # Another tool's spelling fills the standard field, and stays as extra bytes too.
        plan = {place: (name, itemgetter(name)) for name, place in standard.items()}
        places = {name: place for name, place in standard.items() if name.lower() == place}
    if not keeps_grid:
        _choose_grid(header, chunks)
    _set_frame(header, first)
    converted = _converted(chunks, header, standard)
    for name, values in first.fields.items():
        if name in places or values.shape[1:] in ((), (2,), (3,)):
            place = places.get(name) or _add_dimension(header, name, values)
            plan[place] = name, itemgetter(name)
            continue
        for index in range(int(np.prod(values.shape[1:]))):
            place = _add_dimension(header, f"{name}_{index}", _column(name, index, first))
            plan[place] = name, partial(_column, name, index)
    for name in {"return_number", "number_of_returns"} - plan.keys():
        plan[name] = name, lambda cloud: np.ones(len(cloud), np.uint8)
    return header, plan | converted, keeps_grid
