"""ScanNet: ``SCENE_vh_clean_2.ply`` has the colours, and its ``.labels.ply`` the labels."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ...clouds.cloud import PointCloud

_MESH, _LABELLED, _DENSE = "_vh_clean_2.ply", "_vh_clean_2.labels.ply", "_vh_clean.ply"


def _sibling(path: Path, own: str, other: str) -> Path | None:
    if not path.name.endswith(own):
        return None
    found = path.with_name(path.name.removesuffix(own) + other)
    return found if found.is_file() else None


def is_scan(path: Path) -> bool:
    return _sibling(path, _MESH, _LABELLED) is not None


def is_part(path: Path) -> bool:
    return any(_sibling(path, own, _MESH) for own in (_LABELLED, _DENSE))


def read(path: Path, read_file: Callable[..., PointCloud]) -> PointCloud:
    file = _sibling(path, _MESH, _LABELLED)
    cloud, labelled = read_file(path), read_file(file)
    if len(labelled) != len(cloud) or not np.allclose(labelled.xyz, cloud.xyz, atol=1e-3):
        raise ValueError(f"{file} does not have its vertices")
    cloud.fields.setdefault("label", labelled["label"])
    return cloud
