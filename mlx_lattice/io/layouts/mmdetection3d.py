"""MMDetection3D's rooms: ``points/N.bin``, and int64 labels in ``semantic_mask/N.bin``."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ...clouds.cloud import PointCloud
from ...clouds.roles import RGB

_MASKS = {"semantic_mask": "label", "instance_mask": "instance"}


def _beside(path: Path, folder: str) -> Path:
    return path.absolute().parent.parent / folder / path.name


def is_scan(path: Path) -> bool:
    is_points = path.suffix == ".bin" and path.absolute().parent.name == "points"
    return is_points and _beside(path, "semantic_mask").is_file()


def is_part(path: Path) -> bool:
    is_mask = path.parent.name in (*_MASKS, "super_points") and _beside(path, "points").is_file()
    return is_mask or (path.parent.name == "seg_info" and _beside(path, "points").parent.is_dir())


def read(path: Path, read_file: Callable[..., PointCloud]) -> PointCloud:
    cloud = read_file(path, columns=("x", "y", "z", *RGB))
    for folder, name in _MASKS.items():
        if (file := _beside(path, folder)).is_file():
            if file.stat().st_size != 8 * len(cloud):
                raise ValueError(f"{file} does not hold one int64 for each of {len(cloud)} points")
            cloud.fields[name] = np.fromfile(file, "<i8")
    return cloud
