"""Reading and writing point-cloud files."""

from .cloud import PointCloud
from .crs import Unit, Units
from .formats import find_scans, read_chunks, read_points, write_chunks, write_points

__all__ = [
    "PointCloud",
    "Unit",
    "Units",
    "find_scans",
    "read_chunks",
    "read_points",
    "write_chunks",
    "write_points",
]
