"""Leica's PTX: for each scan a grid, a pose, and a line for every cell of the grid."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..clouds.cloud import PointCloud
from ..clouds.roles import RGB, fields_in_role, in_16_bits, shares
from ..kernels import Array
from .chunks import Chunks
from .encoding import open_text
from .options import ReadOptions
from .stations import SCAN, Header, Station, has_stations, merged, parted

_WIDTHS = {3: (), 4: ("intensity",), 6: RGB, 7: ("intensity", *RGB)}
_NO_INTENSITY = 0.5
_BLOCK = 2**16  # lines


def _numbers(line: str, counts: tuple[int, ...]) -> list[float]:
    cells = line.split()
    if len(cells) not in counts:
        raise ValueError(f"it is truncated, or {line.strip()!r} is not a line of a PTX header")
    return [float(cell) for cell in cells]


def _rows(lines: Iterator[str], count: int) -> Array:
    """A cell without a return may lack the colour that the others have."""
    parts, done = [np.zeros((0, 4))], 0
    while done < count and (block := list(islice(lines, min(_BLOCK, count - done)))):
        widths = [len(line.split()) for line in block]
        widest, done = max(widths), done + len(block)
        part = np.loadtxt([line + " 0" * (widest - w) for line, w in zip(block, widths)], ndmin=2)
        parts.append(np.column_stack([widths, part]))
    if done < count:
        raise ValueError(f"it is truncated: a scan has {done} of its {count} points")
    widest = max(part.shape[1] for part in parts)
    rows = np.concatenate([np.pad(part, ((0, 0), (0, widest - part.shape[1]))) for part in parts])
    if widest - 1 not in _WIDTHS or (rows[rows[:, 1:4].any(axis=1), 0] != widest - 1).any():
        raise ValueError("its points must all have x, y, z and intensity, with or without colour")
    return rows[:, 1:]


def _scan(first: str, lines: Iterator[str]) -> tuple[Station, PointCloud]:
    head = [first, *islice(chain(lines, [""] * 9), 9)]
    if not all(line.strip().isdecimal() for line in head[:2]):
        raise ValueError(f"expected a scan's columns and rows, got {head[0].strip()!r}")
    for line in head[2:6]:
        _numbers(line, (3,))
    pose = np.array([_numbers(line, (4,)) for line in head[6:]]).T  # stored for row vectors
    if not np.isfinite(pose).all() or abs(np.linalg.det(pose[:3, :3])) < 1e-12:
        raise ValueError("a scan's pose is damaged")
    if pose[3, :3].any():
        raise ValueError("a scan's pose has its translation in the last column, not the last row")
    grid = int(head[0]), int(head[1])
    rows = _rows(lines, grid[0] * grid[1])
    fields = dict(zip(_WIDTHS[rows.shape[1]], np.ascontiguousarray(rows.T[3:])))
    for name in fields.keys() & set(RGB):
        if np.isin(fields[name], np.arange(256)).all():
            fields[name] = fields[name].astype(np.uint8)
    xyz = np.where(rows[:, :3].any(axis=1, keepdims=True), rows[:, :3], np.nan)
    return Station(pose, grid=grid), PointCloud(xyz, fields)


def read(path: Path, options: ReadOptions) -> PointCloud:
    with open_text(path, options.encoding) as file:
        lines = filter(None, (line.replace(",", ".").strip("\ufeff\x1a \t\n") for line in file))
        scans = [_scan(first, lines) for first in lines]
    if not scans:
        raise ValueError("it holds no scan")
    return merged([scan for _, scan in scans], Header(tuple(station for station, _ in scans)))


def places(cloud: PointCloud, path: Path) -> tuple[str, ...]:
    held = (*fields_in_role(cloud.fields, "intensity"), *fields_in_role(cloud.fields, "colour"))
    return (*held, SCAN) if has_stations(cloud) else held


def write(file: BinaryIO, chunks: Chunks) -> None:
    ranges = {role: chunks.range_of(role) for role in ("intensity", "colour")}
    cloud, fields = chunks.whole(), dict[str, Array]()
    for role, limits in ranges.items():
        names = fields_in_role(cloud.fields, role)
        if names and not limits:
            chunks.lose(f"its {role}, which is on no usual scale", names)
        if limits and role == "colour":
            wide = np.array([in_16_bits(cloud[name], limits) for name in names])
            fields |= dict(zip(RGB, wide >> 8))
            if ((wide % 256 > 0) & (wide % 257 > 0)).any():
                chunks.lose("the lower 8 bits of its colour", names)
        if limits and role == "intensity":
            fields[role] = shares(cloud[names[0]], limits)
    cloud.fields = fields | ({SCAN: cloud[SCAN]} if SCAN in cloud else {})
    for station, scan in parted(cloud):
        if (scan.xyz == 0).all(axis=1).any():
            chunks.lose("a point at the scanner, which PTX takes for a ray with no return")
        is_whole = station.grid and np.prod(station.grid) == len(scan)
        grid = station.grid if station.grid and is_whole else (len(scan), 1)
        matrix = station.pose.T.tolist()
        head = [grid[:1], grid[1:], matrix[3][:3], *(row[:3] for row in matrix[:3]), *matrix]
        columns = [
            *np.where(scan.finite[:, None], scan.xyz, 0).T,
            scan["intensity"] if "intensity" in scan else np.full(len(scan), _NO_INTENSITY),
            *(scan[name] for name in RGB if name in scan),
        ]
        points = chain.from_iterable(
            zip(*(values[begin : begin + _BLOCK].tolist() for values in columns))
            for begin in range(0, len(scan), _BLOCK)
        )
        file.writelines(f"{' '.join(map(str, row))}\n".encode() for row in chain(head, points))
