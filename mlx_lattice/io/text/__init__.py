"""Points as text (xyz, pts, csv), read as people and spreadsheets really save it."""

from pathlib import Path

from ..cloud import PointCloud
from ..options import ReadOptions
from .layout import is_other_table
from .lines import blocks
from .units import Header
from .writer import write

__all__ = ["SUFFIXES", "Header", "holds_no_points", "read", "write"]

SUFFIXES = (".xyz", ".pts", ".csv", ".txt", ".tsv", ".asc")


def holds_no_points(path: Path) -> bool:
    """Whether a file is a spreadsheet's table of something else."""
    return path.suffix.lower() in (".csv", ".tsv") and is_other_table(blocks(path, "utf-8"))


def read(path: Path, options: ReadOptions) -> PointCloud:
    from . import table  # Arrow takes a while to import

    return table.read(path, options)
