"""Simulated terrain: relief, cliffs, terraces, gorges, embankments and water."""

from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import fft, ndimage

type Array = NDArray[Any]

_CELLS = 512


def between(rng: Generator, low: float, high: float) -> float:
    """A number of any size between two, each octave being equally likely."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def ramp(values: Array) -> Array:
    """From 0 to 1 as the values go from 0 to 1, with rounded ends."""
    own = np.clip(values, 0, 1)
    return np.asarray(own * own * (3 - 2 * own))


def turned(xy: Array, angle: float) -> Array:
    cos, sin = np.cos(angle), np.sin(angle)
    return np.asarray(xy @ np.array([[cos, -sin], [sin, cos]]))


class Land:
    """A square of terrain, as rasters.

    Attributes:
        heights: Of the ground, or of the water.
        is_wet: Where there is water.
        is_taken: Where nothing more may be built.
        decks: For each bridge, its heights where it is, and -inf elsewhere.
    """

    def __init__(self, rng: Generator, size: float, slope: float) -> None:
        self.rng, self.size, self.step = rng, size, size / (_CELLS - 1)
        self.xy = np.moveaxis(np.mgrid[:_CELLS, :_CELLS], 0, -1) * self.step
        relief = self.field(between(rng, 60, 600), rng.uniform(1.9, 3))
        if rng.random() < 0.35:  # sharp ridges, or sharp valleys
            relief = np.abs(relief) * rng.choice([-1, 1])
        share = rng.random() ** 2
        self.heights = relief * (1 - share) * slope / self.steepness(relief).mean()
        self.heights += share * slope * turned(self.xy, rng.uniform(0, 7))[..., 0]
        self.is_wet, self.is_taken = np.zeros((2, _CELLS, _CELLS), bool)
        self.decks: list[Array] = []

    def field(self, wavelength: float, smoothness: float = 4) -> Array:
        """Random values of deviation 1, in patches of about this size."""
        waves = np.hypot(fft.fftfreq(_CELLS, self.step)[:, None], fft.rfftfreq(_CELLS, self.step))
        gains = (1 + (waves * wavelength) ** 2) ** (-smoothness / 2)
        gains[0, 0] = 0
        values = fft.irfft2(gains * np.exp(2j * np.pi * self.rng.random(gains.shape)))
        return np.asarray(values / values.std())

    def patches(self, share: float, wavelength: float) -> Array:
        values = self.field(wavelength, 3)
        return np.asarray(values <= np.quantile(values[::8, ::8], share)) & (share > 0)

    def steepness(self, values: Array) -> Array:
        return np.asarray(np.hypot(*np.gradient(values, self.step)))

    def at(self, values: Array, xy: Array) -> Array:
        order = 0 if values.dtype == bool else 1
        return np.asarray(
            ndimage.map_coordinates(values, xy.T / self.step, order=order, mode="nearest")
        )

    def _beside_a_line(self) -> Array:
        """The signed distance from a winding line."""
        rng = self.rng
        values = self.field(between(rng, 80, 700), rng.uniform(3, 4.5)) + rng.normal(0, 0.6)
        if rng.random() < 0.4:
            across = turned(self.xy - rng.uniform(0, self.size, 2), rng.uniform(0, 7))[..., 0]
            return np.asarray(across + values * between(rng, 0.3, 8))
        sides = (ndimage.distance_transform_edt(side) for side in (values > 0, values <= 0))
        return np.asarray(ndimage.gaussian_filter(np.subtract(*sides), 1) * self.step)

    def add_cliff(self) -> None:
        rng, height = self.rng, between(self.rng, 0.8, 35)
        heights = height * np.clip(1 + rng.uniform(0, 0.8) * self.field(150), 0, 2)
        self.heights += heights * ramp(self._beside_a_line() * between(rng, 0.4, 6) / height)

    def add_terraces(self) -> None:
        """Fields on a hillside, or the benches of a quarry."""
        rng, heights = self.rng, self.heights
        inside = ramp(self.field(250) * 3 + 1)
        if rng.random() < 0.4:
            heights = heights - inside * rng.uniform(8, 40) * np.abs(self.field(300))
        step = float(np.clip(self.steepness(heights).mean() * between(rng, 6, 40), 0.6, 14))
        levels, rests = np.divmod(heights / step, 1)
        stepped = step * (levels + ramp((rests - 0.5) / rng.uniform(0.05, 0.4) + 0.5))
        self.heights = heights + inside * (stepped - heights)

    def add_channel(self) -> None:
        """A ditch, a river or a gorge; or, upside down, a dike."""
        rng, distance = self.rng, np.abs(self._beside_a_line())
        depth = between(rng, 0.5, 25)
        bed, bank = between(rng, 0.3, 4) * depth**0.7, depth / between(rng, 0.3, 3)
        if depth < 9 and rng.random() < 0.4:
            depth, bank = -depth, depth / rng.uniform(0.3, 1)
        self.heights -= depth * ramp(1 - (distance - bed) / bank)
        self.is_taken |= distance < bed
        self.is_wet |= (distance < bed) & (depth > 0) & (rng.random() < 0.5)

    def add_lake(self) -> None:
        level = np.quantile(self.heights, self.rng.uniform(0.03, 0.4))
        self.is_wet |= self.heights < level
        self.is_taken |= self.is_wet
        self.heights = np.maximum(self.heights, level)

    def add_road(self) -> None:
        """On a bank or in a cutting, and where it is high enough perhaps on a bridge."""
        rng, start, angle = (
            self.rng,
            self.rng.uniform(0.2, 0.8, 2) * self.size,
            self.rng.uniform(0, 7),
        )
        along, across = np.moveaxis(turned(self.xy - start, angle), -1, 0)
        steps = np.arange(-1.5 * self.size, 1.5 * self.size)
        line = start + turned(np.column_stack([steps, 0 * steps]), -angle)
        profile = ndimage.gaussian_filter1d(self.at(self.heights, line), between(rng, 5, 50))
        lift = rng.choice([0, rng.uniform(-6, 10), rng.uniform(4, 10)])
        road = np.interp(
            along, steps, profile + lift * np.exp(-((steps / rng.uniform(50, 300)) ** 2))
        )
        beyond = np.abs(across) - between(rng, 1.5, 13)
        slack = np.maximum(beyond, 0) * between(rng, 0.5, 3)
        earthwork = np.clip(self.heights, road - slack, road + slack)
        if rng.random() < 0.6:
            within_span = between(rng, 6, 90) - np.abs(along)
            highest = road - 0.1 - np.maximum(within_span, 0) * between(rng, 0.7, 8)
            spanned = np.minimum(earthwork, np.maximum(self.heights, highest))
            earthwork = np.where(within_span > 0, spanned, earthwork)
            self.decks.append(np.where((beyond < 0) & (within_span > 0), road, -np.inf))
        self.is_wet &= np.abs(earthwork - self.heights) < 0.01
        self.heights = earthwork
        self.is_taken |= beyond < 1

    def add_bumps(self) -> None:
        """Mounds and rocks."""
        rng, wavelength = self.rng, between(self.rng, 4, 25)
        bumps = (
            self.field(wavelength, rng.uniform(2.5, 4)) * wavelength * between(rng, 0.004, 0.035)
        )
        self.heights += bumps * ramp(self.field(120) + rng.normal(0.5, 0.7)) * ~self.is_taken


def random_land(rng: Generator, size: float) -> Land:
    slope = float(
        rng.choice(
            [between(rng, 0.004, 0.08), rng.uniform(0.05, 0.4), rng.uniform(0.3, 1.1)],
            p=[0.42, 0.33, 0.25],
        )
    )
    land = Land(rng, size, slope)
    for add, mean in (
        (land.add_terraces, 0.35),
        (land.add_cliff, 0.7),
        (land.add_channel, 0.7),
        (land.add_lake, 0.15),
        (land.add_road, 0.5 + size / 300),
        (land.add_bumps, 0.5 + slope),
    ):
        for _ in range(rng.poisson(mean * min(0.3 + size / 300, 1))):
            add()
    return land
