"""Scans on the disk, sorted so that a crop reads a few short runs."""

import math
from typing import NamedTuple

import numpy as np

from ... import ops
from ...kernels import Array
from ...ops.spacing import lowest_corner
from ...storage.store import Store, Stored
from ..scans.schema import VoxelSize
from .batches import Sample, crop

_STRIP = 16  # voxels
_ENOUGH_VOXELS = 50_000  # among scans of any density, a larger one is drawn no more often


class _Strips(NamedTuple):
    span: float
    voxels_per_column: float
    arrays: tuple[Stored, ...]


class Crops:
    """Each scan is stored in strips along x."""

    def __init__(self, size: VoxelSize, any_density: bool) -> None:
        self._size, self._store, self._any_density = size, Store(), any_density
        self._scans: list[_Strips] = []
        self._weights: list[int] = []
        self._voxels = self._columns = 0

    def __len__(self) -> int:
        return len(self._scans)

    def add(self, xyz: Array, features: Array, labels: Array, scored: Array) -> None:
        """A crop's centre is one of the ``scored`` points of all scans."""
        xyz = xyz - lowest_corner(xyz)
        span = float(xyz[:, 0].max()) + self._size[0]
        keys = np.floor(xyz[:, 1] / (_STRIP * self._size[1])) * span + xyz[:, 0]
        order = np.argsort(keys, kind="stable")
        arrays = [self._store.add(part[order]) for part in (keys, xyz, features, labels)]
        arrays.append(self._store.add(np.flatnonzero(scored[order])))
        cells = ops.sparse_quantize(xyz, self._size).coords
        columns = ops.downsample_coords(cells, (_STRIP, _STRIP, 2**30)).capacity * _STRIP**2
        self._scans.append(_Strips(span, len(cells) / columns, tuple(arrays)))
        weight = min(len(cells), _ENOUGH_VOXELS) if self._any_density else int(scored.sum())
        self._weights.append(weight)
        self._voxels += len(cells)
        self._columns += columns

    def radius_for(self, voxels: int) -> float:
        return math.sqrt(voxels / (self._voxels / self._columns) / math.pi) * self._size[0]

    def sample(self, rng: np.random.Generator, radius: float) -> Sample:
        span, per_column, arrays = self._scans[
            rng.choice(len(self), p=np.divide(self._weights, sum(self._weights)))
        ]
        if self._any_density:
            radius *= math.sqrt(self._voxels / self._columns / per_column)
        keys, xyz, features, labels, scored = (self._store[each] for each in arrays)
        centre, height = np.array(xyz[scored[rng.integers(len(scored))]]), _STRIP * self._size[1]
        strips = (
            np.arange((centre[1] - radius) // height, (centre[1] + radius) // height + 1) * span
        )
        edges = np.clip([centre[0] - radius, centre[0] + radius], 0, span - self._size[0] / 2)
        runs = [slice(*np.searchsorted(keys, strip + edges)) for strip in strips]
        near = Sample(
            *(np.concatenate([part[run] for run in runs]) for part in (xyz, features, labels))
        )
        return crop(near, centre, radius)


def trimmed(sample: Sample, size: VoxelSize, voxels: int) -> Sample:
    """The narrower cylinder about the origin that holds at most about this many voxels."""
    places = np.asarray(ops.sparse_quantize(sample.xyz, size).coords)[:, 1:3] + 0.5
    if len(places) <= voxels:
        return sample
    distances = np.hypot(*(places * size[:2]).T)
    return crop(sample, (0, 0, 0), max(float(np.partition(distances, voxels)[voxels]), 2 * size[0]))
