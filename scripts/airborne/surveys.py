"""The real scans: how far each one's labels can be trusted, and variants of them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.interpolate import LinearNDInterpolator
from scipy.spatial import cKDTree

from mlx_lattice import io

from . import labels
from .labels import ANY_OBJECT, CLEAR, NEAR_GROUND, NO_BUILDING, STRUCTURE, UNKNOWN
from .land import Array, Land, between, turned
from .sensor import with_faults

_FOOT = 0.3048


class Scan(NamedTuple):
    """``rest`` is what class 1 may be, and ``variants`` how many to train on."""

    survey: str
    file: str
    rest: int
    variants: int
    unit: float = 1.0
    marks_all_ground: bool = True
    calls_walls_plants: bool = False


SCANS = [
    Scan("France", "scans/ign_town.laz", 1, 22),
    Scan("France", "scans/ign_1km_thinned.laz", 1, 14),
    Scan("France", "airborne/fr_town_thinned.laz", 1, 12),
    Scan("France", "airborne/fr_forest_thinned.laz", 1, 5),
    Scan("France", "airborne/fr_meadow.laz", 1, 2),
    Scan("France", "airborne/fr_farmland.laz", 1, 5),
    Scan("France", "airborne/fr_village.laz", ANY_OBJECT, 8, marks_all_ground=False),
    Scan(
        "France",
        "scans/ign_st_barth.laz",
        NO_BUILDING,
        12,
        marks_all_ground=False,
        calls_walls_plants=True,
    ),
    Scan("Netherlands", "airborne/nl_delft_campus.laz", NO_BUILDING, 6),
    Scan("Netherlands", "airborne/nl_dike.laz", ANY_OBJECT, 6),
    Scan("Afghanistan", "airborne/af_mountain.las", NO_BUILDING, 10),
    Scan("New Zealand", "airborne/nz_westport.laz", NO_BUILDING, 14),
    Scan("United States", "airborne/us_new_mexico_ft.las", NO_BUILDING, 6, _FOOT),
    Scan("United States", "airborne/us_autzen_ft.laz", ANY_OBJECT, 8, _FOOT, False),
    Scan("United States", "airborne/us_florida_neon.laz", NO_BUILDING, 9),
]


def _height(xyz: Array, ground: Array) -> Array:
    order = np.lexsort((xyz[:, 0], xyz[:, 1] // 2))  # neighbours in turn keep the search short
    under = np.empty(len(xyz))
    under[order] = LinearNDInterpolator(ground[:, :2], ground[:, 2])(xyz[order, :2])
    outside = np.isnan(under)
    under[outside] = ground[cKDTree(ground[:, :2]).query(xyz[outside, :2])[1], 2]
    return np.asarray(xyz[:, 2] - under)


def relabelled(scan: Scan, folder: Path) -> io.PointCloud:
    """In metres, with our labels and the field ``height``. Water counts as ground."""
    cloud = io.read_points(folder / scan.file)
    xyz, codes = (cloud.xyz - cloud.xyz.min(axis=0)) * scan.unit, cloud["classification"]
    is_ground = np.isin(codes, (2, 9))
    height = _height(xyz, xyz[is_ground])
    rest = scan.rest + (labels.storey(height) if scan.rest > 1 else 0)
    is_plant = np.isin(codes, (3, 4, 5))
    cases: list[tuple[Array, Any]] = [
        (is_ground, 2),
        (np.isin(codes, (7, 65, 66)) | (height < -0.5), UNKNOWN),
        ((height < 0.1) & (codes == 1) & (not scan.marks_all_ground), 2),
        ((height < CLEAR) & is_plant, labels.GROUND_OR_GRASS),
        (height < CLEAR, NEAR_GROUND),
        (is_plant & scan.calls_walls_plants, NO_BUILDING + labels.storey(height)),
        (is_plant, labels.vegetation(height)),
        (codes == 6, 6),
        (codes == 1, rest),
        (codes == 17, 1),
        (np.isin(codes, (26, 64, 67)), STRUCTURE),
    ]
    found = np.select([where for where, _ in cases], [label for _, label in cases], UNKNOWN)
    fields = {name: cloud[name] for name in ("intensity", "return_number", "number_of_returns")}
    return io.PointCloud(
        xyz, {**fields, "classification": found.astype(np.uint16), "height": height}
    )


def variant(cloud: io.PointCloud, rng: Generator) -> io.PointCloud:
    """As another survey might see it: thinner, on other hills, and at another size."""
    density = len(cloud) / (25 * len(np.unique(cloud.xyz[:, :2] // 5, axis=0)))
    share = min(between(rng, max(0.12, density / 60), 2 * max(density, 0.5)) / density, 1)
    cloud = cloud.select(rng.random(len(cloud)) < max(share, 6000 / len(cloud)))
    centre = cloud.xyz[rng.integers(len(cloud)), :2]
    cloud = cloud.select(np.argsort(np.abs(cloud.xyz[:, :2] - centre).max(axis=1))[:160_000])
    xy = turned(cloud.xyz[:, :2] * rng.uniform(0.8, 1.3, 2), rng.uniform(0, 7))
    xy -= xy.min(axis=0)
    z = cloud.xyz[:, 2] + np.maximum(cloud["height"] - 1.5, 0) * rng.uniform(-0.25, 0.5)
    if rng.random() < 0.55:
        land = Land(rng, float(xy.max()), between(rng, 0.03, 0.6))
        z += land.at(land.heights, xy)
    return with_faults(io.PointCloud(np.column_stack([xy, z]), cloud.fields), rng, 0.1)
