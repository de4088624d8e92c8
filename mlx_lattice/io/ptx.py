"""Leica's PTX: for each scan a grid, a pose, and a line for every cell of the grid."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..kernels import Array, warn
from .chunks import Chunks
from .cloud import PointCloud
from .colour import RGB, has_colour, in_8_bits
from .encoding import file_encoding
from .options import ReadOptions
from .records import not_numbers
from .stations import SCAN, Header, Station, has_stations, merged, parted

_WIDTHS = {3: (), 4: ("intensity",), 6: RGB, 7: ("intensity", *RGB)}
_NO_INTENSITY = 0.5
_BLOCK = 2**16  # lines


def _numbers(line: str, counts: tuple[int, ...]) -> list[float]:
    if len(cells := line.split()) not in counts:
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
    with open(path, encoding=options.encoding or file_encoding(path), errors="replace") as file:
        lines = filter(None, (line.replace(",", ".").strip("\ufeff\x1a \t\n") for line in file))
        scans = [_scan(first, lines) for first in lines]
    if not scans:
        raise ValueError("it holds no scan")
    return merged([scan for _, scan in scans], Header(tuple(station for station, _ in scans)))


def unheld(cloud: PointCloud, path: Path) -> list[str]:
    names = ("intensity", *RGB * has_colour(cloud), *[SCAN] * has_stations(cloud))
    held = {cloud.field_name(name) for name in names} - set(not_numbers(cloud.fields))
    return [name for name, values in cloud.fields.items() if name not in held or values.ndim > 1]


def write(file: BinaryIO, chunks: Chunks, path: Path) -> None:
    white, cloud = chunks.white(), chunks.whole()
    if has_colour(cloud) and white != 255:
        if not white:
            raise ValueError("PTX holds colours from 0 to 255, and these fit no such range")
        warn("red, green and blue are cut to the 8 bits that PTX holds")
    scale = 1.0
    if "intensity" in cloud and (highest := cloud["intensity"].max(initial=0)) > 1:
        scale = 1 / (255 if highest <= 255 else max(65535, float(highest)))
        warn(f"intensity is divided by {1 / scale:g}, since PTX holds it from 0 to 1")
    for station, scan in parted(cloud):
        if (scan.xyz == 0).all(axis=1).any():
            warn("PTX takes a point at the scanner's own position for one without a return")
        grid = (
            station.grid if station.grid and np.prod(station.grid) == len(scan) else (len(scan), 1)
        )
        matrix = station.pose.T.tolist()
        head = [grid[:1], grid[1:], matrix[3][:3], *(row[:3] for row in matrix[:3]), *matrix]
        columns = [
            *np.where(scan.finite[:, None], scan.xyz, 0).T,
            scan["intensity"] * scale if "intensity" in scan else np.full(len(scan), _NO_INTENSITY),
            *(in_8_bits(scan[name], white) for name in RGB if white),
        ]
        points = chain.from_iterable(
            zip(*(values[begin : begin + _BLOCK].tolist() for values in columns))
            for begin in range(0, len(scan), _BLOCK)
        )
        file.writelines(f"{' '.join(map(str, row))}\n".encode() for row in chain(head, points))
