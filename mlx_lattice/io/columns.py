"""From a file's columns to a cloud, and names for columns that have none."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..clouds.cloud import PointCloud
from ..clouds.roles import NORMAL, RGB, TRIPLES
from ..kernels import Array
from .options import ReadOptions
from .records import Type

_COLOURS = tuple("rgb"), tuple(f"diffuse_{name}" for name in RGB)
_FEWEST_SHADES = 15  # a count of returns never goes higher


def whole_within(columns: Iterable[Array], highest: int) -> bool:
    with np.errstate(invalid="ignore"):
        return all(((c == np.floor(c)) & (c >= 0) & (c <= highest)).all() for c in columns)


def _is_colour(triple: list[Array]) -> bool:
    return whole_within(triple, 255) and all(c.max(initial=0) > _FEWEST_SHADES for c in triple)


def _is_normal(triple: list[Array]) -> bool:
    lengths = np.linalg.norm(np.array(triple, np.float64), axis=0)
    is_unit = np.allclose(lengths[lengths != 0], 1, atol=0.01)
    return bool(lengths.any()) and is_unit and not whole_within(triple, 1)


def conventional_names(columns: list[Array], suffix: str) -> list[str]:
    """x, y, z, and of the others only those that cannot be mistaken."""
    names = ["x", "y", "z", *(f"column_{i}" for i in range(4, len(columns) + 1))]
    is_opaque = len(columns) == 7 and suffix != ".pts" and (columns[6] == 255).all()
    if is_opaque and _is_colour(columns[3:6]):
        return ["x", "y", "z", *RGB, "alpha"]
    for triple, fits in (RGB, _is_colour), (NORMAL, _is_normal):
        starts = [i for i in range(3, len(columns) - 2) if fits(columns[i : i + 3])]
        starts = [4] if (suffix, len(columns), starts) == (".pts", 7, [3, 4]) else starts
        if len(starts) == 1:
            names[starts[0] : starts[0] + 3] = triple
    is_only_unnamed = names[3:4] == ["column_4"] and tuple(names[4:]) in ((), RGB, NORMAL)
    if suffix in (".pts", ".bin") and is_only_unnamed:
        names[3] = "intensity"
    return names


def numbers_its_points(columns: list[Array]) -> bool:
    """Whether the first column may be no x, as in a surveyor's number, east, north, height."""
    first = columns[0]
    if len(columns) < 4 or len(first) < 3 or not whole_within([first], 2**53):
        return False
    return len(np.unique(first)) == len(first) and all((c % 1).any() for c in columns[1:3])


def _native(values: Array) -> Type:
    return values.dtype if values.dtype.isnative else values.dtype.newbyteorder("=")


def from_columns(columns: Iterable[tuple[str, Array]]) -> PointCloud:
    """A cloud from a file's named columns, among which are x, y and z in any case."""
    fields: dict[str, Array] = {}
    for name, values in columns:
        if name.lower() in fields:
            raise ValueError(f"two columns are named {name!r}")
        if name != "_":
            fields[name.lower()] = values
    if missing := [axis for axis in "xyz" if axis not in fields]:
        raise ValueError(f"there is no {missing[0]!r} column among {', '.join(fields) or 'none'}")
    xyz = [fields.pop(axis) for axis in "xyz"]
    if any(axis.ndim != 1 or axis.dtype.kind not in "iuf" for axis in xyz):
        raise ValueError("x, y and z must each be one number per point")
    aliases: dict[str, str] = {}
    for names in _COLOURS:
        is_colour = all(c in fields and fields[c].dtype.kind in "iuf" for c in names)
        if is_colour and not (aliases or fields.keys() & set(RGB)):
            aliases = dict(zip(names, RGB))
    for name, names in TRIPLES.items():
        is_triple = name in fields and fields[name].shape[1:] == (3,)
        if is_triple and not fields.keys() & {*names, *aliases}:
            fields |= dict(zip(names, fields[name].T))
    fields = {
        aliases.get(name, name): np.require(values, _native(values), ["C", "O", "W"])
        for name, values in fields.items()
    }
    with np.errstate(invalid="ignore"):
        positions = np.stack(xyz, axis=1, dtype=np.float64)
    return PointCloud(positions, fields, aliases=tuple(aliases.items()))


def from_unnamed(columns: list[Array], names: list[str], options: ReadOptions) -> PointCloud:
    """A cloud from columns that the file does not name. Each is also ``column_4`` and so on."""
    if options.width not in (None, len(columns)):
        raise ValueError(f"it has {len(columns)} columns, not the {options.width} that were given")
    if not options.names and numbers_its_points(columns):
        told = ",".join(["id", "x", "y", "z", *names[4:]])
        raise ValueError(
            f"it is ambiguous whether its first column is x or numbers the points; name the "
            f"columns, as in `columns='{told}'`"
        )
    names = options.names or names
    cloud = from_columns(zip(names, columns))
    numbered = [(f"column_{i}", name) for i, name in enumerate(names, 1) if name in cloud.fields]
    return replace(cloud, aliases=(*cloud.aliases, *numbered))
