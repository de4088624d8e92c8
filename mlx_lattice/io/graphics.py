"""The points of OBJ meshes, of COLMAP's models and of ``.splat`` files. These are only read."""

import struct
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..clouds.cloud import PointCloud
from ..clouds.description import Description
from ..clouds.roles import RGB
from .columns import from_columns
from .encoding import open_text
from .options import ReadOptions
from .problems import check_size
from .records import typed_rows

_OBJ_VERTICES = {3: (), 4: ("weight",), 6: RGB, 7: (*RGB, "alpha")}
_COLOUR = [(name, "u1") for name in RGB]
_COLMAP = np.dtype([("id", "<u8"), *((axis, "<f8") for axis in "xyz"), *_COLOUR, ("error", "<f8")])
_SPLAT = np.dtype(
    [
        *((axis, "<f4") for axis in "xyz"),
        ("scale", "<f4", 3),
        *_COLOUR,
        ("alpha", "u1"),
        ("rotation", "u1", 4),
    ]
)


def _cloud(records: np.ndarray, unread: tuple[str, ...] = ()) -> PointCloud:
    cloud = from_columns((name, records[name]) for name in records.dtype.names or ())
    return replace(cloud, description=Description(unread=unread))


def read_obj(path: Path, options: ReadOptions) -> PointCloud:
    rows, has_faces = [], False
    with open_text(path, options.encoding) as file:
        for line in file:
            statement, *rest = line.lstrip("\ufeff").split("#")[0].split(None, 1) or [""]
            has_faces |= statement == "f"
            rows += rest or [""] if statement == "v" else []
    widths = {len(row.split()) for row in rows}
    if len(widths) != 1 or (width := widths.pop()) not in _OBJ_VERTICES:
        raise ValueError("expected vertices as v x y z, all with a colour or all without")
    layout = np.dtype([(name, "f8") for name in (*"xyz", *_OBJ_VERTICES[width])])
    return _cloud(typed_rows(rows, layout), ("faces",) if has_faces else ())


def read_colmap(path: Path, options: ReadOptions) -> PointCloud:
    if path.suffix.lower() == ".txt":
        with open_text(path, options.encoding) as file:
            cells = (line.lstrip("\ufeff").split("#")[0].split()[:8] for line in file)
            return _cloud(typed_rows([" ".join(row) for row in cells if row], _COLMAP), ("tracks",))
    data, kept, place = path.read_bytes(), bytearray(), 8
    for _ in range(struct.unpack_from("<Q", data)[0]):
        kept += data[place : place + _COLMAP.itemsize]
        (views,) = struct.unpack_from("<Q", data, place + _COLMAP.itemsize)
        place += _COLMAP.itemsize + 8 + 8 * views
        check_size(place, len(data), "its points")
    return _cloud(np.frombuffer(kept, _COLMAP), ("tracks",))


def read_splat(path: Path, options: ReadOptions) -> PointCloud:
    if path.stat().st_size % _SPLAT.itemsize:
        raise ValueError(f"it is truncated: its bytes are not rows of {_SPLAT.itemsize}")
    return _cloud(np.fromfile(path, _SPLAT))
