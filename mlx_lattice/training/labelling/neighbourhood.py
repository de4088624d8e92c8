"""What the scans of one folder give each other: a sensor's scale, and context at their edges."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ...io import PointCloud, read_chunks
from ...kernels import Array
from ..scans.defaults import SAMPLED_SCANS, spread_out
from ..scans.overview import Calibration, Overview, overview_for
from ..scans.problems import about_scan
from ..scans.schema import Schema
from ..scans.sources import SLIVER
from ..scans.units import metres_per_unit
from .disk_tiles import inside
from .votes import Intake

CHUNK = 250_000  # points

_MOST_SHARED = 0.4  # of a scan's area. Scans that overlap more each have a frame of their own.
_REMEMBERED = 16


class Neighbourhood:
    """Scans that are labelled together."""

    def __init__(
        self, scans: Sequence[Path], schema: Schema, units: str | None, reading: Mapping[str, Any]
    ) -> None:
        self._scans, self._schema, self._units, self._reading = scans, schema, units, reading
        self._overviews: dict[Path, Overview] = {}

    def chunks(self, path: Path) -> Iterable[PointCloud]:
        return read_chunks(path, CHUNK, **self._reading)

    def _overview(self, path: Path, chunks: Iterable[PointCloud] | None = None) -> Overview:
        if path not in self._overviews:
            if len(self._overviews) >= _REMEMBERED:
                del self._overviews[next(iter(self._overviews))]
            with about_scan(path):
                found = overview_for(chunks or self.chunks(path), self._schema, self._units)
                self._overviews[path] = found.light()
        return self._overviews[path]

    @cached_property
    def _calibration(self) -> Calibration:
        overviews = map(self._overview, spread_out(self._scans) if len(self._scans) > 1 else ())
        sampled = islice((each for each in overviews if each.points >= SLIVER), SAMPLED_SCANS)
        return Calibration(self._schema.features, sampled if self._schema.version > 1 else ())

    def intake(self, path: Path, chunks: Iterable[PointCloud] | None = None) -> Intake:
        calibration, overview = self._calibration, self._overview(path, chunks)
        with about_scan(path):
            return Intake.checked(self._schema, overview, calibration)

    def _box(self, path: Path) -> Array:
        """A LAS header tells it, which spares reading every tile of a survey."""
        if path.suffix.lower() in (".las", ".laz"):
            first = next(iter(read_chunks(path, 100)))
            box = np.array([first.header.mins, first.header.maxs])[:, :2]
            if len(first) and inside(first.xyz.T, box, first.header.scales[:2]).all():
                with about_scan(path):
                    scale = (
                        metres_per_unit(first, self._units)
                        if self._schema.version > 1 or self._units
                        else None
                    )
                return box if scale is None else box * scale[:2]
        overview = self._overview(path)
        box = overview.in_metres(np.array([overview.low, overview.high]))[:, :2]
        return box if overview.points else np.full((2, 2), np.nan)

    @cached_property
    def _boxes(self) -> Array:
        return np.array([self._box(path) for path in self._scans])

    def context(self, path: Path, margin: Array) -> Iterator[PointCloud]:
        """The other scans' points that lie within ``margin`` of this one, made ready."""
        if len(self._scans) < 2 or self._schema.preset != "airborne":
            return
        boxes = self._boxes
        own = boxes[self._scans.index(path)]
        sides = np.minimum(boxes[:, 1], own[1]) - np.maximum(boxes[:, 0], own[0])
        areas = np.prod(boxes[:, 1] - boxes[:, 0], axis=1)
        apart = sides.clip(0).prod(axis=1) <= _MOST_SHARED * np.minimum(
            areas, np.prod(own[1] - own[0])
        )
        if np.count_nonzero(~apart & (sides >= 0).all(axis=1)) > max(1, len(boxes) / 2):
            return
        for index in np.flatnonzero(apart & (sides > -margin).all(axis=1)).tolist():
            if (other := self._scans[index]) != path:
                chunks = self.chunks(other)
                for ready, _ in map(self.intake(other, chunks), chunks):
                    # Tiles with a buffer hold some of each other's points.
                    beyond = ~inside(ready.xyz.T, np.array([own[0], np.nextafter(own[1], np.inf)]))
                    yield ready.select(inside(ready.xyz.T, own, margin) & beyond)
