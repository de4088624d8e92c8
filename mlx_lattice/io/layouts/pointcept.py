"""Pointcept: a folder for each scene, with ``coord.npy`` and a file for each field."""

from collections.abc import Callable
from pathlib import Path

from ...clouds.cloud import PointCloud
from ...clouds.roles import NORMAL, RGB
from ..arrays import load_npy
from ..problems import explained

_NAMES = {"color": RGB, "normal": NORMAL, "strength": ("intensity",)}
_LABELS = ("segment", "segment20")


def is_scan(path: Path) -> bool:
    return (path / "coord.npy").is_file()


def read(path: Path, read_file: Callable[..., PointCloud]) -> PointCloud:
    cloud = read_file(path / "coord.npy")
    label = next((name for name in _LABELS if (path / f"{name}.npy").is_file()), "")
    for file in sorted(set(path.glob("[!.]*.npy")) - {path / "coord.npy"}):
        names = ("label",) if file.stem == label else _NAMES.get(file.stem)
        with explained(f"cannot read {file}", "it is damaged or truncated"):
            values = load_npy(file)
            if file.stem == label and values.shape[1:] == (3,):  # ScanNet++ has the main one first
                cloud.fields["other_labels"], values = values[:, 1:].copy(), values[:, 0]
            wanted = (len(cloud),), len(cloud) * len(names or ())
            if names and (values.shape[:1], values.size) != wanted:
                raise ValueError(f"expected shape ({len(cloud)}, {len(names)}), got {values.shape}")
        if names:
            cloud.fields |= dict(zip(names, values.reshape(len(cloud), len(names)).T.copy()))
        elif values.shape[:1] == (len(cloud),):
            cloud.fields[file.stem.lower()] = values[:, 0] if values.shape[1:] == (1,) else values
    cloud.aliases += ((label, "label"),) * bool(label)
    return cloud
