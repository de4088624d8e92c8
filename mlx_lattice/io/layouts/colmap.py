"""COLMAP: a model's other files lie beside ``points3D``, and hold no points."""

from pathlib import Path


def is_part(path: Path) -> bool:
    is_other = path.stem in ("cameras", "images", "rigs", "frames")
    return is_other and path.with_stem("points3D").is_file()
