"""The labelled scans that a dataset is made of, read with the caller's options."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...io import PointCloud, read_points
from ...io.chunks import pieces
from ...kernels import warn
from .fields import default_label_field, labels_of
from .overview import Overview, usable
from .problems import about_scan

SLIVER = 32
"""A scan of fewer points is passed over, unless all are that small."""


def held_out(cloud: PointCloud, fraction: float) -> Any:
    """The points beyond the ``1 - fraction`` quantile of x."""
    finite = cloud.finite
    if fraction == 0 or not finite.any():
        return np.zeros(len(cloud), bool)
    return finite & (cloud.xyz[:, 0] > np.quantile(cloud.xyz[finite, 0], 1 - fraction))


class SkippedScans:
    """The scans that are passed over, by the reason, for one note on each reason."""

    def __init__(self) -> None:
        self._paths: dict[str, dict[Path, None]] = {}

    def add(self, path: Path, reason: str) -> None:
        self._paths.setdefault(reason, {})[path] = None

    def warn(self) -> None:
        for reason, (first, *more) in self._paths.items():
            others = f" and {len(more)} more" if more else ""
            warn(f"passed over {first}{others}: {reason}")


class Scan(NamedTuple):
    path: Path
    cloud: PointCloud
    overview: Overview


@dataclass
class Sources:
    """``strict`` are the scans that must have labels; in a folder, some may have none."""

    strict: Set[Path]
    label_field: str | None
    holdout: float
    version: int
    units: str | None
    reading: Mapping[str, Any]
    passed: SkippedScans = field(default_factory=SkippedScans)
    unlabelled: ValueError | None = None

    def read(self, path: Path, least: int) -> Scan | None:
        """Its usable points that are not held out, if there are ``least`` and they have labels."""
        cloud = read_points(path, **self.reading)
        kept = usable(cloud, self.version) & ~held_out(cloud, self.holdout)
        cloud = cloud if kept.all() else cloud.select(kept)
        if len(cloud) < least:
            self.passed.add(path, "too few points")
            return None
        try:
            with about_scan(path):
                labels_of(
                    cloud.select(slice(0)), self.label_field or default_label_field(cloud), True
                )
        except ValueError as error:
            if path in self.strict:
                raise
            self.unlabelled = self.unlabelled or error
            self.passed.add(path, "no labels")
            return None
        with about_scan(path):
            return Scan(path, cloud, Overview.of(pieces(cloud), self.version, "", self.units))
