"""Simulated vegetation, as the layers that a pulse passes on its way down."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from .land import Array, Land, between, ramp, turned


class Layer(NamedTuple):
    """For each pulse, the height at which it meets leaves, and the chance of an echo."""

    z: Array
    chance: Array


class Foliage:
    """Draws a number from 0 to 1 for each pulse. Dense leaves form clumps, which are smooth."""

    def __init__(self, land: Land, xy: Array) -> None:
        self._rng, self._xy = land.rng, xy
        self._share = land.rng.choice([0, land.rng.uniform(0.5, 1), 1])
        self._width = between(land.rng, 1, 4.5)

    def __call__(self) -> Array:
        rng, xy = self._rng, self._xy
        bent = xy + 0.4 * self._width * np.sin(xy[:, ::-1] * 2.3 / self._width + rng.uniform(0, 7))
        x, y = (turned(bent, rng.uniform(0, 7)) // self._width % 256).astype(int).T
        clumps = rng.random((256, 256))[x, y] * 0.99 + 0.01 * rng.random(len(xy))
        return np.where(rng.random(len(xy)) < self._share, clumps, rng.random(len(xy)))

    def depths(self, mean: float) -> Array:
        return np.asarray(-mean * np.log1p(-self()))


def _crowns(
    land: Land, xy: Array, zone: Array, height: float, cover: float, overlaps: int
) -> Iterator[Layer]:
    """Of plants of about this height, which would shade ``cover`` times the zone."""
    rng = land.rng
    is_conifer = rng.choice([0, rng.random(), 1], p=[0.5, 0.25, 0.25]) * (height > 4)
    radius = float(np.clip(height * rng.uniform(0.2, 0.45) * (1 - 0.4 * is_conifer), 0.5, 8))
    radius = max(radius, min(height * rng.uniform(0.5, 1.2), 2.5))
    count = min(int(cover * land.size**2 / (np.pi * radius**2)), 120_000)
    stems = rng.uniform(0, land.size, (count, 2))
    stems = stems[land.at(zone, stems)]
    if len(stems) <= overlaps:
        return
    sizes = np.exp(rng.normal(0, rng.uniform(0.08, 0.4), len(stems)))
    sizes *= np.exp(land.at(land.field(80), stems) * rng.uniform(0, 0.3))
    sizes = np.minimum(sizes, 2)
    feet, pointed = land.at(land.heights, stems), rng.random(len(stems)) < is_conifer
    depths = np.clip(rng.uniform(0.35, 0.9) + rng.normal(0, 0.1, len(stems)), 0.2, 1)
    thickness, way_in = rng.uniform(0.45, 1), between(rng, 0.04, 0.4)
    draw = Foliage(land, xy)
    distances, nearest = cKDTree(stems).query(xy, list(range(1, overlaps + 1)))
    for distance, stem in zip(distances.T, nearest.T):
        out = distance / (radius * sizes[stem] ** 0.8) * (0.85 + 0.3 * draw())
        shape = np.where(pointed[stem], 1 - out, np.sqrt(np.maximum(1 - out**2, 0)))
        tall, deep = height * sizes[stem], height * sizes[stem] * depths[stem]
        top = feet[stem] + tall - deep * (1 - shape) * np.where(pointed[stem], 1, 0.6)
        room = top - (feet[stem] + tall - deep)
        chance = (out < 1) * thickness * np.minimum(0.4 + 2 * shape, 1)
        yield Layer(top - np.minimum(draw.depths(way_in), 1) * room, chance)
        if height > 4:
            yield Layer(top - draw() * room, chance * 0.6)
            yield Layer(feet[stem] + rng.random(len(xy)) * (top - feet[stem]), chance * 0.07)


def _hedges(land: Land, xy: Array, ground: Array) -> Layer:
    rng, lines = land.rng, land.field(between(land.rng, 30, 200))
    distance = land.at(np.abs(lines) / np.maximum(land.steepness(lines), 1e-4), xy)
    is_there = (distance < rng.uniform(0.4, 1.5)) & land.at(
        land.patches(0.5, 40) & ~land.is_taken, xy
    )
    return Layer(
        ground + between(rng, 0.8, 3.5) * (1 - rng.exponential(0.12, len(xy))), 0.9 * is_there
    )


def _herbs(land: Land, xy: Array, ground: Array, zone: Array) -> Layer:
    """Grass, ferns or crops."""
    rng = land.rng
    heights = between(rng, 0.15, 2.2) * np.exp(land.at(land.field(8), xy) * rng.uniform(0.05, 0.5))
    fading = land.at(ramp(land.field(60) * between(rng, 1, 20) + 0.5), xy)
    z = ground + heights * fading * rng.random(len(xy)) ** rng.uniform(0.3, 1)
    return Layer(z, rng.uniform(0.2, 0.85) * land.at(zone, xy))


def random_plants(land: Land, xy: Array, ground: Array) -> Iterator[Layer]:
    rng, is_free = land.rng, ~land.is_taken
    forest = (
        land.patches(rng.choice([0, rng.uniform(0.05, 0.8), 1], p=[0.35, 0.45, 0.2]), 200) & is_free
    )
    if forest.any():
        yield from _crowns(land, xy, forest, between(rng, 5, 36), between(rng, 0.4, 4), 3)
        if rng.random() < 0.6:
            yield from _crowns(land, xy, forest, between(rng, 1, 7), between(rng, 0.15, 3), 2)
    if rng.random() < 0.8:
        yield from _crowns(land, xy, is_free, between(rng, 4, 20), between(rng, 0.01, 0.4), 2)
    if rng.random() < 0.8:
        scrub = land.patches(rng.uniform(0.1, 1), 60) & is_free
        yield from _crowns(land, xy, scrub, between(rng, 0.6, 3.5), between(rng, 0.01, 1), 2)
    if rng.random() < 0.35:
        yield _hedges(land, xy, ground)
    if rng.random() < 0.55:
        zone = forest if rng.random() < 0.5 else land.patches(rng.uniform(0.1, 0.7), 100) & is_free
        yield _herbs(land, xy, ground, zone)


def closed_canopy(land: Land, xy: Array, ground: Array) -> tuple[list[Layer], Array]:
    """A rain forest or a thicket, and the pulses that end in it."""
    rng = land.rng
    share = rng.choice([rng.uniform(0.3, 1), 1])
    zone = land.at(land.patches(share, 200) & ~land.is_taken, xy)
    height = between(rng, *[(2, 8), (6, 35), (12, 35)][rng.integers(3)])
    draw = Foliage(land, xy)
    crowns = land.at(np.abs(land.field(3 + height * rng.uniform(0.6, 2), 3)), xy)
    stands = np.exp(land.at(land.field(90, 2.5), xy) * rng.uniform(0.1, 0.6))
    top = height * np.minimum(stands, 1.8) * (1 + (crowns - 0.8) * rng.uniform(0.05, 0.3))
    depths = np.minimum(draw.depths(between(rng, max(0.03, 0.4 / height), 0.35)), 0.9)
    layers = [Layer(ground + top * (1 - depths), zone * rng.uniform(0.7, 1))]
    for _ in range(3):
        storeys = draw() ** between(rng, 0.3, 1.3) * (1 - depths)
        if rng.random() < 0.4:  # the flat crowns of lower plants
            storeys = ramp(0.5 + 0.25 * land.at(land.field(6), xy)) * rng.uniform(0.2, 0.9)
        layers.append(Layer(ground + top * storeys, zone * rng.uniform(0.1, 0.6)))
    gaps = np.exp(land.at(land.field(between(rng, 8, 80), 2), xy) * rng.uniform(0.2, 1.6))
    light = between(rng, 0.03, 0.6) * gaps
    return layers, zone & (rng.random(len(xy)) > light)
