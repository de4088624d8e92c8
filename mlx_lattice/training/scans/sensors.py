"""Intensity and colour, freed of the scale that their sensor or their file gave them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ...clouds.fields import field_of, has_field
from ...clouds.roles import RGB, plain
from ...io import PointCloud
from ...kernels import Array
from .overview import ENOUGH, Overview

RETURNS = ("returnnumber", "numberofreturns")
SENSORS = ("intensity", *RETURNS, *RGB, "nir")
"""The fields that are features by default, and that a scan may lack. See ``plain``."""

_WHITES = (1, 255, 4095, 65535)
_KNOTS = 129
_LIKE_SCALE = 2.5  # intensities whose spreads differ by less come from one sensor
_FAR = 10  # spreads beyond the bulk of the values
_NO_LIMIT = float(np.finfo(np.float32).max)
UNLIMITED = -_NO_LIMIT, _NO_LIMIT


def usual_range(values: Array) -> tuple[float, float]:
    """Beyond it lie no-data marks such as -9999. A mark is one value, however often it comes."""
    distinct = np.unique(values[np.isfinite(values)]).astype(np.float64)
    if len(distinct) < 4:
        return UNLIMITED
    cut = max(1, len(distinct) // 20)
    low, high = float(distinct[cut]), float(distinct[-1 - cut])
    return max(low - _FAR * (high - low), -_NO_LIMIT), min(high + _FAR * (high - low), _NO_LIMIT)


def within(values: Array, limits: Sequence[float] | Array) -> Array:
    return np.asarray((values >= limits[0]) & (values <= limits[1]))


class Curve(NamedTuple):
    """Takes stored values to what the network sees. Those beyond ``limits`` are missing."""

    stored: Array
    seen: Array
    limits: tuple[float, float]

    def __call__(self, values: Array) -> Array:
        if values.dtype.kind == "u" and values.size > (count := int(values.max(initial=0)) + 1):
            return self(np.arange(count)).take(values)
        seen = np.interp(values, self.stored, self.seen).astype(np.float32)
        seen[~within(values, self.limits)] = np.nan
        return seen


def _by_rank(values: Array) -> Curve:
    """Any two sensors agree on which of two surfaces is brighter, and on little else."""
    limits = usual_range(values)
    values = np.sort(values[within(values, limits)]).astype(np.float64)
    knots = np.unique(values[np.linspace(0, len(values) - 1, _KNOTS).astype(int)])
    ranks = sum(np.searchsorted(values, knots, side) for side in ("left", "right"))
    return Curve(knots, np.asarray(ranks) / (2 * len(values)), limits)


def _by_depth(channels: list[Array]) -> Curve:
    values = np.concatenate(channels).astype(np.float64)
    limits = usual_range(values)
    highest = np.quantile(values[within(values, limits)], 0.999)
    white = next((white for white in _WHITES if highest <= white), highest)
    low = -white if values.min() < 0 and white == 1 else 0  # as some data sets store colour
    return Curve(np.array([low, white]), np.array([0.0, 1]), (low, max(white, limits[1])))


def varies(cloud: PointCloud, name: str) -> bool:
    if not has_field(cloud, name) or (values := field_of(cloud, name)).dtype.kind not in "biuf":
        return False
    values = values[np.isfinite(values)]
    return bool((values != values[:1]).any())


def _curves_for(sample: PointCloud, names: Sequence[str]) -> dict[str, Curve | None]:
    """For each sensor field among ``names``, its curve, or None if the sample lacks its values."""
    curves: dict[str, Curve | None] = {}
    for name in (name for name in names if plain(name) in SENSORS):
        group = [c for c in (RGB if plain(name) in RGB else [name]) if varies(sample, c)]
        if not group or not has_field(sample, name):
            curves[name] = None
        elif plain(name) == "intensity":
            curves[name] = _by_rank(field_of(sample, name).ravel())
        elif plain(name) in RETURNS:
            curves[name] = Curve(np.array([0, 15]), np.array([0, 15]), (1, 15))
        else:
            curves[name] = _by_depth([field_of(sample, c).ravel() for c in group])
    return curves


def _shared_intensity(curves: Sequence[Curve]) -> Curve:
    """One curve for tiles of one survey, so that a forest tile and a road tile agree."""
    ranks = np.linspace(0, 1, _KNOTS)
    return _by_rank(np.concatenate([np.interp(ranks, c.seen, c.stored) for c in curves]))


def _brightness(curve: Curve) -> float:
    """The spread of the stored values, by which one sensor's scale is told from another's."""
    return float(np.ptp(np.interp([0.05, 0.95], curve.seen, curve.stored)))


class Calibration:
    """The curves of the sensor fields, from a sample of a survey's scans.

    Scans whose intensities are on a like scale share one curve. Any other has its own.
    """

    def __init__(self, features: Sequence[str], overviews: Iterable[Overview] = ()) -> None:
        self._features = features
        self._name = next((name for name in features if plain(name) == "intensity"), "")
        self._reported: set[str] = set()
        own = (_curves_for(each.sample, [self._name]).get(self._name) for each in overviews)
        curves = [curve for curve in own if curve]
        self._usual = np.median([*map(_brightness, curves)]) if len(curves) > 1 else np.nan
        alike = list(filter(self._is_usual, curves))
        self._shared = _shared_intensity(alike) if alike else None

    def _is_usual(self, curve: Curve) -> bool:
        return bool(self._usual / _LIKE_SCALE <= _brightness(curve) <= self._usual * _LIKE_SCALE)

    def curves(self, overview: Overview) -> dict[str, Curve | None]:
        curves = _curves_for(overview.sample, self._features)
        own = curves.get(self._name)
        if own and self._shared and self._is_usual(own):
            curves[self._name] = self._shared
        lacking = [name for name in curves if not (curves[name] or name in self._reported)]
        if lacking and overview.points >= ENOUGH:
            self._reported.update(lacking)
            overview.warn(f"a scan has no values in {', '.join(lacking)}; going without")
        return curves
