"""Finds the scans in folders."""

import os
from collections.abc import Iterable, Iterator, Set
from pathlib import Path

from ..kernels import warn
from ..storage.files import PathLike
from .layouts import is_part, layout_of
from .text import holds_no_points

PREDICTED = ".predicted.json"
"""Marks a folder of predictions among the true scans, so that it is not taken for more."""


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Files, and folders that are one scan. Links are followed, but not in a circle."""
    if layout_of(folder):
        yield folder
    elif (real := folder.resolve()) not in above:
        for path in sorted(folder.iterdir()):
            if path.name.startswith("."):
                continue
            if path.is_dir():
                if not (path / PREDICTED).exists():
                    yield from _walk(path, above | {real})
            elif path.is_file() and not is_part(path):
                yield path


def _without_side_tables(scans: list[Path]) -> list[Path]:
    """If there is nothing else they stay, and reading them tells what is wrong."""
    others = [scan for scan in scans if not (scan.is_file() and holds_no_points(scan))]
    for table in sorted(set(scans) - set(others)) if others else ():
        warn(f"passed over {table}: it holds no positions")
    return others or scans


def scans_in(paths: PathLike | Iterable[PathLike], suffixes: Set[str]) -> list[Path]:
    found = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not path.exists():
            raise FileNotFoundError(f"there is no file or folder {path}")
        if not path.is_dir():
            found.append(path)
            continue
        inside = _walk(path, frozenset())
        scans = [own for own in inside if own.suffix.lower() in suffixes or layout_of(own)]
        if not scans:
            raise ValueError(f"the folder {path} holds no point-cloud files")
        found += _without_side_tables(scans)
    return found
