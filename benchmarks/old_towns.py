"""A simulated old town from the air: narrow houses with steep roofs, among trees."""

import numpy as np

from mlx_lattice.io import PointCloud
from scripts.airborne.built import BUILDING, Box
from scripts.airborne.labels import GROUND_OR_GRASS
from scripts.airborne.land import Land, turned
from scripts.airborne.sensor import scanned

_SIZE = 90.0  # metres


def old_town(seed: int) -> PointCloud:
    """With LAS's classes. A pulse that meets the edge of a roof gives two echoes."""
    rng = np.random.default_rng([seed, 6])
    land, angle, boxes = Land(rng, _SIZE, 0.005), rng.uniform(0, 7), []
    for across in np.arange(-70, 70, rng.uniform(20, 26)):
        widths = rng.uniform(3.5, 7, 28)
        for along, width in zip(np.cumsum(widths) - widths / 2 - 70, widths):
            centre = _SIZE / 2 + turned(np.array([across + rng.normal(0, 1), along]), -angle)
            half, eaves = np.array([rng.uniform(4, 7), width / 2]), rng.uniform(3, 10)
            roof, pitch = str(rng.choice(["gable", "hip"])), rng.uniform(1.1, 1.9)
            house = Box(centre, half, angle, eaves, BUILDING, roof, pitch)
            chimney = centre + turned(half * rng.uniform(-0.8, 0.8, 2), -angle)
            top = float(house.top(chimney[None])[0]) + rng.uniform(0.5, 1.5)
            if rng.random() < 0.85:
                boxes += [house, Box(chimney, rng.uniform(0.3, 1, 2), angle, top, BUILDING)]
                land.is_taken |= np.isfinite(house.top(land.xy.reshape(-1, 2))).reshape(
                    land.is_taken.shape
                )
    cloud = scanned(land, boxes, rng.uniform(10, 18))
    codes = cloud["classification"]
    codes[codes == GROUND_OR_GRASS] = 2
    is_split = (
        (codes == BUILDING) & (cloud["number_of_returns"] == 1) & (rng.random(len(codes)) < 0.12)
    )
    cloud["number_of_returns"][is_split] = 2
    cloud.xyz += rng.normal(0, [0.05, 0.05, 0.02], cloud.xyz.shape)
    return cloud
