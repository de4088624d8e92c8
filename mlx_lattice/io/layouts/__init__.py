"""Data sets as they are downloaded, in which a scan or its labels are not simply one file.

Each module has ``is_scan(path)`` and ``read(path, read_file)`` for a scan that it puts together,
and ``is_part(path)`` for a file that is no scan of its own.
"""

from . import colmap, mmdetection3d, pointcept, s3dis, scannet, semantic3d, semantic_kitti

__all__ = ["COMPOSITE", "WITH_PARTS"]

COMPOSITE = (mmdetection3d, pointcept, s3dis, scannet, semantic3d)
WITH_PARTS = (colmap, mmdetection3d, scannet, semantic_kitti)
