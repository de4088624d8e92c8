"""Random crops from any number of scans, in the memory that one scan takes."""

import math
import os
import shutil
import tempfile
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .. import ops
from ..core.points import Vector, float_triple
from ..io import PointCloud, find_scans, read_points
from ..io.storage import PathLike
from ..kernels import Array
from .batches import Sample, crop
from .features import HEIGHT, point_features, standardize
from .fields import default_label_field, labels_of, refuse_labels_as_feature, sensor_fields
from .metrics import class_indices
from .units import VoxelSize, check_positions, lowest_corner, point_spacing, voxel_size_for

MAX_CLASSES = 1024
_STRIP = 16  # voxels


@dataclass(frozen=True)
class Schema:
    """How a scan becomes the network's input, and its output a label."""

    label_field: str
    classes: tuple[int, ...]
    features: tuple[str, ...]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    voxel_size: VoxelSize
    spacing: float = 0.0
    """Of the points in the first training scan, to notice other units; 0 if it is not known."""


@contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Put the file's name on a complaint about its contents."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def several(value: Any) -> Any:
    """One name, path or number, or any sequence of them, as a tuple. None stays None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, str | os.PathLike | int | float):
        return value if value is None else (value,)
    return tuple(item.item() if isinstance(item, np.generic) else item for item in value)


def held_out(cloud: PointCloud, fraction: float) -> Array:
    """The points beyond the ``1 - fraction`` quantile of x."""
    finite = cloud.finite
    if fraction == 0 or not finite.any():
        return np.zeros(len(cloud), bool)
    mask: Array = finite & (cloud.xyz[:, 0] > np.quantile(cloud.xyz[finite, 0], 1 - fraction))
    return mask


class ScanDataset:
    """Labelled scans, read once each and kept as features in a temporary folder.

    What is not given comes from the data: the label field, features and voxel size from the first
    scan, the classes and the features' statistics from all. Negative labels and ``ignore_label``
    are no class. The last ``holdout`` of each scan along x is dropped before anything is looked at.
    """

    def __init__(
        self,
        paths: PathLike | Sequence[PathLike],
        *,
        label_field: str | None = None,
        features: Sequence[str] | None = None,
        classes: Sequence[int] | None = None,
        ignore_label: int | None = None,
        voxel_size: Vector | None = None,
        holdout: float = 0.0,
    ) -> None:
        if not 0 <= holdout < 1:
            raise ValueError(f"holdout must be at least 0 and below 1, got {holdout}")
        features, classes, usual = several(features), several(classes), 0.0
        size = None if voxel_size is None else float_triple(voxel_size, "voxel_size")
        self._folder = Path(tempfile.mkdtemp(prefix="mlx-lattice-"))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._weights: list[int] = []
        self._spans: list[float] = []
        self._counts: Counter[int] = Counter()
        self._moments: Array | int = 0
        self._voxels = self._strip_cells = 0
        for path in find_scans(paths):
            cloud = read_points(path)
            cloud = cloud.select(cloud.finite & ~held_out(cloud, holdout))
            if not len(cloud):
                continue
            with naming(path):
                label_field = (label_field or default_label_field(cloud)).lower()
                features = [name.lower() for name in features or (HEIGHT, *sensor_fields(cloud))]
                refuse_labels_as_feature(cloud, label_field, features)
                spacing = point_spacing(cloud.xyz)
                size, usual = size or voxel_size_for(spacing), usual or spacing
                check_positions(cloud.xyz, size, spacing, usual)
                labels = labels_of(cloud, label_field)
                scored = np.isin(labels, classes) if classes else labels >= 0
                if (scored := scored & (labels != ignore_label)).any():
                    values = point_features(cloud, features, size)
                    self._add(cloud.xyz, values, labels, scored, size)
        if not (self._weights and label_field and features and size):
            raise ValueError("the scans hold no finite point with one of the classes to learn")
        codes = [
            code for code in dict.fromkeys(classes or sorted(self._counts)) if code != ignore_label
        ]
        if not 2 <= len(codes) <= MAX_CLASSES:
            raise ValueError(
                f"expected from 2 to {MAX_CLASSES} classes, but {label_field!r} gives {len(codes)}"
            )
        if absent := [code for code in codes if not self._counts[code]]:
            warnings.warn(f"no training point has the label {str(absent)[1:-1]}", stacklevel=1)
        seen, total, squares = np.asarray(self._moments)
        mean = total / np.maximum(seen, 1)
        deviation = np.sqrt(np.maximum(squares / np.maximum(seen, 1) - mean**2, 0))
        deviation[deviation <= 1e-6 * np.abs(mean)] = 1
        self.schema = Schema(
            label_field,
            tuple(codes),
            tuple(features),
            tuple(mean.tolist()),
            tuple(deviation.tolist()),
            size,
            usual,
        )
        self.class_counts = [self._counts[code] for code in codes]

    def _add(
        self, xyz: Array, features: Array, labels: Array, scored: Array, size: VoxelSize
    ) -> None:
        """Store a scan in strips along x, so that a crop reads a few short runs."""
        xyz = xyz - lowest_corner(xyz)
        span = float(xyz[:, 0].max()) + size[0]
        keys = np.floor(xyz[:, 1] / (_STRIP * size[1])) * span + xyz[:, 0]
        order = np.argsort(keys, kind="stable")
        parts = {"keys": keys, "xyz": xyz, "features": features, "labels": labels}
        for name, values in parts.items():
            np.save(self._folder / f"{len(self)}.{name}.npy", values[order])
        np.save(self._folder / f"{len(self)}.scored.npy", np.flatnonzero(scored[order]))
        self._spans.append(span)
        self._weights.append(int(scored.sum()))
        codes, counts = np.unique(labels[scored], return_counts=True)
        self._counts.update(dict(zip(codes.tolist(), counts.tolist())))
        finite = [column[np.isfinite(column)].astype(np.float64) for column in features.T]
        self._moments += np.array([[len(v), v.sum(), (v * v).sum()] for v in finite]).T
        cells = ops.sparse_quantize(xyz, size).coords
        self._voxels += len(cells)
        self._strip_cells += ops.downsample_coords(cells, (_STRIP, _STRIP, 2**30)).capacity

    def __len__(self) -> int:
        """The number of scans that have a labelled point."""
        return len(self._weights)

    def radius_for(self, voxels: int) -> float:
        """The radius of a crop that holds about this many voxels."""
        per_column = self._voxels / (self._strip_cells * _STRIP**2)
        return math.sqrt(voxels / per_column / math.pi) * self.schema.voxel_size[0]

    def sample(self, rng: np.random.Generator, radius: float) -> Sample:
        """A crop with standardized features, around a labelled point drawn uniformly."""
        scan = rng.choice(len(self), p=np.divide(self._weights, sum(self._weights)))
        keys, xyz, features, labels, scored = (
            np.load(self._folder / f"{scan}.{name}.npy", mmap_mode="r")
            for name in ("keys", "xyz", "features", "labels", "scored")
        )
        schema, span = self.schema, self._spans[scan]
        centre = np.array(xyz[scored[rng.integers(len(scored))]])
        height = _STRIP * schema.voxel_size[1]
        strips = (
            np.arange((centre[1] - radius) // height, (centre[1] + radius) // height + 1) * span
        )
        edges = np.clip(
            [centre[0] - radius, centre[0] + radius], 0, span - schema.voxel_size[0] / 2
        )
        runs = [slice(*np.searchsorted(keys, strip + edges)) for strip in strips]
        near = Sample(
            *(np.concatenate([part[run] for run in runs]) for part in (xyz, features, labels))
        )
        inside = crop(near, centre, radius)
        return Sample(
            inside.xyz + rng.random(3) * schema.voxel_size,  # or the centre always sits on a corner
            standardize(inside.features, schema.mean, schema.deviation),
            class_indices(inside.labels, schema.classes),
        )
