"""Files that hold several scans, each with the pose of its scanner: E57 and PTX."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ..clouds.cloud import PointCloud, joined
from ..kernels import Array, warn

SCAN = "scan"
"""The field that numbers each point's scan from 0, in a file that has several."""


@dataclass(frozen=True, eq=False)
class Station:
    """A scan's ``pose``, which is 4 x 4 and takes its own positions to the file's, and its grid."""

    pose: Array = field(default_factory=lambda: np.eye(4))
    name: str = ""
    grid: tuple[int, int] | None = None

    def to_file(self, xyz: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return np.asarray(xyz @ self.pose[:3, :3].T + self.pose[:3, 3])

    def to_scanner(self, xyz: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return np.asarray((xyz - self.pose[:3, 3]) @ np.linalg.inv(self.pose[:3, :3]).T)


class Header(NamedTuple):
    """The scans of a file."""

    stations: tuple[Station, ...]


def merged(scans: Sequence[PointCloud], header: Header) -> PointCloud:
    """One cloud of the scans, which are in their scanners' frames. A field that one lacks is 0."""
    kinds = {name: values.dtype for scan in scans for name, values in scan.fields.items()}
    if partly := [name for name in kinds if any(len(s) and name not in s.fields for s in scans)]:
        warn(f"only some scans have {', '.join(partly)}; the others get 0")
    parts = []
    for number, (scan, station) in enumerate(zip(scans, header.stations)):
        fields = {n: scan.fields.get(n, np.zeros(len(scan), kind)) for n, kind in kinds.items()}
        if len(scans) > 1:
            fields[SCAN] = np.full(len(scan), number, np.min_scalar_type(len(scans)))
        parts.append(PointCloud(station.to_file(scan.xyz), fields))
    return replace(joined(parts) if parts else PointCloud(np.zeros((0, 3))), header=header)


def has_stations(cloud: PointCloud) -> bool:
    """Whether ``scan`` numbers the header's stations, in order, so that the scans can be parted."""
    if not isinstance(cloud.header, Header) or SCAN not in cloud.fields:
        return False
    numbers = cloud.fields[SCAN]
    known = np.isin(numbers, np.arange(len(cloud.header.stations))).all()
    return bool(known and numbers.ndim == 1 and (numbers[1:] >= numbers[:-1]).all())


def parted(cloud: PointCloud) -> Iterator[tuple[Station, PointCloud]]:
    """The inverse of ``merged``. Any other cloud is one scan at the origin."""
    stations = cloud.header.stations if isinstance(cloud.header, Header) else ()
    if len(stations) > 1 and has_stations(cloud):
        numbers, rest = cloud.fields[SCAN], {n: v for n, v in cloud.fields.items() if n != SCAN}
        scans = [PointCloud(cloud.xyz, rest).select(numbers == i) for i in range(len(stations))]
    else:
        if len(stations) > 1:
            warn("the scans' poses are left out, because the points are no longer in their order")
        stations, scans = stations if len(stations) == 1 else (Station(),), [cloud]
    for station, scan in zip(stations, scans):
        yield station, replace(scan, xyz=station.to_scanner(scan.xyz))
