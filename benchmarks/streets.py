"""A simulated street with kerbs, as a spinning sensor of 64 beams sees it from a car."""

import numpy as np
from numpy.random import Generator

from mlx_lattice.io import PointCloud
from mlx_lattice.kernels import Array

CAR, ROAD, PAVEMENT, BUILDING, FENCE, LEAVES, TRUNK, GRASS, POLE = (
    10,
    40,
    48,
    50,
    51,
    70,
    71,
    72,
    80,
)
_BRIGHTNESS = {
    CAR: 0.15,
    ROAD: 0.25,
    PAVEMENT: 0.29,
    BUILDING: 0.3,
    FENCE: 0.3,
    LEAVES: 0.33,
    TRUNK: 0.3,
    GRASS: 0.37,
    POLE: 0.3,
}
_CELL, _RANGE, _SENSOR_HEIGHT, _STEP = 0.05, 50.0, 1.73, 0.04  # metres
_AXIS = np.arange(-_RANGE - 1, _RANGE + 1, _CELL, dtype=np.float32)


class _Street:
    """Rasters of what is solid, and of the space that leaves take."""

    def __init__(self, rng: Generator) -> None:
        self.rng, x, y = rng, _AXIS[:, None], _AXIS[None]
        self.half_width, self.paved = rng.uniform(3, 5), rng.uniform(1.8, 3.2)
        self.middle = np.polynomial.Polynomial(rng.normal(0, [1, 0.04, 0.002]))
        beyond = np.abs(y - self.middle(x)) - self.half_width
        side_street = np.abs(x - rng.choice([-1, 1]) * rng.uniform(10, 30)) - 3
        self.beyond = np.where(y * rng.choice([-1, 1]) > 0, np.minimum(beyond, side_street), beyond)
        kerb = rng.uniform(0.08, 0.14) * np.clip(2 + 2 * np.sin(x / rng.uniform(2, 4)), 0.3, 1)
        self.labels = np.select(
            [self.beyond < 0, self.beyond < self.paved], [ROAD, PAVEMENT], GRASS
        )
        self.top = 0.02 * np.abs(self.beyond.clip(max=6)) + kerb * (self.beyond > 0)
        self.top += rng.normal(0, 0.015) * x + rng.normal(0, 0.01) * y
        self.top += 0.03 * np.sin(x / 3.1 + rng.uniform(0, 7)) * np.sin(y / 2.3)
        self.top += rng.exponential(0.025, self.top.shape) * (self.labels == GRASS)
        self.top -= self.top[len(_AXIS) // 2, len(_AXIS) // 2] + _SENSOR_HEIGHT
        self.leaves = np.zeros((2, *self.top.shape), np.float32)

    def add(self, label: int, x: float, beyond: float, size: tuple[float, float, float]) -> None:
        """On one side of the road, this far beyond its edge."""
        y = self.middle(x) + self.rng.choice([-1, 1]) * (self.half_width + beyond)
        sides = [np.abs(_AXIS - middle) < side / 2 for middle, side in zip((x, y), size)]
        window = np.ix_(*sides)
        if not self.top[window].size or (np.abs([x, y]) < np.add(size[:2], 3) / 2).all():
            return
        if beyond > 0 and self.beyond[window].min() < 0:
            return
        u, v = np.meshgrid(*(np.linspace(-1, 1, side.sum()) for side in sides), indexing="ij")
        ground = self.top[window].min()
        if label == LEAVES:
            half = np.sqrt(np.maximum(1 - u * u - v * v, 0)) * min(size[:2]) / 2
            self.leaves[0][window] = ground + size[2] - half
            self.leaves[1][window] = ground + size[2] + half
            if size[2] < 2:
                return
            label = TRUNK
        car = np.clip(1.5 - 1.3 * np.abs(u), 0.6, 1) * (1 - 0.3 * v**6)
        top = ground + size[2] * {CAR: car, TRUNK: np.hypot(u, v) < 0.1}.get(label, 1)
        self.labels[window] = np.where(top > self.top[window] + 0.1, label, self.labels[window])
        self.top[window] = np.maximum(self.top[window], top)

    def furnish(self) -> None:
        draw, paved = self.rng.uniform, self.paved
        for _ in range(12):
            x = draw(-45, 45, 6)
            self.add(CAR, x[0], draw(-1.1, -0.3), (draw(3.8, 4.8), 1.8, draw(1.4, 1.7)))
            self.add(BUILDING, x[1], paved + draw(6, 12), (draw(8, 16), 10, 8))
            self.add(FENCE, x[2], paved + 0.3, (draw(4, 12), 0.12, draw(0.8, 1.6)))
            self.add(POLE, x[3], 0.4, (0.12, 0.12, draw(2.5, 6)))
            self.add(LEAVES, x[4], paved + draw(1, 4), (draw(2, 8), draw(1.5, 3), draw(0.4, 1)))
            self.add(LEAVES, x[5], paved + draw(1, 5), (4.5, 4.5, draw(3.5, 5)))


def street_sweep(seed: int) -> PointCloud:
    """With SemanticKITTI's codes in ``label``. Each beam has its own small errors."""
    rng = np.random.default_rng([seed, 48])
    street = _Street(rng)
    street.furnish()
    beams, turns = np.divmod(np.arange(64 * 2000), 2000)
    up, around = np.radians(np.linspace(-24.8, 2, 64))[beams], turns * 2 * np.pi / 2000
    rays = np.column_stack([np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)])
    ranges, labels, going = (
        np.zeros(len(rays)),
        np.zeros(len(rays), np.uint16),
        np.arange(len(rays)),
    )
    for distance in np.arange(2.5, _RANGE, _STEP):
        x, y, z = rays[going].T * distance
        cell = tuple(((along - _AXIS[0]) / _CELL).astype(int) for along in (x, y))
        is_leaf = (z > street.leaves[0][cell]) & (z < street.leaves[1][cell])
        is_leaf &= rng.random(len(z)) < 0.1
        ends = is_leaf | (z < street.top[cell])
        labels[going[ends]] = np.where(is_leaf, LEAVES, street.labels[cell])[ends]
        ranges[going[ends]], going = distance, going[~ends]
    ranges += rng.normal(0, 0.015, len(rays)) + rng.normal(0, 0.02, 64)[beams]
    xyz = rays * ranges[:, None]
    xyz[:, 2] += ranges * rng.normal(0, 0.0007, 64)[beams]
    return PointCloud(
        xyz, {"intensity": _intensity(rng, xyz, labels, beams), "label": labels}
    ).select(labels > 0)


def _intensity(rng: Generator, xyz: Array, labels: Array, beams: Array) -> Array:
    own = np.array([_BRIGHTNESS.get(code, 0) for code in range(POLE + 1)])[labels]
    own += 0.03 * np.sin(xyz[:, 0] / 2.7 + labels) * np.sin(xyz[:, 1] / 1.9)
    own *= rng.normal(1, 0.12, 64)[beams] * np.clip(1.3 - np.hypot(*xyz[:, :2].T) / 40, 0.3, 1)
    return np.float32((own + rng.normal(0, 0.05, len(own))).clip(0, 0.99).round(2))
