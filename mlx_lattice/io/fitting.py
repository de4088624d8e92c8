"""What a format can do, and the steps that bring a cloud within that."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..clouds.cloud import PointCloud, declared_range
from ..clouds.crs import METRE, Frame, Units
from ..clouds.description import Range
from ..clouds.roles import TRIPLES, TYPED_RANGES, fields_in_role, range_by_values, shares
from ..clouds.units import metres_per_unit
from .chunks import Chunks
from .options import ReadOptions
from .records import as_text, unpacked_colour

WORDS = r"(?!_$)[ !\"$-~]+"
"""The names that a header of ASCII words holds. A space becomes an underscore, and reads alike."""

_SHORT_NAME = 28  # characters, which every format holds


@dataclass(frozen=True)
class Format:
    """All that a format can do.

    Attributes:
        read: Gives at least one chunk. Its number is the points wanted in each, or None for all.
        write: None if the format is only read.
        streams: Whether memory is independent of a file's size.
        kinds: NumPy's kinds of the fields that it holds.
        names: A pattern of the names that it holds.
        places: Gives the names of all that it has a place for, if its fields are fixed.
        holds_nan: Whether a point may lack a position.
        frame: Where the CRS goes: ``'inside'``, inside and in ``'metres'``, or ``'beside'``.
        ranges: What tells those of colour and intensity: the ``'values'``, for colour the
            ``'types'`` too, or its own ``'limits'``.
        normals: Its names for them, if it has any.
    """

    read: Callable[[Path, ReadOptions, int | None], Iterator[PointCloud]]
    write: Callable[[BinaryIO, Chunks], None] | None = None
    streams: bool = False
    kinds: str = "biuf"
    names: str = r"(?!_$)(?s:.+)"
    places: Callable[[PointCloud, Path], tuple[str, ...]] | None = None
    holds_nan: bool = True
    frame: str = "inside"
    ranges: str = "types"
    normals: tuple[str, ...] = ()


def _renamed(names: dict[str, str], cloud: PointCloud) -> PointCloud:
    """A field whose new name is empty is left out."""
    pairs = ((names.get(name, name), values) for name, values in cloud.fields.items())
    return replace(cloud, fields={name: values for name, values in pairs if name})


def _with_text(cloud: PointCloud) -> PointCloud:
    loose = {name: v for name, v in cloud.fields.items() if v.dtype.kind in "OT" and v.ndim == 1}
    texts = {n: as_text(v) for n, v in loose.items() if all(isinstance(c, str) for c in v)}
    return replace(cloud, fields=cloud.fields | texts)


def _repeats(cloud: PointCloud, name: str, held: Collection[str]) -> bool:
    """Whether a field is only three others side by side, or packed as PCL's colour."""
    parts, values = TRIPLES.get(name, ()), cloud.fields[name]
    if not parts or not set(parts) <= set(held) or values.dtype.kind not in "iuf":
        return False
    whole = unpacked_colour(values) if values.ndim == 1 else values
    return np.array_equal(whole, np.column_stack([cloud[part] for part in parts]), equal_nan=True)


def _fit_fields(chunks: Chunks, target: Format) -> None:
    chunks.apply(_with_text)
    first, names, taken = chunks.first, dict[str, str](), set[str]()
    held = target.places(first, chunks.path) if target.places else first.fields
    kinds = {name: values.dtype.kind for name, values in first.fields.items()}
    unheld = [name for name in kinds if name not in held or kinds[name] not in target.kinds]

    def checked(cloud: PointCloud) -> PointCloud:
        if lost := [name for name in unheld if not _repeats(cloud, name, held)]:
            chunks.lose(f"the fields {', '.join(lost)}", lost)
        return cloud

    chunks.apply(checked)
    normals = fields_in_role(first.fields, "normals")
    if not first.fields.keys() & set(target.normals):
        names |= dict(zip(normals, target.normals))
    for name in (name for name in first.fields if name not in unheld):
        alike = name.lower().replace(" ", "_")
        if alike in taken or not re.fullmatch(target.names, name):
            chunks.lose(f"the name {name!r}", [name])
            names[name] = f"field{len(taken)}_{re.sub('[^a-z0-9]', '_', alike)}"[:_SHORT_NAME]
        taken.add(alike)
    chunks.apply(partial(_renamed, names | dict.fromkeys(unheld, "")))


def _in_usual_range(role: str, limits: Range, cloud: PointCloud) -> PointCloud:
    """As bytes if it is their range, and otherwise as fractions."""
    fields, ranges = dict(cloud.fields), dict(cloud.description.ranges)
    for name in fields_in_role(fields, role):
        is_bytes = limits == (0, 255) and fields[name].dtype == np.uint16
        fields[name] = (
            fields[name].clip(0, 255).astype("u1") if is_bytes else shares(fields[name], limits)
        )
    ranges.pop(role, None)
    return replace(cloud, fields=fields, description=replace(cloud.description, ranges=ranges))


def _fit_range(chunks: Chunks, target: Format, role: str) -> None:
    """Change the values that would be read with another range than their own."""
    first, names = chunks.first, fields_in_role(chunks.first.fields, role)
    if not (names and len(first)) or target.ranges == "limits":
        return
    seen = TYPED_RANGES.get(first[names[0]].dtype.name)
    if seen and role == "colour" and target.ranges == "types":
        limits = chunks.range_of(role)
    else:
        limits, seen = declared_range(role, first), range_by_values(first[name] for name in names)
        if limits and limits != seen:  # a later chunk may reach higher
            seen = range_by_values(chunk[name] for chunk in chunks.ahead() for name in names)
    if limits and limits != seen:
        chunks.apply(partial(_in_usual_range, role, limits))


def _fit_frame(chunks: Chunks, target: Format) -> None:
    frame = chunks.first.frame
    if target.frame == "metres" and any(unit and unit.metres != 1 for unit in frame.units):
        if frame.crs and frame.crs.is_geographic:
            raise ValueError("its positions are in degrees, and this format's unit is the metre")
        metres = metres_per_unit(chunks.first, None)
        described = replace(chunks.first.description, frame=Frame(frame.crs, Units(METRE, METRE)))
        chunks.apply(lambda cloud: replace(cloud, xyz=cloud.xyz * metres, description=described))


def fit(chunks: Chunks, target: Format) -> None:
    """Convert what can be converted exactly, and ``lose`` the rest."""

    def placed(cloud: PointCloud) -> PointCloud:
        if cloud.finite.all():
            return cloud
        chunks.lose("the points whose position is not finite")
        return cloud.select(cloud.finite)

    if not target.holds_nan:
        chunks.apply(placed)
    _fit_fields(chunks, target)
    _fit_frame(chunks, target)
    for role in ("colour", "intensity"):
        _fit_range(chunks, target, role)
