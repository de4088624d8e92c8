"""Reading and writing point-cloud files."""

from .cloud import PointCloud
from .formats import find_scans, read_points, write_points

__all__ = ["PointCloud", "find_scans", "read_points", "write_points"]
