"""Points as text (xyz, pts, csv), read as people and spreadsheets really save it."""

from pathlib import Path

from ..cloud import PointCloud
from ..options import ReadOptions
from .writer import write

__all__ = ["SUFFIXES", "read", "write"]

SUFFIXES = (".xyz", ".pts", ".csv", ".txt", ".tsv", ".asc")


def read(path: Path, options: ReadOptions) -> PointCloud:
    from . import table  # Arrow takes a while to import

    return table.read(path, options)
