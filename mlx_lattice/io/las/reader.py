"""Reads the points of a LAS or LAZ file, a chunk at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...clouds.cloud import PointCloud
from ...clouds.description import Description, with_notes
from ...clouds.roles import plain
from ...kernels import warn
from ..chunks import POINTS
from ..options import ReadOptions
from ..problems import check_size
from .compression import decompressor, has_version_4
from .dimensions import STAND_IN, by_field_name, decoded
from .header import read_header
from .records import NOTES, kind_of

_MOST_BYTES = 2**27  # in a chunk, so that memory follows the points that really decode
_EMPTY_LAZ = 32  # bytes, more than the table of no chunks takes


def _described(header: Any, unread: list[str]) -> Description:
    described = Description(
        ranges={"colour": (np.dtype("u2"), None)},  # many files hold 8 bits in their 16
        unread=(*unread, *{"COPC octree" for record in header.vlrs if record.user_id == "copc"}),
        version=f"version {header.version}, point format {header.point_format.id}",
        extent=(header.mins - header.scales, header.maxs + header.scales, header.point_count),
        step=float(np.abs(header.scales).max()),
    )
    notes = (record.record_data_bytes() for record in header.vlrs if kind_of(record) == NOTES)
    return with_notes(described, next(notes, None))


def read(path: Path, options: ReadOptions, points: int | None) -> Iterator[PointCloud]:
    import laspy

    size = path.stat().st_size
    with open(path, "rb") as file:
        header, end = read_header(file, size, path if points else None)
        count, layout, start = header.point_count, header.point_format, header.offset_to_point_data
        dimensions = by_field_name(header)
        # laspy reads only the first record of descriptors, and has one name for what follows.
        aliases = [("extrabytes", [*dimensions][-1])] if header.has_later_descriptors else []
        if options.needed is not None and not aliases:
            needed = set(map(plain, options.needed))
            dimensions = {name: d for name, d in dimensions.items() if plain(name) in needed}
        unread, channels, is_version_4 = [], set[int](), has_version_4(header)
        aliases += [(d.name, name) for name, d in dimensions.items() if d.description == STAND_IN]
        least = max(layout.size, _EMPTY_LAZ) if header.are_points_compressed else layout.size
        if not count and end - start >= least:
            raise ValueError(f"its header counts no points, but {end - start} bytes follow it")
        if header.are_points_compressed and count:
            fill = decompressor(file, header, size, dimensions.values()).decompress_many
        else:
            fill = file.readinto
            check_size(count * layout.size, end - file.seek(start), f"{count} points")
            held, odd = divmod(end - start, layout.size)
            if held > count and not (odd or header.are_points_compressed):
                warn(f"{path} has room for {held} points, but its header counts {count}")
                unread.append(f"{held - count} points that the header does not count")
        described = _described(header, unread)
        header.vlrs.extract("LasZipVlr")
        step = min(points or POINTS, _MOST_BYTES // layout.size)
        for begin in range(0, max(count, 1), step):
            records = np.zeros(min(step, count - begin), layout.dtype())
            fill(records.view(np.uint8))
            xyz = np.empty((len(records), 3))
            with np.errstate(over="ignore"):
                for i, axis in enumerate("XYZ"):
                    xyz[:, i] = records[axis] * header.scales[i] + header.offsets[i]
            packed = laspy.PackedPointRecord(records, layout)
            channels.update(np.unique(packed["scanner_channel"]).tolist() if is_version_4 else ())
            if len(channels) > 1:
                raise ValueError("lazrs cannot read several scanner channels in LASzip's version 4")
            fields = {name: decoded(packed, dimension) for name, dimension in dimensions.items()}
            yield PointCloud(xyz, fields, header, tuple(aliases), described)
