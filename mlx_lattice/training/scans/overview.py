"""What one pass over a scan tells of it, in bounded memory."""

import math
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np

from ...clouds.cloud import joined
from ...clouds.fields import is_withheld
from ...clouds.units import map_scale, metres_per_unit
from ...io import PointCloud
from ...kernels import Array, warn
from ...ops.spacing import PATCH, highest_corner, lowest_corner, patch_around, point_spacing
from .schema import Recipe

GOLDEN = (math.sqrt(5) - 1) / 2
"""Its multiples spread evenly with no period, which a scanner's beams would fall in step with."""

ENOUGH = 1000
"""The points below which their statistics prove nothing."""

_SAMPLE = 2**16  # points
SMALL_PATCH = 2**15  # points: enough to notice other units


def usable_points(cloud: PointCloud, recipe: Recipe, preset: str = "") -> Array:
    """The mask of those that count. A spinning sensor stores a ray with no return at the origin."""
    kept = cloud.finite
    if recipe.reads_meanings:
        kept &= ~is_withheld(cloud)
        if preset == "driving":
            kept &= cloud.xyz.any(axis=1)
    return kept


class Overview:
    """Statistics of a scan's usable points, which ``add`` takes a chunk at a time.

    Attributes:
        path: The scan's file, if it has one.
        scale: The metres in a unit of each axis, or None if that is not known.
        points: The number of points.
        low: Their lowest corner, in metres.
        high: Their highest corner.
    """

    def __init__(
        self,
        path: Path | None,
        first: PointCloud,
        recipe: Recipe,
        units: str | None,
        patch_points: int = PATCH,
    ) -> None:
        self.path = path
        self.scale = metres_per_unit(first, units) if recipe.reads_meanings or units else None
        if self.scale is not None and recipe.corrects_scale:
            self.scale = self.scale * map_scale(first, self.scale)
        self.points = 0
        self.low, self.high = np.zeros((2, 3))
        self._patch_points = patch_points
        self._patch, self._centre = np.zeros((0, 3)), np.zeros(3)
        self._sampled: list[tuple[Array, PointCloud]] = []

    def add(self, chunk: PointCloud, rows: Array) -> Array:
        """Count these rows of a chunk, and return their positions in metres."""
        xyz = self.in_metres(chunk.xyz if len(rows) == len(chunk) else chunk.xyz.take(rows, axis=0))
        if len(rows):
            if not self.points:
                self.low = self.high = self._centre = xyz[len(xyz) // 2].copy()
            self.low = np.minimum(self.low, lowest_corner(xyz))
            self.high = np.maximum(self.high, highest_corner(xyz))
            candidates = np.concatenate([self._patch, xyz])
            self._patch = patch_around(candidates, self._centre, self._patch_points)
        draws = np.arange(self.points, self.points + len(rows)) * GOLDEN
        draws -= np.floor(draws)
        self.points += len(rows)
        share = min(1, _SAMPLE / max(self.points, 1))
        earlier = [(own[own < share], part.select(own < share)) for own, part in self._sampled]
        earlier.append((draws[draws < share], chunk.select(rows[draws < share])))
        all_draws = np.concatenate([own for own, _ in earlier])
        self._sampled = [(all_draws, joined(part for _, part in earlier))]
        return xyz

    @classmethod
    def of(
        cls, path: Path | None, chunks: Iterable[PointCloud], recipe: Recipe, units: str | None
    ) -> "Overview":
        """Of one or more chunks, whose points are all usable."""
        first, *others = chunks
        overview = cls(path, first, recipe, units)
        for chunk in (first, *others):
            overview.add(chunk, np.arange(len(chunk)))
        return overview

    def in_metres(self, xyz: Array) -> Array:
        return xyz if self.scale is None or (self.scale == 1).all() else xyz * self.scale

    @property
    def sample(self) -> PointCloud:
        """Points from all over the scan, with their fields, as they are stored."""
        return self._sampled[0][1]

    @property
    def extents(self) -> Array:
        with np.errstate(over="ignore"):
            return np.asarray(self.high - self.low)

    @cached_property
    def spacing(self) -> float:
        """In metres, or 0 if there are too few points to tell. No chunk may follow."""
        spacing, self._patch = point_spacing(self._patch), self.patch
        return spacing

    @property
    def patch(self) -> Array:
        """Some positions in metres, with all those between them."""
        return patch_around(self._patch, self._centre, SMALL_PATCH)

    def warn(self, message: str) -> None:
        warn(f"{self.path}: {message}" if self.path else message)
