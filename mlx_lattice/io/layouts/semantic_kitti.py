"""SemanticKITTI: ``velodyne/N.bin`` with ``labels/N.label``, or a ``.label`` beside the sweep."""

import os
from pathlib import Path


def is_part(path: Path) -> bool:
    """Poses, calibrations and boxes are text. Completion grids and nuScenes's labels are .bin."""
    is_beside_sweeps = any((folder / "velodyne").is_dir() for folder in path.parents[:2])
    is_side_file = path.parent.name == "voxels" or path.suffix.lower() == ".txt"
    return (is_beside_sweeps and is_side_file) or path.name.lower().endswith("_lidarseg.bin")


def _folders(path: Path) -> list[Path]:
    """As it is named, and where links lead: ``velodyne`` is often a link to KITTI's download."""
    return [Path(os.path.abspath(path)).parent, path.resolve().parent]


def in_velodyne(path: Path) -> bool:
    return any(folder.name.lower() == "velodyne" for folder in _folders(path))


def _label_file(path: Path, folders: list[Path]) -> Path | None:
    files = (folder / (path.stem + end) for folder in folders for end in (".label", ".LABEL"))
    return next(filter(Path.is_file, files), None)


def label_files(path: Path) -> tuple[Path | None, Path | None]:
    """The one beside the sweep, and the one in the ``labels`` folder next to its own.

    The second belongs to the sweeps in ``velodyne``; elsewhere, as in ``predictions``, it serves
    only a sweep that has none beside it.
    """
    beside = _label_file(path, [path.parent])
    if beside and not in_velodyne(path):
        return beside, None
    return beside, _label_file(path, [folder.parent / "labels" for folder in _folders(path)])


def labels_of_sweep(path: Path) -> Path | None:
    beside, apart = label_files(path)
    if beside and apart and beside.read_bytes() != apart.read_bytes():
        raise ValueError(f"it is ambiguous whether {beside} or {apart} has its labels; remove one")
    return beside or apart
