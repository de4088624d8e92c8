"""What one pass over a scan tells of it, in bounded memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...io import PointCloud
from ...io.cloud import joined
from ...kernels import Array
from .draws import even_draws
from .fields import is_withheld, plain
from .problems import warn_of_scan
from .schema import Schema
from .sensors import Curve, brightness, curves_for, shared_intensity
from .units import lowest_corner, metres_per_unit, patch_around, point_spacing

_SAMPLE = 2**16  # points


def usable(cloud: PointCloud, version: int, preset: str = "") -> Array:
    """The points that count. A spinning sensor stores a ray with no return at its own place."""
    kept = cloud.finite
    if version > 1:
        kept &= ~is_withheld(cloud)
    if version > 1 and preset == "driving":
        kept &= cloud.xyz.any(axis=1)
    return kept


@dataclass(frozen=True, eq=False)
class Overview:
    """Of a scan's usable points. Positions are as they are stored; ``scale`` makes them metres.

    Attributes:
        points: How many there are.
        low: Their lowest corner.
        high: Their highest corner.
        sample: Some from all over the scan, with their fields.
        patch: All those around one place.
        scale: The metres in a unit of each axis, or None if that is not known.
    """

    points: int
    low: Array
    high: Array
    sample: PointCloud
    patch: Array
    scale: Array | None

    @classmethod
    def of(
        cls, chunks: Iterable[PointCloud], version: int, preset: str = "", units: str | None = None
    ) -> "Overview":
        points, share, parts = 0, 1.0, list[tuple[Array, PointCloud]]()
        low, high, patch, centre = np.full(3, np.inf), np.full(3, -np.inf), np.zeros((0, 3)), None
        for chunk in chunks:
            rows = np.flatnonzero(usable(chunk, version, preset))
            draws = even_draws(points, len(rows))
            points += len(rows)
            share = min(1, _SAMPLE / max(points, 1))
            parts = [(d[d < share], part.select(d < share)) for d, part in parts]
            parts.append((draws[draws < share], chunk.select(rows[draws < share])))
            if len(xyz := chunk.xyz[rows]):
                low, high = (
                    np.minimum(low, lowest_corner(xyz)),
                    np.maximum(high, -lowest_corner(-xyz)),
                )
                centre = xyz[len(xyz) // 2].copy() if centre is None else centre
                patch = patch_around(np.concatenate([patch, xyz]), centre)
        sample = joined(part for _, part in parts)
        scale = metres_per_unit(sample, units) if version > 1 or units else None
        low, high = np.where(points > 0, [low, high], 0)
        return cls(points, low, high, sample, patch, scale)

    def in_metres(self, xyz: Array) -> Array:
        return xyz if self.scale is None or (self.scale == 1).all() else xyz * self.scale

    @cached_property
    def spacing(self) -> float:
        """In metres, or 0 if there are too few points to tell."""
        return point_spacing(self.in_metres(self.patch))

    def light(self) -> "Overview":
        """The same without the patch, for keeping many."""
        made = replace(self, patch=self.patch[:0])
        vars(made)["spacing"] = self.spacing
        return made


class Calibration:
    """The curves of the sensor fields, from a sample of a survey's scans.

    Scans whose intensities are on a like scale share one curve. Any other has its own.
    """

    def __init__(self, features: Sequence[str], overviews: Iterable[Overview] = ()) -> None:
        self._features = features
        self._name = next((name for name in features if plain(name) == "intensity"), "")
        own = (curves_for(each.sample, [self._name]).get(self._name) for each in overviews)
        self._curves = [curve for curve in own if curve]
        self._reported: set[str] = set()

    def curves(self, overview: Overview) -> dict[str, Curve | None]:
        curves = curves_for(overview.sample, self._features)
        if (own := curves.get(self._name)) and len(self._curves) > 1:
            usual = np.median([brightness(curve) for curve in self._curves])
            alike = [c for c in self._curves if usual / 2.5 <= brightness(c) <= usual * 2.5]
            if alike and usual / 2.5 <= brightness(own) <= usual * 2.5:
                curves[self._name] = shared_intensity(alike)
        lacking = [
            name for name, curve in curves.items() if not curve and name not in self._reported
        ]
        if lacking and overview.points >= 1000:
            self._reported.update(lacking)
            warn_of_scan(f"a scan has no values in {', '.join(lacking)}; going without")
        return curves


def overview_for(chunks: Iterable[PointCloud], schema: Schema, units: str | None) -> Overview:
    return Overview.of(chunks, schema.version, schema.preset, units)
