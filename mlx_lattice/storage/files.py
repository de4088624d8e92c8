"""Saving so that a crash or a full disk leaves the earlier file whole."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from boltons.fileutils import atomic_save

type PathLike = str | os.PathLike[str]

_EARLIER = ".earlier"


def identity(path: Path) -> tuple[int, int] | None:
    """The same for all names of one file or folder, on a disk that ignores case too."""
    if not path.exists():
        return None
    status = path.stat()
    return status.st_dev, status.st_ino


def is_inside(path: Path, folder: Path) -> bool:
    """Whether ``path``, which need not exist, is the folder or lies below it."""
    real = path.resolve()
    if not folder.exists():
        return real.is_relative_to(folder.resolve())
    return identity(folder) in map(identity, (real, *real.parents))


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


@contextmanager
def replacing(path: PathLike, tidies: bool = False) -> Iterator[BinaryIO]:
    """A new file that takes the place of ``path`` once it is complete and on the disk.

    With ``tidies``, what a killed write left is removed. An empty file marks a write under way, so
    that a large folder is searched only then.
    """
    path = Path(os.path.realpath(path))  # through a link, not over it
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    partial, mark = _partial_name(path), path.with_name(f".{path.name}.writing")
    try:
        if tidies:
            if mark.exists():
                remove_partial_files(path.parent, path.name)
            mark.touch()
        with atomic_save(str(path), part_file=partial.name) as file:
            file.raw.name = str(partial)  # for a library that opens it by name
            yield file
    except OSError as error:  # name the file that was asked for
        if error.errno and error.filename in (None, str(partial), str(mark)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)
        if tidies and mark.exists():
            mark.unlink(missing_ok=True)


def whole_files(folder: Path) -> Path:
    """Where to read a set of files: the earlier set, while ``replacing_files`` is not through."""
    earlier = folder / _EARLIER
    return earlier if earlier.is_dir() else folder


def _duplicate(names: Sequence[str], source: Path, target: Path) -> None:
    target.mkdir()
    for name in names:
        if (source / name).exists():
            try:
                os.link(source / name, target / name)
            except OSError:  # not every disk has hard links
                shutil.copy2(source / name, target / name)


def _move_in(names: Sequence[str], source: Path, folder: Path) -> None:
    """The first name leaves first and arrives last, so no reader meets it with the wrong rest."""
    (folder / names[0]).unlink(missing_ok=True)
    for name in reversed(names):
        if (source / name).exists():
            os.replace(source / name, folder / name)
        else:
            (folder / name).unlink(missing_ok=True)
    os.replace(folder / _EARLIER, _partial_name(folder / _EARLIER))


def undo_replacing(folder: Path, names: Sequence[str]) -> None:
    """Put the earlier files back, if ``replacing_files`` was stopped, and clear what it left."""
    if (folder / _EARLIER).is_dir():
        copies = _partial_name(folder / _EARLIER)
        _duplicate(names, folder / _EARLIER, copies)
        _move_in(names, copies, folder)
    remove_partial_files(folder, _EARLIER)


@contextmanager
def replacing_files(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """A folder to write in, whose files then replace all those of these names together."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    undo_replacing(folder, names)
    stage, copies = (_partial_name(folder / _EARLIER) for _ in range(2))
    try:
        stage.mkdir()
        yield stage
        _duplicate(names, folder, copies)
        os.replace(copies, folder / _EARLIER)
        _move_in(names, stage, folder)
    finally:
        undo_replacing(folder, names)
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # only if nothing came of it


def write_bytes(path: PathLike, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def remove_partial_files(folder: Path, name: str | None = None) -> None:
    """What a killed ``replacing`` left of one file, or of any."""
    pattern = f".{glob.escape(name) if name else '*'}.{'[0-9a-f]' * 8}.partial"
    for path in folder.glob(pattern):
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other processes from training into it."""
    import filelock

    if folder.is_file() or (folder / "graph.mlir").exists():
        raise FileExistsError(f"{folder} is a file or an artifact, not a run folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder / ".lock", blocking=False):
            remove_partial_files(folder)
            yield
    except filelock.Timeout:
        raise FileExistsError(f"another process is training into {folder}") from None
