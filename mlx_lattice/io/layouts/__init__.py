"""Data sets as they are downloaded, in which a scan or its labels are not simply one file.

Each module has ``is_scan(path)`` and ``read(path, read_file)`` for a scan that it puts together,
and ``is_part(path)`` for a file that is no scan of its own.
"""

from pathlib import Path
from types import ModuleType

from . import colmap, mmdetection3d, pointcept, s3dis, scannet, semantic3d, semantic_kitti


def layout_of(path: Path) -> ModuleType | None:
    layouts = (mmdetection3d, pointcept, s3dis, scannet, semantic3d)
    return next((layout for layout in layouts if layout.is_scan(path)), None)


def is_part(path: Path) -> bool:
    return any(layout.is_part(path) for layout in (colmap, mmdetection3d, scannet, semantic_kitti))
