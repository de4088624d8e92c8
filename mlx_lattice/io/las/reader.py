"""Reads the points of a LAS or LAZ file, a chunk at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...kernels import warn
from ..chunks import POINTS
from ..cloud import PointCloud, plain
from ..options import ReadOptions
from ..problems import check_size
from .compression import decompressor
from .dimensions import by_field_name, decoded
from .header import read_header

_MOST_BYTES = 2**27  # in a chunk, so that memory follows the points that really decode


def read(path: Path, options: ReadOptions, points: int | None) -> Iterator[PointCloud]:
    import laspy

    size = path.stat().st_size
    with open(path, "rb") as file:
        header, end = read_header(file, size, path if points else None)
        count, layout, start = header.point_count, header.point_format, header.offset_to_point_data
        dimensions = by_field_name(header)
        # laspy reads only the first record of descriptors, and has one name for what follows.
        aliases = (("extrabytes", [*dimensions][-1]),) if header.has_later_descriptors else ()
        if options.needed is not None and not aliases:
            needed = set(map(plain, options.needed))
            dimensions = {name: d for name, d in dimensions.items() if plain(name) in needed}
        if header.are_points_compressed and count:
            fill = decompressor(file, header, size, dimensions.values()).decompress_many
        else:
            fill = file.readinto
            check_size(count * layout.size, end - file.seek(start), f"{count} points")
            held, odd = divmod(end - start, layout.size)
            if held > count and not (odd or header.are_points_compressed):
                warn(f"{path} has room for {held} points, but its header counts {count}")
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
            fields = {name: decoded(packed, dimension) for name, dimension in dimensions.items()}
            yield PointCloud(xyz, fields, header, aliases)
