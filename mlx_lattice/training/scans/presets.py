"""Chooses what the caller left open, from a sample of the scans and the kind that they are."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...clouds.fields import field_of, has_field, labels_of, named_like
from ...io import PointCloud
from ...kernels import Array, warn
from ...ops.spacing import voxel_size_for
from .intake import HEIGHT
from .overview import Overview
from .schema import VoxelSize
from .sensors import SENSORS, varies

SAMPLED_SCANS = 8

_FEWEST_POINTS = 100
_SENSOR_HEIGHT, _SWEEP_RANGE = 5, (15, 300)  # metres
_THINNING = 2.5  # a sweep's range over its median distance
_ROOM_HEIGHT, _ROOM_WIDTH, _ROOM_SPACING = (1, 8), 60, 0.1  # metres


@dataclass(frozen=True)
class Preset:
    """For one kind of scan.

    Attributes:
        least_width: The narrowest voxel, in metres. A finer one would show too little at once.
        flatness: A voxel's width over its height.
        even: The share of the crops that have one radius, and not one number of voxels. Near a
            spinning sensor, so few voxels would not reach across a road; far from it, one radius
            holds few points.
        tilt: The steepest slope that augmentation adds.
        intensity: How often a crop goes without it, and how far it strays otherwise, in deviations.
            From the air it says little of a class and much of a place, which a model would learn.
        surface: The same for the roughness and the tilt of the surface.
        varies_shapes: Whether crops are thinned, and what stands in them is bent. Otherwise a
            model takes a roof for a tree unless it is as flat and as dense as those that it saw.
    """

    least_width: float
    flatness: float
    even: float
    tilt: float
    intensity: tuple[float, float] = (0.15, 0.2)
    surface: tuple[float, float] = (0.1, 0.1)
    varies_shapes: bool = False

    def voxel_size(self, spacing: float) -> VoxelSize:
        width = max(voxel_size_for(spacing)[0], self.least_width)
        return width, width, float(f"{width / self.flatness:.4g}")


PRESETS = {
    "airborne": Preset(
        0, 4, even=1, tilt=0.1, intensity=(0.5, 0.7), surface=(0.2, 0.15), varies_shapes=True
    ),
    "indoor": Preset(0.04, 1, even=0, tilt=0.02),
    "driving": Preset(0.1, 3, even=0.5, tilt=0.02, intensity=(0.05, 0.1)),
}


def _is_sweep(xyz: Array, low: Array, high: Array) -> bool:
    """It surrounds the origin, and thins out away from it."""
    near, far = np.quantile(np.hypot(xyz[:, 0], xyz[:, 1]), [0.5, 0.99])
    sides = np.count_nonzero([low[:2] < 0, high[:2] > 0])
    is_around = sides >= 3 and abs(np.median(xyz[:, 2])) < _SENSOR_HEIGHT
    return bool(is_around and _SWEEP_RANGE[0] < far < _SWEEP_RANGE[1] and far > _THINNING * near)


def kind_of(overview: Overview) -> str:
    """The name of a scan's preset. A room is small, low and dense."""
    xyz = overview.in_metres(overview.sample.xyz)
    xyz = xyz[xyz.any(axis=1)]
    if len(xyz) < _FEWEST_POINTS:
        return "airborne"
    low, high = np.quantile(xyz, [0.005, 0.995], axis=0)
    if _is_sweep(xyz, low, high):
        return "driving"
    *sides, height = high - low
    is_small = _ROOM_HEIGHT[0] < height < _ROOM_HEIGHT[1] and max(sides) < _ROOM_WIDTH
    return "indoor" if is_small and 0 < overview.spacing < _ROOM_SPACING else "airborne"


def spread_out[T](items: Sequence[T]) -> Iterator[T]:
    """All the items, in an order whose every beginning covers them evenly."""
    order = sorted(range(len(items)), key=lambda i: f"{i:064b}"[::-1])
    return (items[i] for i in order)


def usual_spacing(overviews: Sequence[Overview]) -> float:
    """The median over the points."""
    spacings, weights = np.array([(o.spacing, o.points if o.spacing else 0) for o in overviews]).T
    if not weights.any():
        return 0
    return float(np.quantile(spacings, 0.5, weights=weights, method="inverted_cdf"))


def usual_kind(overviews: Sequence[Overview]) -> str:
    votes = Counter[str]()
    for overview in overviews:
        votes[kind_of(overview)] += overview.points
    return votes.most_common(1)[0][0]


def usual_features(overviews: Sequence[Overview]) -> list[str]:
    """Height, and the sensor fields that vary in the scans of more than half of the points."""
    names, half = [HEIGHT], sum(o.points for o in overviews) / 2
    for sensor in SENSORS:
        having = [overview for overview in overviews if varies(overview.sample, sensor)]
        if sum(overview.points for overview in having) > half:
            names.append(named_like(having[0].sample, (sensor,))[0].lower())
    return names


def _is_palette(values: Array, labels: Array) -> bool:
    """Whether each class has one value, and not all the same."""
    groups = [values[labels == code] for code in np.unique(labels)[:256]]
    commonest = [np.unique_counts(group) for group in groups]
    alike = sum(counts.max() for _, counts in commonest) >= 0.995 * sum(map(len, groups))
    return bool(alike) and len({found[counts.argmax()] for found, counts in commonest}) > 1


def without_palettes(
    features: Sequence[str], samples: Sequence[PointCloud], label_field: str
) -> list[str]:
    """Less the fields that only repeat the label, such as the colours of a labelled mesh."""
    pairs = [
        (cloud, labels_of(cloud, label_field, quiet=True))
        for cloud in samples
        if len(cloud) >= _FEWEST_POINTS
    ]
    repeats = [
        name
        for name in features
        if any(
            varies(cloud, name)
            and (values := field_of(cloud, name)).ndim == 1
            and _is_palette(values, labels)
            for cloud, labels in pairs
            if has_field(cloud, name)
        )
    ]
    if repeats == list(features):
        raise ValueError(f"the features {', '.join(repeats)} only repeat the labels")
    if repeats:
        warn(f"{', '.join(repeats)} only repeat the labels, and are left out")
    return [name for name in features if name not in repeats]
