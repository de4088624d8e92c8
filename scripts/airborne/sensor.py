"""Scans a simulated scene from the air, and gives any scan the faults of another survey."""

import numpy as np
from numpy.random import Generator
from scipy.spatial import cKDTree

from mlx_lattice.io import PointCloud

from . import labels
from .built import GROUND, OTHER, Box, random_town, wires
from .land import Array, Land, between, random_land, turned
from .plants import closed_canopy, random_plants

_SENSED = "intensity", "return_number", "number_of_returns"


def _pulses(rng: Generator, size: float, density: float) -> Array:
    """In the lines of one or more strips."""
    strips, found = int(rng.integers(1, 4)), []
    for strip in range(strips):
        spacing, stretch = (density / strips) ** -0.5, between(rng, 1, 2)
        axes = (np.arange(-0.75 * size, 0.75 * size, spacing * s) for s in (stretch, 1 / stretch))
        xy = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
        xy = xy + rng.normal(0, spacing * between(rng, 0.05, 0.6), xy.shape)
        xy = xy[(xy[:, 0] > rng.uniform(-1.2, 0.2) * size) | (strip == 0)]
        found.append(turned(xy, rng.uniform(0, 7)) + size / 2)
    xy = np.concatenate(found)
    return np.asarray(xy[((xy > 0) & (xy < size)).all(axis=1)])


def _solid(land: Land, boxes: list[Box], xy: Array, tree: cKDTree) -> tuple[Array, Array]:
    """The height and the label of what stops each pulse."""
    z, found = land.at(land.heights, xy), np.full(len(xy), GROUND)
    for deck in land.decks:
        is_over = land.at(np.isfinite(deck), xy) & (land.at(np.isfinite(deck) * 1.0, xy) > 0.999)
        top = np.where(is_over, land.at(np.nan_to_num(deck, neginf=0), xy), -np.inf)
        found[top > z + 0.5], z = OTHER, np.maximum(z, top)
    for box in boxes:
        rows = np.array(tree.query_ball_point(box.centre, np.hypot(*box.half)), int)
        top = box.top(xy[rows])
        found[rows[top > z[rows] + 0.1]], z[rows] = box.label, np.maximum(z[rows], top)
    return z, found


def _walls(rng: Generator, boxes: list[Box], density: float, tree: cKDTree, solid: Array) -> Array:
    """x, y, z and the label of points on the sides that face the sensor."""
    found, facing, share = (
        [np.zeros((0, 4))],
        rng.uniform(0, 7),
        rng.choice([0, between(rng, 0.01, 0.25)]),
    )
    for box in boxes if share else ():
        count = rng.poisson(density * share * box.half.sum() * 24)
        local = rng.uniform(-1, 1, (count, 2))
        local /= np.abs(local).max(axis=1, keepdims=True)
        outward = turned(np.trunc(local), -box.angle)
        xy = box.centre + turned(local * box.half, -box.angle) - 0.2 * outward
        z = box.eaves - rng.uniform(0, 12, count)
        is_seen = z > solid[tree.query(xy + outward * (0.3 + density**-0.5))[1]] + 0.3
        is_seen &= turned(outward, facing)[:, 0] > rng.uniform(-1, 0.3)
        found.append(np.column_stack([xy, z, np.full(count, box.label)])[is_seen])
    return np.concatenate(found)


def simulated(seed: int) -> PointCloud:
    """A labelled scan of a scene that the seed decides."""
    rng = np.random.default_rng([seed, 31])
    density = between(rng, *[(0.05, 60), (0.12, 12)][rng.integers(2)])
    pulses = rng.choice([60_000, 170_000], p=[0.8, 0.2])
    size = float(np.clip(np.sqrt(pulses / density), 55, 620))
    land = random_land(rng, size)
    is_closed = seed % 4 == 3
    boxes = [] if is_closed and rng.random() < 0.65 else random_town(land).boxes
    cloud = scanned(land, boxes, density, is_closed)
    return with_faults(cloud, rng, 0.1)


def scanned(land: Land, boxes: list[Box], density: float, is_closed: bool = False) -> PointCloud:
    """With plants, at this many pulses a square metre."""
    rng, size = land.rng, land.size
    xy = _pulses(rng, size, density)
    is_open_water = land.is_wet & ~np.isfinite(np.array(land.decks)).any(axis=0)
    xy = xy[~land.at(is_open_water, xy) | (rng.random(len(xy)) < rng.choice([0, 0.1, 1]))]
    tree, ground = cKDTree(xy), land.at(land.heights, xy)
    solid, solid_labels = _solid(land, boxes, xy, tree)

    layers, is_shaded = list(random_plants(land, xy, ground)), np.zeros(len(xy), bool)
    if is_closed:
        canopy, is_shaded = closed_canopy(land, xy, ground)
        layers += canopy
    leaves = [
        np.where((rng.random(len(xy)) < layer.chance) & (layer.z > solid), layer.z, -np.inf)
        for layer in layers
    ]
    heights = np.array([*leaves, np.where(is_shaded & (solid_labels == GROUND), -np.inf, solid)])
    goes_on, blind = rng.uniform(0.15, 0.85), between(rng, 0.7, 3)
    is_going, last, counts = (
        np.ones(len(xy), bool),
        np.full(len(xy), np.inf),
        np.zeros(len(xy), int),
    )
    echoes = []
    for z in -np.sort(-heights, axis=0):
        rows = np.flatnonzero(is_going & (z > -np.inf) & (z < last - blind) & (counts < 6))
        last[rows], is_going[rows] = z[rows], rng.random(len(rows)) < goes_on
        counts[rows] += 1
        echoes.append((rows, z[rows], counts[rows]))
    rows, z, numbers = map(np.concatenate, zip(*echoes))
    is_leaf = z > solid[rows]
    found = np.where(is_leaf, labels.vegetation(z - ground[rows]), solid_labels[rows])
    found[is_leaf & (z - ground[rows] < 0.08)] = GROUND
    kind = np.where(is_leaf, 0, solid_labels[rows])
    brightness = (
        rng.normal(0, 0.4, 7)[kind] + 0.4 * land.at(land.field(25), xy)[rows] - 0.5 * is_leaf
    )
    brightness += rng.normal(0, 0.2 + 0.3 * is_leaf) - 0.6 * np.log(counts[rows])
    table = np.column_stack([xy[rows], z, found, brightness, numbers, counts[rows]])

    others = _walls(rng, boxes, density, tree, solid)
    if rng.random() < 0.25:
        others = np.concatenate(
            [others, np.pad(wires(land, density), [(0, 0), (0, 1)], constant_values=OTHER)]
        )
    others = others[((others[:, :2] > 0) & (others[:, :2] < size)).all(axis=1)]
    echo = np.column_stack(
        [rng.normal(-0.8, 0.5, len(others)), np.ones(len(others)), rng.integers(1, 3, len(others))]
    )
    table = np.concatenate([table, np.column_stack([others, echo])])
    fields = dict(zip(("classification", *_SENSED), table[:, 3:].T))
    fields["intensity"] = 300 * np.exp(np.minimum(fields["intensity"], 4))
    return PointCloud(table[:, :3], {name: v.astype(np.uint16) for name, v in fields.items()})


def _noise(cloud: PointCloud, rng: Generator) -> PointCloud:
    """Lone points and clumps under the ground, and far above everything."""
    is_low = rng.random() < 0.6
    ground = np.flatnonzero(cloud["classification"] == GROUND)
    if len(ground) < (0.2 * len(cloud) if is_low else 100):  # or noise would look like the ground
        return cloud
    rows = rng.choice(ground, 1 + int(len(ground) * between(rng, 1e-4, 3e-3)))
    least, most = np.log([1.5, 50] if is_low else [70, 500])
    offsets = np.exp(rng.uniform(least, most, len(rows)))
    copies = np.where(rng.random(len(rows)) < 0.04, rng.integers(2, 6, len(rows)), 1)
    noise = cloud.select(rows.repeat(copies))
    xyz = noise.xyz + rng.normal(0, [0.5, 0.5, 0.1], noise.xyz.shape)
    xyz[:, 2] += offsets.repeat(copies) * (-1 if is_low else 1)
    fields = {name: np.concatenate([cloud[name], noise[name]]) for name in cloud.fields}
    fields["classification"][len(cloud) :] = labels.LOW_NOISE if is_low else labels.HIGH_NOISE
    return PointCloud(np.concatenate([cloud.xyz, xyz]), fields)


def with_faults(cloud: PointCloud, rng: Generator, most_error: float) -> PointCloud:
    """With fewer echoes or fields, errors of up to these metres, uneven strips, and noise."""
    number, count = cloud["return_number"], cloud["number_of_returns"]
    is_first, is_last = number <= 1, number >= count
    kept = [np.ones_like(is_first), is_first | is_last, is_last, is_first][
        rng.choice(4, p=[0.7, 0.12, 0.1, 0.08])
    ]
    cloud = cloud.select(kept & (rng.random(len(cloud)) < rng.choice([1, rng.uniform(0.4, 1)])))
    error = between(rng, 0.005, most_error / 2)
    xyz = cloud.xyz + rng.normal(0, [2 * error, 2 * error, error], cloud.xyz.shape)
    if rng.random() < 0.35:  # a coarser sensor
        xyz[:, 2] += rng.normal(0, rng.uniform(0.04, 0.16), len(xyz))
    if rng.random() < 0.22 and len(xyz):
        across = turned(xyz[:, :2] - xyz[:, :2].mean(axis=0), rng.uniform(0, 7))[:, 0]
        start, width = rng.normal(-0.5, 0.7) * across.std(), rng.uniform(0.5, 5) * across.std()
        is_other = (across > start) & (
            (across > start + width) | (rng.random(len(xyz)) < rng.uniform(0.3, 0.7))
        )
        xyz[is_other] += [*rng.normal(0, 0.15, 2), rng.uniform(-0.45, 0.45)]
    lacking = [(), _SENSED, _SENSED[1:], _SENSED[:1]][rng.choice(4, p=[0.55, 0.33, 0.06, 0.06])]
    fields = {
        name: np.ones(len(xyz), np.uint16) if name in lacking else cloud[name] for name in _SENSED
    }
    cloud = PointCloud(xyz, {**fields, "classification": cloud["classification"]})
    for _ in range(rng.poisson(0.8)):
        cloud = _noise(cloud, rng)
    return cloud
