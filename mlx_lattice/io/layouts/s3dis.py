"""S3DIS: a folder for each room, with one ``CLASS_N.txt`` for each object under ``Annotations``."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ...clouds.cloud import PointCloud, joined
from ...clouds.roles import RGB
from ...kernels import warn

CLASSES = (
    *("ceiling", "floor", "wall", "beam", "column", "window", "door"),
    *("table", "chair", "sofa", "bookcase", "board", "clutter"),
)
"""In the order that published results number them. Stairs count as clutter."""


def _objects(path: Path) -> list[Path]:
    folder = path if path.name == "Annotations" else path / "Annotations"
    return sorted(folder.glob("[!.]*_[0-9]*.txt")) if path.is_dir() else []


def is_scan(path: Path) -> bool:
    return bool(_objects(path))


def read(path: Path, read_file: Callable[..., PointCloud]) -> PointCloud:
    parts = []
    for instance, file in enumerate(_objects(path)):
        name = file.stem.rsplit("_", 1)[0].lower()
        if name not in (*CLASSES, "stairs"):
            warn(f"{file} names no class of S3DIS, and counts as clutter")
        part = read_file(file, columns=("x", "y", "z", *RGB))
        label = CLASSES.index(name if name in CLASSES else "clutter")
        part.fields["label"] = np.full(len(part), label, np.uint8)
        part.fields["instance"] = np.full(len(part), instance, np.uint16)
        parts.append(part)
    return joined(parts)
