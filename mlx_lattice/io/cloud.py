"""The point cloud that every reader returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..kernels import Array


@dataclass(eq=False)
class PointCloud:
    """``(N, 3)`` float64 positions, and named arrays with one row per point.

    Readers give names in lower case, and ``cloud[name]`` ignores case. ``header`` is what
    ``write_points`` keeps in the same format: a LAS file's laspy header, with its scales and CRS,
    or a PCD file's ``width``, ``height`` and ``viewpoint``.
    """

    xyz: Array
    fields: dict[str, Array] = field(default_factory=dict)
    header: Any = None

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

    def __contains__(self, name: str) -> bool:
        return any(known.lower() == name.lower() for known in self.fields)

    def __getitem__(self, name: str) -> Array:
        for known, values in self.fields.items():
            if known.lower() == name.lower():
                return values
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

    def select(self, rows: Array) -> "PointCloud":
        """The points at these row numbers or under this mask."""
        return PointCloud(self.xyz[rows], {k: v[rows] for k, v in self.fields.items()}, self.header)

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


def conventional_names(columns: list[Array], suffix: str) -> list[str]:
    """Names for columns that have none: x, y, z, then what the count and the values suggest."""

    def colours(part: list[Array]) -> bool:
        return all(((c == np.floor(c)) & (c >= 0) & (c <= 65535)).all() for c in part)

    rest, rgb = columns[3:], ["red", "green", "blue"]
    names = [f"column_{i}" for i in range(4, len(columns) + 1)]
    if len(rest) == 1:
        names = ["intensity"]
    elif len(rest) == 3 and colours(rest):
        names = rgb
    elif (
        len(rest) == 3
        and all((np.abs(c) <= 1.001).all() for c in rest)
        and min(c.min() for c in rest) < 0
    ):
        names = ["nx", "ny", "nz"]
    elif len(rest) == 4 and suffix == ".pts":
        names = ["intensity", *rgb]
    elif len(rest) == 4 and colours(rest) and (rest[3] == 255).all():
        names = [*rgb, "alpha"]
    return ["x", "y", "z", *names]


def from_columns(columns: Iterable[tuple[str, Array]]) -> PointCloud:
    """A cloud from a file's named columns, among which are x, y and z in any case."""
    fields: dict[str, Array] = {}
    for name, values in columns:
        if name.lower() in fields:
            raise ValueError(f"two columns are named {name!r}")
        fields[name.lower()] = np.array(values, values.dtype.newbyteorder("="))
    if missing := [axis for axis in "xyz" if axis not in fields]:
        raise ValueError(f"there is no {missing[0]!r} column among {', '.join(fields) or 'none'}")
    xyz = [fields.pop(axis) for axis in "xyz"]
    if any(axis.ndim != 1 or axis.dtype.kind not in "iuf" for axis in xyz):
        raise ValueError("x, y and z must each be one number per point")
    with np.errstate(invalid="ignore"):
        return PointCloud(np.stack(xyz, axis=1, dtype=np.float64), fields)


def as_records(columns: dict[str, Array], types: Iterable[str]) -> Array:
    """Little-endian records, in the first of ``types`` that holds each column exactly."""
    fitted, allowed = {}, [np.dtype(f"<{kind}") for kind in types]
    for name, values in columns.items():
        if not name.isascii() or name.split() != [name]:
            raise ValueError(f"this format needs field names in ASCII without spaces, got {name!r}")
        candidates = [values.dtype] if values.dtype in allowed else allowed
        with np.errstate(all="ignore"):
            exact = (
                kind
                for kind in candidates
                if values.dtype.kind in "iuf"
                and np.array_equal(values.astype(kind).astype(values.dtype), values, equal_nan=True)
                and np.array_equal(values.astype(kind), values, equal_nan=True)
            )
            kind = next(exact, None)
        if kind is None:
            raise ValueError(f"this format has no type that holds field {name!r} ({values.dtype})")
        fitted[name] = kind
    records = np.empty(len(columns["x"]), list(fitted.items()))
    for name, values in columns.items():
        records[name] = values
    return records


def check_size(promised: int, available: int, what: str) -> None:
    if promised > available:
        raise ValueError(
            f"it is truncated, or its header is wrong: {what} need {promised} bytes, "
            f"but {max(available, 0)} remain"
        )
