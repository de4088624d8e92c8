"""Chooses a reader or writer by the file's extension."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import BinaryIO

from . import arrays, las, pcd, ply, text
from .cloud import PointCloud
from .storage import PathLike, replacing

_TEXT = (".xyz", ".pts", ".csv", ".txt", ".tsv", ".asc")
_READERS: dict[str, Callable[[Path], PointCloud]] = {
    ".las": las.read,
    ".laz": las.read,
    ".ply": ply.read,
    ".pcd": pcd.read,
    ".bin": arrays.read_bin,
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    **dict.fromkeys(_TEXT, text.read),
}


def known_suffix(path: Path) -> str:
    if path.suffix.lower() not in _READERS:
        raise ValueError(f"{path}: expected a name ending in one of {', '.join(_READERS)}")
    return path.suffix.lower()


def read_points(path: PathLike, *, columns: int | None = None) -> PointCloud:
    """Every point of a file, in file order, non-finite ones included.

    A file that is damaged or ambiguous raises a ValueError that names the cause. ``columns`` tells
    KITTI's ``.bin`` (4) from nuScenes's (5) where the values do not.
    """
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, where one file is expected")
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    suffix = known_suffix(path)
    try:
        return arrays.read_bin(path, columns) if suffix == ".bin" else _READERS[suffix](path)
    except (KeyboardInterrupt, SystemExit, MemoryError, PermissionError):
        raise
    except BaseException as error:  # each library has its own, and a Rust panic is no Exception
        cause = " ".join(str(error).split())
        if type(error) is not ValueError:
            cause = f"it is damaged or truncated ({type(error).__name__}: {cause})"
        raise ValueError(f"cannot read {path}: {cause}") from error


def write_points(path: PathLike, cloud: PointCloud) -> None:
    """Write a cloud atomically, in the format of the extension.

    What the format cannot hold is an error. LAS rounds positions to its header's scale.
    """
    path = Path(path)
    suffix = known_suffix(path)
    writers: dict[str, Callable[[BinaryIO, PointCloud], None]] = {
        ".las": partial(las.write, compress=False),
        ".laz": partial(las.write, compress=True),
        ".ply": ply.write,
        ".pcd": pcd.write,
        ".bin": partial(arrays.write_bin, path=path),
        ".npy": arrays.write_npy,
        ".npz": arrays.write_npz,
    }
    checked = PointCloud(cloud.xyz, cloud.fields, cloud.header)
    with replacing(path) as file:
        writers.get(suffix, partial(text.write, suffix=suffix))(file, checked)


def find_scans(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """The files named, and the scans in the folders named, at any depth and in sorted order.

    In a folder, hidden files and ``.txt`` files are passed over.
    """
    found = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not path.exists():
            raise FileNotFoundError(f"there is no file or folder {path}")
        inside = (p for p in sorted(path.rglob("*")) if p.is_file() and not p.name.startswith("."))
        scans = (
            [p for p in inside if p.suffix.lower() in _READERS.keys() - {".txt"}]
            if path.is_dir()
            else [path]
        )
        if not scans:
            raise ValueError(f"the folder {path} holds no point-cloud files")
        found += scans
    return found
