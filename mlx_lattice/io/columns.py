"""From a file's columns to a cloud, and names for columns that have none."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..kernels import Array
from .cloud import PointCloud
from .colour import RGB
from .options import ReadOptions

NORMAL = ("nx", "ny", "nz")


def whole_within(columns: Iterable[Array], highest: int) -> bool:
    with np.errstate(invalid="ignore"):
        return all(((c == np.floor(c)) & (c >= 0) & (c <= highest)).all() for c in columns)


def _triple(columns: list[Array]) -> tuple[str, ...]:
    """The names of the first three, if they look like a colour or a normal."""
    if len(part := columns[:3]) < 3:
        return ()
    if whole_within(part, 65535):
        return RGB
    small = all((np.abs(c) <= 1.001).all() for c in part)
    return NORMAL if small and min(c.min() for c in part) < 0 else ()


def conventional_names(columns: list[Array], suffix: str) -> list[str]:
    """x, y, z, and then what the values suggest, read from the left.

    So a label column at the end changes no name before it.
    """
    names, rest = ["x", "y", "z"], columns[3:]
    # Three fractions may be a colour, a normal or anything else.
    fractions = len(rest) >= 3 and all(((c >= 0) & (c <= 1)).all() for c in rest[:3])
    if (suffix == ".pts" and len(rest) >= 4) or (rest and not _triple(rest) and not fractions):
        names.append("intensity")
    if suffix == ".pts" and len(rest) == 4:
        names += RGB
    while (triple := _triple(columns[len(names) :])) and triple[0] not in names:
        names += triple
        if triple == RGB and len(columns) > len(names) and (columns[len(names)] == 255).all():
            names.append("alpha")
    return names + [f"column_{i}" for i in range(len(names) + 1, len(columns) + 1)]


def numbers_its_points(columns: list[Array]) -> bool:
    """Whether the first column counts the rows, as in a surveyor's number, east, north, height."""
    first = columns[0]
    if len(columns) < 4 or len(first) < 5 or not whole_within([first], 2**53):
        return False
    return bool((np.diff(first) > 0).all() and all((c != np.floor(c)).any() for c in columns[1:4]))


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
    short = all(c in fields and fields[c].dtype.kind in "iuf" for c in "rgb")
    aliases = dict(zip("rgb", RGB)) if short and not fields.keys() & set(RGB) else {}
    fields = {
        aliases.get(name, name): np.require(values, values.dtype.newbyteorder("="), ["C", "O", "W"])
        for name, values in fields.items()
    }
    with np.errstate(invalid="ignore"):
        positions = np.stack(xyz, axis=1, dtype=np.float64)
    return PointCloud(positions, fields, aliases=tuple(aliases.items()))


def from_unnamed(columns: list[Array], names: list[str], options: ReadOptions) -> PointCloud:
    """A cloud from columns that the file does not name. Each is also ``column_4`` and so on."""
    if options.width not in (None, len(columns)):
        raise ValueError(f"it has {len(columns)} columns, not the {options.width} that were given")
    names = options.names or names
    cloud = from_columns(zip(names, columns))
    numbered = [(f"column_{i}", name) for i, name in enumerate(names, 1) if name in cloud.fields]
    return replace(cloud, aliases=(*cloud.aliases, *numbered))
