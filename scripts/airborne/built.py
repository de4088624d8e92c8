"""Simulated buildings, vehicles, fences and wires."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .land import Array, Land, between, turned

OTHER, GROUND, BUILDING = 1, 2, 6


class Box(NamedTuple):
    """A solid with upright sides. ``half`` is its half length and half width."""

    centre: Array
    half: Array
    angle: float
    eaves: float
    label: int
    roof: str = "flat"
    pitch: float = 0.0

    def top(self, xy: Array) -> Array:
        """Its height above each place; -inf beside it."""
        local = turned(xy - self.centre, self.angle)
        along, across = (self.half - np.abs(local)).T
        rise = {
            "flat": 0,
            "gable": across,
            "hip": np.minimum(along, across),
            "lean-to": self.half[1] + local[:, 1],
            "sawtooth": local[:, 0] % 7,
            "mansard": np.minimum(across, 1 + across / 6),
            "vault": np.sqrt(np.maximum(across * (2 * self.half[1] - across), 0)),
            "parapet": np.minimum(along, across) < 0.4,
        }[self.roof]
        is_inside = (along > 0) & (across > 0)
        return np.asarray(np.where(is_inside, self.eaves + self.pitch * rise, -np.inf))


class Town:
    """Builds on a land, which it levels here and there."""

    def __init__(self, land: Land, cover: float) -> None:
        self.land, self.rng = land, land.rng
        self.boxes: list[Box] = []
        self.zone = land.patches(cover, 250)
        self._angle, self._disorder = self.rng.uniform(0, 7), self.rng.choice([0.02, 0.2, 2])

    def _plot(self, centre: Array, half: Array, angle: float) -> tuple[tuple[slice, ...], Array]:
        """A window of the rasters, and each of its cells' distance from a rectangle."""
        reach = float(np.hypot(*half)) + 12
        window = tuple(
            slice(*(np.maximum([c - reach, c + reach], 0) // self.land.step).astype(int))
            for c in centre
        )
        beyond = np.abs(turned(self.land.xy[window] - centre, angle)) - half
        return window, beyond.max(axis=-1)

    def _site(self, half: Array, levels: float) -> tuple[Array, float, float] | None:
        """The centre, angle and ground height of a plot at random, if it is free."""
        land, rng = self.land, self.rng
        centre = rng.uniform(0, land.size, 2)
        angle = self._angle + rng.integers(2) * np.pi / 2 + rng.normal(0, self._disorder)
        if not self.zone[*(centre / land.step).astype(int)]:
            return None
        window, beyond = self._plot(centre, half, angle)
        inside = beyond < land.step / 2
        if not inside.any() or land.is_taken[window][inside].mean() > 0.02:
            return None
        heights = land.heights[window]
        base = float(np.quantile(heights[inside], rng.uniform(0.3, 0.9)))
        if np.ptp(heights[inside]) > 8 + half.max() / 8:
            return None
        if rng.random() < levels:
            slack = np.maximum(beyond - rng.uniform(0, 7), 0) * between(rng, 0.7, 8)
            is_free = ~land.is_taken[window] & (beyond < 11)
            heights[is_free] = np.clip(heights, base - slack, base + slack)[is_free]
        land.is_taken[window] |= inside
        return centre, angle, base

    def _wings(self, main: Box, base: float, count: int) -> Iterator[Box]:
        rng = self.rng
        for _ in range(count):
            centre = main.centre + turned(rng.uniform(-1, 1, 2) * main.half, -main.angle)
            eaves = base + max((main.eaves - base) * rng.uniform(0.4, 1.4), 2.2)
            half = np.maximum(main.half * rng.uniform(0.25, 0.8, 2), 1.2)
            roof = main.roof if rng.random() < 0.6 else "flat"
            angle = main.angle + rng.integers(2) * np.pi / 2
            yield main._replace(centre=centre, half=half, eaves=eaves, roof=roof, angle=angle)

    def _on_the_roof(self, main: Box, count: int) -> Iterator[Box]:
        rng = self.rng
        for _ in range(count):
            centre = main.centre + turned(rng.uniform(-0.8, 0.8, 2) * main.half, -main.angle)
            top = float(main.top(centre[None])[0]) + rng.uniform(0.3, 2.5)
            half = rng.uniform(0.3, min(3, main.half.min() / 3 + 0.4), 2)
            yield Box(centre, half, main.angle, top, BUILDING)

    def add_building(self, kind: str) -> None:
        rng = self.rng
        width, length, height = {
            "shed": (rng.uniform(2.5, 6), rng.uniform(1, 2.5), rng.uniform(2, 3.2)),
            "house": (rng.uniform(5, 12), between(rng, 1, 2.2), rng.uniform(2.5, 7)),
            "row": (rng.uniform(7, 16), between(rng, 2, 7), rng.uniform(4, 20)),
            "court": (rng.uniform(28, 70), between(rng, 1, 1.8), rng.uniform(6, 22)),
            "tower": (rng.uniform(14, 40), between(rng, 1, 2), between(rng, 12, 90)),
            "hall": (between(rng, 20, 150), between(rng, 1, 2.5), between(rng, 3.5, 18)),
        }[kind]
        half = np.array([length * width, width]) / 2
        if not (site := self._site(half, 0.6 if kind != "hall" else 0.9)):
            return
        centre, angle, base = site
        roof = str(
            rng.choice(
                ["gable", "hip", "flat", "mansard", "lean-to"], p=[0.45, 0.2, 0.2, 0.07, 0.08]
            )
        )
        pitch = (
            2.5 if roof == "mansard" else rng.uniform(0.2, 1.7) / (4 if roof == "lean-to" else 1)
        )
        if kind in ("tower", "hall"):
            roof = str(
                rng.choice(
                    ["flat", "parapet", "gable", "sawtooth", "vault"],
                    p=[0.4, 0.2, 0.25, 0.08, 0.07],
                )
            )
            pitch = {"parapet": 0.7, "gable": between(rng, 0.01, 0.25)}.get(
                roof, rng.uniform(0.15, 0.5)
            )
        main = Box(centre, half, angle, base + height, BUILDING, roof, pitch)
        if kind == "court":
            depth = rng.uniform(4, 7)
            for side in range(4):
                turn, (long, short) = angle + side * np.pi / 2, half[:: -1 if side % 2 else 1]
                middle = centre + turned(np.array([0, short - depth]), -turn)
                own = main._replace(centre=middle, half=np.array([long, depth]), angle=turn)
                self.boxes += [
                    own._replace(eaves=own.eaves + rng.normal(0, 1.5)),
                    *self._wings(own, base, 1),
                ]
            return
        self.boxes += [main, *self._wings(main, base, rng.poisson(0.9))]
        self.boxes += self._on_the_roof(main, rng.poisson(rng.random() * min(half.prod() / 15, 20)))

    def add_clutter(self) -> None:
        """A car, a lorry, a fence or a piece of street furniture."""
        rng = self.rng
        length, width, height = [
            (rng.uniform(3.7, 5), 1.8, rng.uniform(0.8, 1.1)),
            (rng.uniform(6, 14), 2.5, rng.uniform(2.4, 3.8)),
            (rng.uniform(5, 35), between(rng, 0.08, 0.5), rng.uniform(0.8, 2.2)),
            (rng.uniform(0.3, 2), rng.uniform(0.3, 1.2), rng.uniform(0.5, 2)),
        ][kind := rng.choice(4, p=[0.5, 0.05, 0.25, 0.2])]
        half = np.array([length, width]) / 2
        if site := self._site(half, 0):
            centre, angle, base = site
            self.boxes.append(Box(centre, half, angle, base + height, OTHER))
            if kind == 0:
                cabin = half * (0.55, 0.85)
                self.boxes.append(
                    Box(centre, cabin, angle, base + height + 0.45, OTHER, "hip", 0.2)
                )


def random_town(land: Land) -> Town:
    rng = land.rng
    cover = float(
        rng.choice([0, rng.uniform(0.03, 0.4), rng.uniform(0.4, 1)], p=[0.22, 0.23, 0.55])
    )
    town, hectares = Town(land, cover), land.size**2 / 1e4
    tries = {"hall": 1.2, "court": 1.5, "tower": 0.8, "row": 8, "house": 35, "shed": 14}
    for kind, each_hectare in tries.items():
        often = rng.choice([0, rng.uniform(0.1, 1), rng.uniform(1, 3.5)], p=[0.3, 0.35, 0.35])
        for _ in range(min(rng.poisson(often * each_hectare * max(hectares, 1.5)), 1200)):
            town.add_building(kind)
    for _ in range(min(rng.poisson(rng.uniform(5, 90) * hectares), 1500)):
        town.add_clutter()
    return town


def wires(land: Land, density: float) -> Array:
    """The points of a power line and its poles."""
    rng, height = land.rng, between(land.rng, 6, 45)
    start, angle, span = rng.uniform(0, land.size, 2), rng.uniform(0, 7), 6 * height
    poles = np.arange(-land.size - span, land.size + 2 * span, span)
    places = start + turned(np.column_stack([poles, 0 * poles]), angle)
    feet = land.at(land.heights, places)
    count, lines = (
        int(2 * land.size * min(density * rng.uniform(0.1, 0.8), 12)) + 1,
        rng.integers(1, 7),
    )
    along, line = rng.uniform(-land.size, land.size, count), rng.integers(lines, size=count)
    sag = 0.8 * height * ((along - poles[0]) / span % 1) * (1 - (along - poles[0]) / span % 1)
    z = np.interp(along, poles, feet) + height * (1 - line // 2 * 0.1) - sag
    xy = start + turned(np.column_stack([along, line % 2 * height / 6]), angle)
    pole = rng.integers(len(poles), size=int(len(poles) * height * min(density, 20) / 8))
    up = np.column_stack([places[pole], feet[pole] + rng.uniform(1, height, len(pole))])
    xyz = np.concatenate([np.column_stack([xy, z]), up + rng.normal(0, height / 60, up.shape)])
    return np.asarray(xyz[xyz[:, 2] > land.at(land.heights, xyz[:, :2]) + 1])
