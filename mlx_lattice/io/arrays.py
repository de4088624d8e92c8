"""NumPy's NPY and NPZ, never unpickled."""

import math
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np

from ..clouds.cloud import PointCloud
from ..clouds.description import MARK, Description, notes_for, with_notes
from ..kernels import Array, warn
from .chunks import Chunks
from .columns import conventional_names, from_columns, from_unnamed
from .options import ReadOptions
from .problems import check_size

NAMES = rf"(?i)(?!(_|\.|xyz|{MARK})$)[^/\0]+"
"""Those of the fields of an archive."""

_POSITIONS = ("xyz", "points", "coords", "coord", "positions", "pos", "vertices", "verts")
_MESH = re.compile(r"(?i)face|tri|edge|quad|poly|cell|tet")
DEFLATE_BEST_RATIO = 1032


class Header(NamedTuple):
    """The arrays of an archive that do not have a row for each point, such as a pose."""

    others: dict[str, Array]


def _npy(file: IO[bytes], size: int) -> Array:
    npy: Any = np.lib.format
    old = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise ValueError(
            "it holds pickled Python objects, which are never loaded; save plain arrays"
        )
    check_size(math.prod(shape) * dtype.itemsize, size - file.tell(), f"values of shape {shape}")
    file.seek(0)
    array: Array = npy.read_array(file, allow_pickle=False)
    return array


def load_npy(path: Path) -> Array:
    with open(path, "rb") as file:
        return _npy(file, path.stat().st_size)


def _cloud(array: Array, options: ReadOptions) -> PointCloud:
    if array.dtype.names:
        return from_columns((name, array.reshape(-1)[name]) for name in array.dtype.names)
    if array.ndim == 3 and array.shape[2] <= 32 and array.shape[1] > 4:  # an image of points
        array = array.reshape(-1, array.shape[2])
    if array.ndim != 2 or array.shape[1] < 3 or array.dtype.kind not in "iuf":
        raise ValueError(
            f"expected numbers of shape (N, 3 or more) or an image, got {array.dtype} {array.shape}"
        )
    if array.shape[1] > (32 if len(array) in (3, 4) else 1024):
        raise ValueError(f"its shape {array.shape} looks transposed; expected one row per point")
    columns = list(array.T)
    return from_unnamed(columns, conventional_names(columns, ".npy"), options)


def read_npy(path: Path, options: ReadOptions) -> PointCloud:
    return _cloud(load_npy(path), options)


def read_npz(path: Path, options: ReadOptions) -> PointCloud:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if entry.file_size > DEFLATE_BEST_RATIO * path.stat().st_size:
                raise ValueError(f"its entry {entry.filename} promises more than the file can hold")
            with archive.open(entry) as file:
                arrays[entry.filename.removesuffix(".npy")] = _npy(file, entry.file_size)
    return from_arrays(arrays, str(arrays.pop(MARK, "")), path, options)


def from_arrays(
    arrays: dict[str, Array], notes: str, path: Path, options: ReadOptions
) -> PointCloud:
    """From an archive's arrays by name."""
    found = [name for name in arrays if name.lower() in _POSITIONS or len(arrays) == 1]
    if len(found) > 1 and "xyz" not in found:
        raise ValueError(
            f"it is ambiguous whether {' or '.join(found)} holds the positions; name one xyz"
        )
    if found:
        positions = arrays.pop("xyz" if "xyz" in found else found[0])
        base, grid = _cloud(positions, options), positions.shape[:-1]
        for name, values in arrays.items() if len(grid) == 2 else ():
            if values.shape[:2] == grid:
                arrays[name] = values.reshape(-1, *values.shape[2:])
    else:
        axes = [name for name in arrays if name.lower() in ("x", "y", "z")]
        base = from_columns((name, arrays.pop(name)) for name in axes or list(arrays))
    others = {name: a for name, a in arrays.items() if a.shape[:1] != (len(base),)}
    for name, values in others.items():
        if values.size > 16 and not _MESH.search(name):  # less is a pose, an origin or the like
            warn(
                f"{name!r} in {path} is no field: it has {len(values)} rows for {len(base)} points"
            )
    fields = [(name, values) for name, values in arrays.items() if name not in others]
    cloud = from_columns([*zip("xyz", base.xyz.T), *base.fields.items(), *fields])
    # Faces count rows, which may be selected or reordered before they are written again.
    unread = tuple(filter(_MESH.search, others))
    kept = {name: values for name, values in others.items() if name not in unread}
    cloud.header, cloud.aliases = Header(kept) if kept else None, cloud.aliases + base.aliases
    return replace(cloud, description=with_notes(Description(unread=unread), notes))


def to_arrays(cloud: PointCloud) -> dict[str, Array]:
    others = cloud.header.others if isinstance(cloud.header, Header) else {}
    return {"xyz": cloud.xyz, **others, **cloud.fields}


def write_npy(file: BinaryIO, chunks: Chunks) -> None:
    cloud = chunks.whole()
    columns = dict(zip("xyz", cloud.xyz.T)) | cloud.fields
    records = np.empty(len(cloud), [(name, v.dtype, v.shape[1:]) for name, v in columns.items()])
    for name, values in columns.items():
        records[name] = values
    np.save(file, records if cloud.fields else cloud.xyz, allow_pickle=False)


def write_npz(file: BinaryIO, chunks: Chunks) -> None:
    cloud = chunks.whole()
    notes = notes_for(cloud.frame, cloud.description.model)
    with zipfile.ZipFile(file, "w") as archive:
        for name, values in (to_arrays(cloud) | ({MARK: np.array(notes)} if notes else {})).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, values, allow_pickle=False)
