"""Chooses the header of a file that is about to be written, and a dimension for each field."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...kernels import Array, warn
from ..chunks import Chunks
from ..cloud import PointCloud, plain
from ..colour import RGB, has_colour, in_16_bits, white_by_type
from .dimensions import STAND_IN, by_field_name, encoded

type Source = Callable[[PointCloud], Array]
type Plan = dict[str, tuple[str, Source]]
"""For each dimension that is filled: the field's name, and how to get its values from a chunk."""

_FEWEST_DECIMALS, _MOST_DECIMALS = 3, 9


def _is_exact(values: Array, decimals: int) -> bool:
    return all(
        (np.abs(np.round(part, decimals) - part) <= 4 * np.spacing(np.abs(part))).all()
        for part in (values[:100], values)
    )


def _new_header(chunks: Chunks) -> tuple[Any, dict[str, str]]:
    """A header that fits every chunk, and the standard dimension that holds each of some fields."""
    import laspy

    first = chunks.first
    number = 6 + has_colour(first) + (has_colour(first) and "nir" in first)
    header = laspy.LasHeader(version="1.4", point_format=number)
    header.global_encoding.wkt, header.generating_software = True, "mlx-lattice"
    if crs := first.crs:
        header.add_crs(crs)
    standard = {plain(name): dimension for name, dimension in by_field_name(header).items()}
    fitting = {name: standard[plain(name)] for name in first.fields if plain(name) in standard}
    low, high, decimals = np.full(3, np.inf), np.full(3, -np.inf), [_FEWEST_DECIMALS] * 3
    for chunk in chunks.ahead():
        check_finite(chunk)
        fitting = {n: d for n, d in fitting.items() if encoded(chunk.fields[n], d) is not None}
        for i, values in enumerate(chunk.xyz.T if len(chunk) else ()):
            low[i], high[i] = min(low[i], values.min()), max(high[i], values.max())
            while decimals[i] < _MOST_DECIMALS and not _is_exact(values, decimals[i]):
                decimals[i] += 1
    if np.isfinite(low).all():
        header.offsets = np.round(low / 2 + high / 2)
        finest = np.ceil(np.log10((high / 2 - low / 2 + 1) / 2e9))
        header.scales = np.array(
            [float(f"1e{e:.0f}") for e in np.maximum(finest, -np.array(decimals))]
        )
        if header.scales.max() > 0.01:
            warn(f"the points lie so far apart that LAS rounds them to {header.scales.max():g}")
    return header, {name: dimension.name for name, dimension in fitting.items()}


def check_finite(cloud: PointCloud) -> None:
    if not cloud.finite.all():
        raise ValueError("LAS cannot hold a point that is not finite; use .ply, .pcd or .npz")


def _add_dimension(header: Any, name: str, values: Array) -> str:
    import laspy
    from laspy.point.dims import OLD_LASPY_NAMES

    layout = header.point_format
    taken = {
        known.lower()
        for known in (*layout.dimension_names, *layout.dtype().names, *OLD_LASPY_NAMES)
    }
    stands_in = name.lower() in taken
    wanted = stored = f"extra_{name}" if stands_in else name
    for number in range(len(taken) + 1):
        if stored and len(stored.encode()) <= 32 and stored.lower() not in taken:
            break
        stored = wanted.encode()[: 28 if number else 32].decode(
            errors="ignore"
        ) + f"_{number}" * bool(number)
    if stored != wanted:
        warn(f"field {name!r} is written as {stored!r}, since LAS cannot hold its name")
    kind = {"b1": "u1", "f2": "f4"}.get(values.dtype.str[1:], values.dtype.str[1:])
    width = values.shape[1] if values.ndim > 1 else ""
    description = STAND_IN if stands_in and stored == wanted else ""
    layout.add_extra_dimension(laspy.ExtraBytesParams(stored, f"{width}{kind}", description))
    return stored


def _field(name: str, cloud: PointCloud) -> Array:
    return cloud.fields[name]


def _column(name: str, index: int, cloud: PointCloud) -> Array:
    values = cloud.fields[name]
    return values.reshape(len(values), int(np.prod(values.shape[1:])))[:, index]


def _colour(name: str, white: int, cloud: PointCloud) -> Array:
    return in_16_bits(cloud[name], white)


def plan_for(chunks: Chunks) -> tuple[Any, Plan]:
    import laspy

    first, plan = chunks.first, dict[str, tuple[str, Source]]()
    if isinstance(first.header, laspy.LasHeader):
        header = copy.deepcopy(first.header)
        known = by_field_name(header)
        places = {name: known[name.lower()].name for name in first.fields if name.lower() in known}
        wider = "red" in known and not known["red"].is_standard
        white = chunks.white() if wider else white_by_type(first)
        for dropped in set(header.point_format.extra_dimension_names) - set(places.values()):
            header.point_format.remove_extra_dimension(dropped)
    else:
        (header, standard), white = _new_header(chunks), chunks.white()
        # Another tool's spelling fills the standard field, and stays as extra bytes too.
        plan = {place: (name, partial(_field, name)) for name, place in standard.items()}
        places = {name: place for name, place in standard.items() if name.lower() == place}
        if white == 1:  # fractions are rounded in the standard field
            places = {name: place for name, place in places.items() if place not in RGB}
    for name, values in first.fields.items():
        if name in places or values.shape[1:] in ((), (2,), (3,)):
            plan[places.get(name) or _add_dimension(header, name, values)] = (
                name,
                partial(_field, name),
            )
            continue
        for index in range(int(np.prod(values.shape[1:]))):
            place = _add_dimension(header, f"{name}_{index}", _column(name, index, first))
            plan[place] = name, partial(_column, name, index)
    for name in {"return_number", "number_of_returns"} - plan.keys():
        plan[name] = name, lambda cloud: np.ones(len(cloud), np.uint8)
    if white and "red" in header.point_format.standard_dimension_names:
        plan |= {name: (name, partial(_colour, name, white)) for name in RGB}
    return header, plan
