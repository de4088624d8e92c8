"""Chooses what the caller left open, from a sample of the scans."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from ...io import PointCloud
from ...kernels import Array, warn
from .fields import field_of, has_field, labels_of, named_like
from .intake import HEIGHT
from .overview import Overview
from .presets import kind_of
from .sensors import SENSORS, varies

SAMPLED_SCANS = 8


def spread_out[T](items: Sequence[T]) -> Iterator[T]:
    """All the items, in an order whose every beginning covers them evenly."""
    order = sorted(range(len(items)), key=lambda i: f"{i:064b}"[::-1])
    return (items[i] for i in order)


def usual_spacing(overviews: Sequence[Overview]) -> float:
    """The median over the points."""
    spacings, weights = np.array([(o.spacing, o.points * bool(o.spacing)) for o in overviews]).T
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
        (cloud, labels_of(cloud, label_field, quiet=True)) for cloud in samples if len(cloud) >= 100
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
