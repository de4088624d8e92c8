"""Reads and writes any format, chosen by the file's extension."""

import errno
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..clouds.cloud import PointCloud, joined
from ..clouds.crs import frame_in_text
from ..clouds.roles import NORMAL, PCL_NORMAL
from ..core.types import integer
from ..kernels import warn
from ..storage.files import PathLike, identity, replacing, write_bytes
from . import arrays, e57, graphics, hdf5, las, pcd, ply, ptx, sweep, tables, text
from .chunks import POINTS, Chunks, Repeatable, pieces
from .encoding import decode
from .fitting import WORDS, Format, fit
from .folders import scans_in
from .layouts import layout_of
from .options import Columns, ReadOptions
from .problems import explained

type _Reader = Callable[[Path, ReadOptions, int | None], Iterator[PointCloud]]


def _whole(read: Callable[[Path, ReadOptions], PointCloud]) -> _Reader:
    return lambda path, options, _: iter([read(path, options)])


_LAS = Format(las.read, las.write, True, names=las.NAMES, holds_nan=False, ranges="values")
_ANY, _WITH_TEXT = "biufcSUMmV", "biufSUTMm"
_BARE: dict[str, Any] = {"frame": "beside", "ranges": "values"}  # numbers, and no word about them
_TEXT = Format(_whole(text.read), text.write, kinds=_WITH_TEXT, names=text.NAMES, **_BARE)
_E57 = Format(_whole(e57.read), e57.write, names=e57.NAMES, frame="metres", ranges="limits")
_TABLE = Format(_whole(tables.read), tables.write, kinds=_WITH_TEXT)
_HDF5 = Format(_whole(hdf5.read), hdf5.write, kinds="biufSUT", names=arrays.NAMES)
_FORMATS = {
    **dict.fromkeys((".las", ".laz"), _LAS),
    ".ply": Format(ply.read, ply.write, True, names=WORDS, normals=NORMAL),
    ".pcd": Format(_whole(pcd.read), pcd.write, names=WORDS, normals=PCL_NORMAL),
    ".e57": replace(_E57, normals=NORMAL),
    ".ptx": Format(_whole(ptx.read), ptx.write, places=ptx.places, frame="beside", ranges="limits"),
    ".bin": Format(sweep.read, sweep.write, True, places=sweep.places, **_BARE),
    ".npy": Format(_whole(arrays.read_npy), arrays.write_npy, kinds=_ANY, frame="beside"),
    ".npz": Format(_whole(arrays.read_npz), arrays.write_npz, kinds=_ANY, names=arrays.NAMES),
    **dict.fromkeys(text.SUFFIXES, _TEXT),
    **dict.fromkeys((".parquet", ".feather", ".arrow"), _TABLE),
    **dict.fromkeys((".h5", ".hdf5"), _HDF5),
    ".obj": Format(_whole(graphics.read_obj)),
    ".splat": Format(_whole(graphics.read_splat)),
}
_COLMAP = Format(_whole(graphics.read_colmap))


def format_of(path: Path) -> Format:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"{path}: expected a name ending in one of {', '.join(_FORMATS)}")
    is_colmap = path.name.lower() in ("points3d.txt", "points3d.bin")
    return _COLMAP if is_colmap else _FORMATS[path.suffix.lower()]


def check_writable(path: Path) -> None:
    if not format_of(path).write:
        raise ValueError(f"{path} names a format that is only read; write .ply or .laz")
    if path.name.lower().endswith(".copc.laz"):
        raise ValueError(f"{path} would be plain LAZ and no COPC; leave .copc out of its name")


def _projection_files(path: Path) -> list[Path]:
    """Ours has the scan's whole name, so that it speaks for no other file of the same stem."""
    return [path.with_name(f"{path.name}.prj"), *map(path.with_suffix, (".prj", ".PRJ"))]


def _file_chunks(path: Path, options: ReadOptions, points: int | None) -> Iterator[PointCloud]:
    with explained(f"cannot read {path}", "it is damaged or truncated"):
        beside = next(filter(Path.is_file, _projection_files(path)), None)
        for chunk in format_of(path).read(path, options, points):
            frame = chunk.description.frame
            if beside and not chunk.crs:
                told, own = frame_in_text(decode(beside.read_bytes())), chunk.units
                frame = told._replace(units=own) if own.horizontal else told
            chunk.description = replace(chunk.description, frame=frame, source=path.absolute())
            yield chunk


def _scan_chunks(path: Path, options: ReadOptions, points: int | None) -> Iterator[PointCloud]:
    def read_file(file: Path, **defaults: Any) -> PointCloud:
        unset = {name: value for name, value in defaults.items() if not getattr(options, name)}
        return joined(_file_chunks(file, replace(options, **unset), None))

    if layout := layout_of(path):
        with explained(f"cannot read {path}", "it is damaged"):
            return iter([layout.read(path, read_file)])
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, where one file is expected")
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    format_of(path)
    return _file_chunks(path, options, points)


def read_points(
    path: PathLike,
    *,
    columns: Columns = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> PointCloud:
    """Every point of a scan, in file order, those without a finite position included.

    A file that is damaged or ambiguous raises a ValueError that names the cause. The keywords
    override our guesses; a format that leaves nothing to guess ignores them.

    Args:
        path: A file, whose extension gives its format, or a room or a scene of a data set.
        columns: For text, ``.bin`` and ``.npy``: how many there are, or all their names, among
            which are ``x``, ``y`` and ``z``. A column named ``_`` is left out.
        delimiter: For text: one character. A space stands for any run of white space.
        decimal: For text: the decimal mark, ``'.'`` or ``','``.
        encoding: For text: any that Python knows, such as ``'shift_jis'``.
    """
    options = ReadOptions(columns, delimiter, decimal, encoding)
    return joined(_scan_chunks(Path(path), options, None))


def read_chunks(path: PathLike, points: int = POINTS, **options: Any) -> Iterable[PointCloud]:
    """A scan as a series of clouds, in file order. The result can be gone through many times.

    For LAS, LAZ, binary PLY and ``.bin``, memory does not depend on the file's size. Other formats
    are read whole and then cut. An empty file gives one empty cloud.

    Args:
        path: As for ``read_points``.
        points: The most that a chunk holds.
        options: The keywords of ``read_points``. With ``needed``, which names some fields, the
            others may be left out to save time.
    """
    start = partial(_scan_chunks, Path(path), ReadOptions(**options), integer(points, "points", 1))
    if Path(path).is_dir() or not format_of(Path(path)).streams:
        return list(pieces(joined(start()), points))
    return Repeatable(lambda: (piece for chunk in start() for piece in pieces(chunk, points)))


def _check_unread(chunks: Chunks) -> None:
    """What was never read is lost only if its file is replaced."""
    source, unread = chunks.first.description.source, ", ".join(chunks.first.description.unread)
    if unread and source and chunks.path.exists() and identity(source) == identity(chunks.path):
        chunks.lose(f"its {unread}")
    elif unread:
        warn(f"{chunks.path.name} gets the points alone, without the {unread}")


def write_chunks(path: PathLike, chunks: Iterable[PointCloud], *, lossy: bool = False) -> None:
    """Write a series of clouds as one file, which replaces an earlier one only once it is whole.

    For LAS, LAZ, PLY and ``.bin``, memory does not depend on the number of points. A new LAS header
    must fit them all, so ``chunks`` may be gone through more than once. If it is a generator, what
    it gives is kept in a temporary file beside ``path`` for that.

    Args:
        path: The file, whose extension gives the format.
        chunks: At least one cloud. All have the same fields, and the first one's header counts.
        lossy: As for ``write_points``.
    """
    path = Path(path)
    check_writable(path)
    target, beside = format_of(path), _projection_files(path)[0]
    assert target.write
    with replacing(path, tidies=True) as file, closing(Chunks(chunks, path, lossy)) as checked:
        _check_unread(checked)
        try:
            with explained(f"cannot write {path}", "the library refused"):
                fit(checked, target)
                frame = checked.first.frame
                wkt = frame.wkt() if target.frame == "beside" and any(frame) else ""
                target.write(file, checked)
        except ValueError as error:
            if "IoError" in str(error):  # as lazrs reports a full disk
                raise OSError(errno.EIO, "the disk is full or failing", str(path)) from error
            raise
        if wkt:
            write_bytes(beside, wkt.encode())
    if not wkt:
        beside.unlink(missing_ok=True)
    checked.report()


def write_points(path: PathLike, cloud: PointCloud, *, lossy: bool = False) -> None:
    """Write a cloud. The file replaces an earlier one only once it is whole.

    The cloud keeps its meaning: what the format cannot hold is converted if that is exact, and is
    otherwise a ValueError. So is replacing the cloud's own file, if that holds more than was read.

    Args:
        path: The file, whose extension gives the format.
        cloud: The points. Its header is kept if it is of the same format.
        lossy: Whether to go on with a warning instead, and leave out or round what does not fit.
    """
    if not isinstance(cloud, PointCloud):
        raise ValueError(f"expected a PointCloud, got {type(cloud).__name__}")
    streams = format_of(Path(path)).streams
    write_chunks(path, list(pieces(replace(cloud))) if streams else [cloud], lossy=lossy)


def find_scans(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """The files named, and the scans in the folders named, at any depth and in sorted order.

    A room of S3DIS and a scene of Pointcept are folders, and each is one scan. Hidden files are
    passed over, and so are subfolders that ``predict`` made for its results. So are text files
    without positions, such as an index or a readme, with a warning.

    Args:
        paths: One file or folder, or several.
    """
    return scans_in(paths, _FORMATS.keys())


def files_of(scan: Path) -> list[Path]:
    """The files that hold a scan: those in its folder, or itself and those beside it."""
    if scan.is_dir():
        return sorted(filter(Path.is_file, scan.rglob("*")))
    labels = {".bin": ".label", ".txt": ".labels"}.get(scan.suffix.lower())
    beside = [*([scan.with_suffix(labels)] if labels else []), *_projection_files(scan)]
    return [scan, *filter(Path.is_file, beside)]
