"""A made-up airborne scan, for the demo, the benchmarks and the tests."""

import numpy as np

from ..io import PointCloud
from ..kernels import Array

_GROUND, _SHRUB, _TREE, _BUILDING = 2, 4, 5, 6
_LOT = 12.0


def synthetic_town(size: float = 96.0, density: float = 12.0, seed: int = 0) -> PointCloud:
    """Houses, trees and shrubs on rolling ground, ``size`` metres a side, labelled with LAS codes.

    Args:
        size: The side of the square.
        density: The points in a square metre.
        seed: Decides the scene.
    """
    rng = np.random.default_rng(seed)
    count, lots = int(size * size * density), int(size / _LOT) + 1
    xy = rng.uniform(0, size, (count, 2))
    lot = (xy // _LOT).astype(np.int64) @ np.array([lots, 1])
    order = np.argsort(lot, kind="stable")
    xy, lot = xy[order], lot[order]

    def per_lot(low: float, high: float) -> Array:
        return np.asarray(rng.uniform(low, high, lots * lots)[lot])

    use, reach, top = per_lot(0, 1), per_lot(2.5, 4.5), per_lot(4, 11)
    u, v = xy[:, 0] % _LOT - per_lot(5, 7), xy[:, 1] % _LOT - per_lot(5, 7)
    dome = np.sqrt(np.maximum(1 - (u * u + v * v) / reach**2, 0))
    leafy = (dome > 0) & (rng.random(count) < 0.8)
    kinds = [
        (use < 0.4) & (np.abs(u) < reach) & (np.abs(v) < 4),
        (use > 0.6) & leafy,
        (use > 0.4) & leafy,
    ]
    depth = rng.uniform(0.3, 1, count) * dome
    heights = [top - per_lot(0, 0.6) * np.abs(v), top * (0.5 + 0.6 * depth), 0.3 + 1.2 * depth]
    labels = np.select(kinds, [_BUILDING, _TREE, _SHRUB], _GROUND).astype(np.uint8)
    z = (
        2 * np.sin(xy[:, 0] / 23)
        + 1.5 * np.cos(xy[:, 1] / 17)
        + np.select(kinds, heights)
        + rng.normal(0, 0.03, count)
    )
    intensity = rng.normal(np.select(kinds, [1100, 800, 850], 1000), 250).clip(0).astype(np.uint16)
    return PointCloud(np.column_stack([xy, z]), {"intensity": intensity, "classification": labels})
