"""Points as text (xyz, pts, csv), read as people and spreadsheets really save it."""

from pathlib import Path

from ..cloud import PointCloud
from ..options import ReadOptions
from .layout import has_a_point, is_other_table
from .lines import blocks
from .units import Header
from .writer import write

__all__ = ["SUFFIXES", "Header", "holds_no_points", "read", "write"]

SUFFIXES = (".xyz", ".pts", ".csv", ".txt", ".tsv", ".asc")


def holds_no_points(path: Path) -> bool:
    """Whether a file is a spreadsheet's table of something else, or plain prose."""
    if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        return False
    start = next(blocks(path), "")
    is_prose = path.suffix.lower() == ".txt" and not has_a_point(start)
    return is_prose or is_other_table(iter([start]))


def read(path: Path, options: ReadOptions) -> PointCloud:
    from . import table  # Arrow takes a while to import

    return table.read(path, options)
