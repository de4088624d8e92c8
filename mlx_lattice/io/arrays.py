"""Raw arrays: NPY and NPZ, never unpickled, and the ``.bin`` sweeps of KITTI and nuScenes."""

import math
import zipfile
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np

from ..kernels import Array
from .cloud import PointCloud, check_size, conventional_names, from_columns
from .storage import write_bytes

_POSITIONS = ("xyz", "points", "coords", "coord", "positions", "pos", "vertices")
_DEFLATE_BEST_RATIO = 1032
_SWEEPS = {4: ("x", "y", "z", "intensity"), 5: ("x", "y", "z", "intensity", "ring")}


def _npy(file: IO[bytes], size: int) -> Array:
    npy: Any = np.lib.format
    old = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise ValueError(
            "it holds pickled Python objects, which are never loaded; save plain arrays"
        )
    check_size(math.prod(shape) * dtype.itemsize, size - file.tell(), f"values of shape {shape}")
    file.seek(0)
    array: Array = npy.read_array(file, allow_pickle=False)
    return array


def _named(array: Array) -> list[tuple[str, Array]]:
    if array.dtype.names:
        return [(name, array.reshape(-1)[name]) for name in array.dtype.names]
    if array.ndim != 2 or array.shape[1] < 3 or array.dtype.kind not in "iuf":
        raise ValueError(
            f"expected numbers of shape (N, 3 or more), got {array.dtype} {array.shape}"
        )
    if array.shape[1] > (32 if len(array) in (3, 4) else 1024):
        raise ValueError(f"its shape {array.shape} looks transposed; expected one row per point")
    return list(zip(conventional_names(list(array.T), ".npy"), array.T))


def read_npy(path: Path) -> PointCloud:
    with open(path, "rb") as file:
        return from_columns(_named(_npy(file, path.stat().st_size)))


def read_npz(path: Path) -> PointCloud:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if entry.file_size > _DEFLATE_BEST_RATIO * path.stat().st_size:
                raise ValueError(f"its entry {entry.filename} promises more than the file can hold")
            with archive.open(entry) as file:
                arrays[entry.filename.removesuffix(".npy")] = _npy(file, entry.file_size)
    found = [name for name in arrays if name.lower() in _POSITIONS or len(arrays) == 1]
    if len(found) > 1 and "xyz" not in found:
        raise ValueError(
            f"it is ambiguous whether {' or '.join(found)} holds the positions; name one xyz"
        )
    columns = _named(arrays.pop("xyz" if "xyz" in found else found[0])) if found else []
    # A scalar describes the file, not its points.
    return from_columns([*columns, *((name, a) for name, a in arrays.items() if a.ndim)])


def write_npy(file: BinaryIO, cloud: PointCloud) -> None:
    columns = dict(zip("xyz", cloud.xyz.T)) | cloud.fields
    records = np.empty(len(cloud), [(name, v.dtype, v.shape[1:]) for name, v in columns.items()])
    for name, values in columns.items():
        records[name] = values
    np.save(file, records if cloud.fields else cloud.xyz, allow_pickle=False)


def write_npz(file: BinaryIO, cloud: PointCloud) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, values in {"xyz": cloud.xyz, **cloud.fields}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, values, allow_pickle=False)


def _label_file(path: Path, folder: Path) -> Path | None:
    names = [path.stem + suffix for suffix in (".label", ".LABEL")]
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _in_velodyne(path: Path) -> bool:
    return path.resolve().parent.name.lower() == "velodyne"


def _label_files(path: Path) -> tuple[Path | None, Path | None]:
    """The one beside the sweep, and the one in SemanticKITTI's ``labels`` folder next to its own.

    The second belongs to the sweeps in ``velodyne``; elsewhere, as in ``predictions``, it serves
    only a sweep that has none beside it.
    """
    beside = _label_file(path, path.parent)
    if beside and not _in_velodyne(path):
        return beside, None
    return beside, _label_file(path, path.resolve().parent.parent / "labels")


def _sweep_columns(path: Path, values: Array) -> int:
    """The file does not say. nuScenes's fifth column is a ring number, which gives it away."""
    if path.name.lower().endswith(".pcd.bin"):
        return 5
    ring = values[4::5]
    if len(values) % 5 or not ((ring == np.floor(ring)) & (ring >= 0) & (ring < 256)).all():
        return 4
    intensity = values[3::4]
    if len(values) % 4 or not ((intensity >= 0) & (intensity <= 255)).all():
        return 5
    raise ValueError(
        "it is ambiguous whether it has 4 columns (KITTI) or 5 (nuScenes); name it *.pcd.bin "
        "for 5, or pass columns= to read_points"
    )


def read_bin(path: Path, columns: int | None = None) -> PointCloud:
    values, size = np.fromfile(path, "<f4"), path.stat().st_size
    with np.errstate(invalid="ignore"):
        columns = columns or (_sweep_columns(path, values) if size else 4)
    if columns not in _SWEEPS or size % (4 * columns):
        raise ValueError(
            f"it is truncated, or not a sweep: {size} bytes are not rows of 4 or 5 floats"
        )
    cloud = from_columns(zip(_SWEEPS[columns], values.reshape(-1, columns).T))
    beside, apart = _label_files(path)
    if beside and apart and beside.read_bytes() != apart.read_bytes():
        raise ValueError(f"it is ambiguous whether {beside} or {apart} has its labels; remove one")
    if labels := beside or apart:
        if labels.stat().st_size == 4 * len(cloud):
            words = np.fromfile(labels, "<u4")
            cloud.fields |= {
                "label": words.astype(np.uint16),
                "instance": (words >> 16).astype(np.uint16),
            }
        elif labels.stat().st_size == len(cloud):
            cloud.fields["label"] = np.fromfile(labels, np.uint8)
        else:
            raise ValueError(
                f"{labels.name} does not hold one label for each of its {len(cloud)} points"
            )
    return cloud


def write_bin(file: BinaryIO, cloud: PointCloud, path: Path) -> None:
    names = _SWEEPS[5 if path.name.lower().endswith(".pcd.bin") or "ring" in cloud else 4]
    if lost := set(cloud.fields) - {*names, "label", "instance"}:
        raise ValueError(f"a .bin sweep cannot hold {', '.join(sorted(lost))}; use .ply or .npz")
    if (np.abs(cloud.xyz.astype(np.float32) - cloud.xyz) > 1e-3).any():
        raise ValueError("a .bin sweep is float32, which would move these points; use .ply or .npz")
    columns, zeros = cloud.columns(), np.zeros(len(cloud), np.uint16)
    halves = [columns.get(name, zeros) for name in ("label", "instance")]
    if any((half.astype(np.uint16) != half).any() for half in halves):
        raise ValueError("a .label file holds labels and instances from 0 to 65535")
    if "label" in cloud and _in_velodyne(path) and (truth := _label_files(path)[1]):
        raise ValueError(f"its labels would compete with {truth}; write it to another folder")
    if "label" not in cloud and path.with_suffix(".label").exists():
        raise ValueError(
            f"{path.with_suffix('.label')} would pass for this sweep's labels; remove it"
        )
    file.write(
        np.stack([columns.get(name, zeros) for name in names], axis=1).astype("<f4").tobytes()
    )
    if "label" in cloud:
        write_bytes(path.with_suffix(".label"), np.stack(halves, axis=1).astype("<u2").tobytes())
