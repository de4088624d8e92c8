"""Reading and writing point-cloud files."""

from ..clouds.cloud import PointCloud
from ..clouds.crs import Frame, Unit, Units
from ..clouds.description import Description, Role
from .formats import find_scans, read_chunks, read_points, write_chunks, write_points

__all__ = [
    "Description",
    "Frame",
    "PointCloud",
    "Role",
    "Unit",
    "Units",
    "find_scans",
    "read_chunks",
    "read_points",
    "write_chunks",
    "write_points",
]
