"""Reads and writes any format, chosen by the file's extension."""

import errno
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from ..core.types import integer
from ..kernels import warn
from ..storage.files import PathLike, replacing
from . import arrays, e57, las, pcd, ply, ptx, sweep, text
from .chunks import POINTS, Chunks, Repeatable, pieces
from .cloud import PointCloud, joined
from .folders import scans_in
from .layouts import COMPOSITE
from .options import Columns, ReadOptions
from .problems import UnheldFields, explained
from .records import not_numbers

type Reader = Callable[[Path, ReadOptions, int | None], Iterator[PointCloud]]
"""Gives at least one chunk. The number is the points wanted in each, or None if all are kept."""


@dataclass(frozen=True)
class _Format:
    read: Reader
    write: Callable[[BinaryIO, Chunks, Path], None]
    unheld: Callable[[PointCloud, Path], list[str]]
    """The fields that it has no place for."""


def _whole(read: Callable[[Path, ReadOptions], PointCloud]) -> Reader:
    return lambda path, options, _: iter([read(path, options)])


def _words(cloud: PointCloud, _: Path) -> list[str]:
    return not_numbers(cloud.fields)


def _objects(cloud: PointCloud, _: Path) -> list[str]:
    return [name for name, values in cloud.fields.items() if values.dtype.hasobject]


_FORMATS = {
    **dict.fromkeys((".las", ".laz"), _Format(las.read, las.write, _words)),
    ".ply": _Format(ply.read, ply.write, _words),
    ".pcd": _Format(_whole(pcd.read), pcd.write, _words),
    ".e57": _Format(_whole(e57.read), e57.write, _words),
    ".ptx": _Format(_whole(ptx.read), ptx.write, ptx.unheld),
    ".bin": _Format(sweep.read, sweep.write, sweep.unheld),
    ".npy": _Format(_whole(arrays.read_npy), arrays.write_npy, _objects),
    ".npz": _Format(_whole(arrays.read_npz), arrays.write_npz, _objects),
    **dict.fromkeys(text.SUFFIXES, _Format(_whole(text.read), text.write, lambda *_: [])),
}
_STREAMED = (".las", ".laz", ".ply", ".bin")


def known_suffix(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"{path}: expected a name ending in one of {', '.join(_FORMATS)}")
    return path.suffix.lower()


def _file_chunks(path: Path, options: ReadOptions, points: int | None) -> Iterator[PointCloud]:
    reader = _FORMATS[known_suffix(path)].read
    with explained(f"cannot read {path}", "it is damaged or truncated"):
        yield from reader(path, options, points)


def _scan_chunks(path: Path, options: ReadOptions, points: int | None) -> Iterator[PointCloud]:
    def read_file(file: Path, **defaults: Any) -> PointCloud:
        unset = {name: value for name, value in defaults.items() if not getattr(options, name)}
        return joined(_file_chunks(file, replace(options, **unset), None))

    if layout := next((layout for layout in COMPOSITE if layout.is_scan(path)), None):
        with explained(f"cannot read {path}", "it is damaged"):
            return iter([layout.read(path, read_file)])
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, where one file is expected")
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    known_suffix(path)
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
    return joined(
        _scan_chunks(Path(path), ReadOptions(columns, delimiter, decimal, encoding), None)
    )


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
    if Path(path).suffix.lower() not in _STREAMED:
        return list(pieces(joined(start()), points))
    return Repeatable(lambda: (piece for chunk in start() for piece in pieces(chunk, points)))


class _Fitter:
    """Refuses what a format has no place for, or with ``lossy`` takes it out and says so."""

    def __init__(self, path: Path, lossy: bool) -> None:
        self._path, self._suffix, self._lossy = path, known_suffix(path), lossy
        self._losses: dict[str, None] = {}

    def __call__(self, cloud: PointCloud) -> PointCloud:
        if unheld := _FORMATS[self._suffix].unheld(cloud, self._path):
            if not self._lossy:
                error = UnheldFields(f"{self._path} cannot hold {', '.join(unheld)}; use .npz")
                error.fields = unheld
                raise error
            self._losses[f"the fields {', '.join(unheld)}"] = None
            cloud.fields = {name: v for name, v in cloud.fields.items() if name not in unheld}
        if self._lossy and self._suffix in (".las", ".laz") and not cloud.finite.all():
            self._losses["the points that have no finite position"] = None
            cloud = cloud.select(cloud.finite)
        return cloud

    def report(self, first: PointCloud) -> None:
        if self._suffix not in (".las", ".laz", ".e57") and (crs := first.crs):
            other_units = any(unit and unit.metres != 1 for unit in first.units)
            if self._lossy or other_units:  # a file without units is taken to be in metres
                self._losses[f"the coordinate reference system, {crs.name}"] = None
        if isinstance(first.header, text.Header):
            names = dict.fromkeys(unit.name for unit in first.units if unit)
            warn(f"{self._path.name} is written without its unit, the {' and the '.join(names)}")
        for loss in self._losses:
            warn(f"{self._path.name} is written without {loss}, which {self._suffix} cannot hold")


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
    fit = _Fitter(path := Path(path), lossy)
    with replacing(path) as file, closing(Chunks(chunks, path.parent, fit)) as checked:
        try:
            with explained(f"cannot write {path}", "the library refused"):
                _FORMATS[known_suffix(path)].write(file, checked, path)
        except ValueError as error:
            if "IoError" in str(error):  # as lazrs reports a full disk
                raise OSError(errno.EIO, "the disk is full or failing", str(path)) from error
            raise
    fit.report(checked.first)


def write_points(path: PathLike, cloud: PointCloud, *, lossy: bool = False) -> None:
    """Write a cloud. The file replaces an earlier one only once it is whole.

    LAS rounds positions to its header's scale, and another format's header is left behind. Any
    other loss is an error or gets a warning, as does the loss of a unit other than the metre.

    Args:
        path: The file, whose extension gives the format.
        cloud: The points. Its header is kept if it is of the same format.
        lossy: Whether to leave out, with a warning, the fields and points that the format has no
            place for. Otherwise they are a ValueError.
    """
    if not isinstance(cloud, PointCloud):
        raise ValueError(f"expected a PointCloud, got {type(cloud).__name__}")
    streams = known_suffix(Path(path)) in _STREAMED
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
    """The files that hold a scan: those in its folder, or itself and the labels beside it."""
    if scan.is_dir():
        return sorted(filter(Path.is_file, scan.rglob("*")))
    labels = {".bin": ".label", ".txt": ".labels"}.get(scan.suffix.lower())
    return [scan, *filter(Path.is_file, [scan.with_suffix(labels)] if labels else [])]
