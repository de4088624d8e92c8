"""Points as text (xyz, pts, csv), read as people and spreadsheets really save it."""

from pathlib import Path
from typing import BinaryIO

from ...clouds.cloud import PointCloud
from ..chunks import Chunks
from ..encoding import encoding_of
from ..options import ReadOptions
from .layout import has_a_point, is_other_table
from .lines import blocks

__all__ = ["NAMES", "SUFFIXES", "holds_no_points", "read", "write"]

SUFFIXES = (".xyz", ".pts", ".csv", ".txt", ".tsv", ".asc")
NAMES = r'(?!_$)[^\s\0-\x1f()[\]",;|\u2212\ufeff]+( [^\s\0-\x1f()[\]",;|\u2212\ufeff]+)*'


def holds_no_points(path: Path) -> bool:
    """Whether a file is a spreadsheet's table of something else, or plain prose."""
    if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        return False
    with open(path, "rb") as file:
        start = next(blocks(path, encoding_of(file.read(2**16))), "")
    is_prose = path.suffix.lower() == ".txt" and not has_a_point(start)
    return is_prose or is_other_table(iter([start]))


def read(path: Path, options: ReadOptions) -> PointCloud:
    from . import table  # Arrow takes a while to import

    return table.read(path, options)


def write(file: BinaryIO, chunks: Chunks) -> None:
    from . import writer

    writer.write(file, chunks)
