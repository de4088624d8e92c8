"""The point cloud that every reader returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..kernels import Array
from .crs import Frame, Units, frame_in_records
from .description import Description, Range, Role
from .roles import (
    FIXED_RANGES,
    NORMAL_ALIASES,
    SPELLINGS,
    TYPED_RANGES,
    fields_in_role,
    plain,
    range_by_values,
)


@dataclass(eq=False)
class PointCloud:
    """``(N, 3)`` float64 positions, and named arrays with one row per point.

    ``cloud[name]`` gives a field. It ignores case, and takes a space and an underscore alike.

    Args:
        xyz: The positions. A point that the scanner marked as invalid has NaN.
        fields: Arrays of ``N`` rows by name. Readers give names in lower case.
        header: What ``write_points`` keeps in the same format: a LAS file's laspy header with its
            scales and CRS, a PCD file's grid and viewpoint, or the poses of E57 and PTX scans.
        aliases: Pairs of another name and the field that it stands for, such as ``r`` for ``red``.
        description: What the file declares of its points, in any format.
    """

    xyz: Array
    fields: dict[str, Array] = field(default_factory=dict)
    header: Any = None
    aliases: tuple[tuple[str, str], ...] = ()
    description: Description = field(default_factory=Description)

    def __post_init__(self) -> None:
        with np.errstate(invalid="ignore"):
            self.xyz = np.asarray(self.xyz, np.float64)
        if self.xyz.ndim != 2 or self.xyz.shape[1] != 3:
            raise ValueError(f"xyz must have shape (N, 3), got {self.xyz.shape}")
        self.fields = {name: np.asarray(values) for name, values in self.fields.items()}
        for name, values in self.fields.items():
            if name.lower() in ("x", "y", "z"):
                raise ValueError(f"a field may not be named {name!r}; positions belong in xyz")
            if values.ndim == 0 or len(values) != len(self):
                raise ValueError(f"field {name!r} needs {len(self)} rows, got shape {values.shape}")

    def __len__(self) -> int:
        return len(self.xyz)

    def field_name(self, name: str) -> str | None:
        """The key in ``fields`` that ``cloud[name]`` reads, or None if there is none."""
        others = NORMAL_ALIASES | dict(self.aliases)
        for wanted in (name.lower(), others.get(name.lower(), name).lower()):
            alike = [
                k for k in self.fields if k.lower().replace(" ", "_") == wanted.replace(" ", "_")
            ]
            if alike:
                return min(alike, key=lambda known: known.lower() != wanted)
        return None

    def __contains__(self, name: str) -> bool:
        return self.field_name(name) is not None

    def __getitem__(self, name: str) -> Array:
        if not isinstance(name, str):
            raise ValueError(
                "a cloud is no array: positions are cloud.xyz, and rows cloud.select()"
            )
        if (known := self.field_name(name)) is not None:
            return self.fields[known]
        raise ValueError(
            f"there is no field {name!r}; the fields are {', '.join(self.fields) or 'none'}"
        )

    def __repr__(self) -> str:
        return f"PointCloud(points={len(self)}, fields={list(self.fields)})"

    @property
    def finite(self) -> Array:
        """Which points have a position."""
        return (
            np.isfinite(self.xyz[:, 0]) & np.isfinite(self.xyz[:, 1]) & np.isfinite(self.xyz[:, 2])
        )

    @property
    def frame(self) -> Frame:
        """What the positions mean: as the description says, or else a laspy header."""
        if self.description.frame is None and hasattr(self.header, "vlrs"):
            return frame_in_records(self.header)
        return self.description.frame or Frame()

    @property
    def crs(self) -> Any:
        """The coordinate reference system that the file names, as a ``pyproj.CRS``, or None."""
        return self.frame.crs

    @property
    def units(self) -> Units:
        """The horizontal and the vertical unit. Each is None where the file does not tell it."""
        return self.frame.units

    @property
    def roles(self) -> dict[str, Role]:
        """The fields that are colour, intensity, normals, time, scan angle and labels."""
        found = {role: fields_in_role(self.fields, role) for role in SPELLINGS}
        return {role: Role(own, range_of(role, self, [self])) for role, own in found.items() if own}

    def select(self, rows: Array | slice) -> "PointCloud":
        """The points at these row numbers, in this slice or under this mask."""
        fields = {name: values[rows] for name, values in self.fields.items()}
        return replace(self, xyz=self.xyz[rows], fields=fields)

    def columns(self) -> dict[str, Array]:
        """x, y, z and the fields as vectors; a field with several values becomes ``name_0``, ..."""
        columns = dict(zip("xyz", self.xyz.T))
        for name, values in self.fields.items():
            parts = values.reshape(len(values), int(np.prod(values.shape[1:]))).T
            for i, part in enumerate(parts):
                key = name if values.ndim == 1 else f"{name}_{i}"
                if key in columns:
                    raise ValueError(f"two fields would both be written as {key!r}")
                columns[key] = part.astype(np.uint8) if part.dtype == bool else part
        return columns


def joined(clouds: Iterable[PointCloud]) -> PointCloud:
    """The points of one or more clouds that have the same fields, under the first one's header.

    The clouds are emptied of their fields on the way, which halves the memory.
    """
    parts = list(clouds)
    if len(parts) == 1:
        return parts[0]
    fields = {
        name: np.concatenate([part.fields.pop(name) for part in parts])
        for name in list(parts[0].fields)
    }
    return replace(parts[0], xyz=np.concatenate([part.xyz for part in parts]), fields=fields)


def declared_range(role: str, cloud: PointCloud) -> Range | None:
    """The range that the file, a field's name or a colour's type tells."""
    names = fields_in_role(cloud.fields, role)
    kinds = {cloud.fields[name].dtype for name in names}
    kind, limits = cloud.description.ranges.get(role, (None, None))
    if kinds == {kind}:
        return limits
    if role == "colour" and len(kinds) == 1:
        return TYPED_RANGES.get(kinds.pop().name)
    return FIXED_RANGES.get(plain(names[0])) if names else None


def range_of(role: str, first: PointCloud, chunks: Iterable[PointCloud]) -> Range | None:
    """The declared range, or else for colour and intensity the usual one that holds the values."""
    names, declared = fields_in_role(first.fields, role), declared_range(role, first)
    if declared or not names or role not in ("colour", "intensity"):
        return declared
    return range_by_values(chunk.fields[name] for chunk in chunks for name in names)


def have_same_points(first: PointCloud, second: PointCloud) -> bool:
    """Writing may round positions, but by far less than the bulk of the points spreads."""
    if len(first) != len(second) or (first.finite != second.finite).any():
        return False
    xyz = second.xyz[second.finite]
    spread = np.ptp(np.quantile(xyz, [0.25, 0.75], axis=0), axis=0).max() if len(xyz) else 0
    rounding = first.description.step + second.description.step
    return np.allclose(first.xyz[first.finite], xyz, rtol=0, atol=1e-3 * spread + 1e-6 + rounding)
