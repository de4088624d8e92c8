"""Files that are labelled together. They share a sensor's scale, and context at their edges."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ... import ops
from ...clouds.roles import RGB, plain
from ...io import PointCloud, read_chunks
from ...io.formats import format_of
from ...io.problems import FileError
from ...kernels import Array
from ...storage.store import Store
from .cells import StoredScan, inside
from .intake import Intake
from .overview import Overview
from .presets import SAMPLED_SCANS, spread_out
from .schema import Schema
from .sensors import Calibration

CHUNK = 250_000  # points

_MOST_SHARED = 0.4  # of a scan's area. Scans that overlap more each have a frame of their own.
_GROUP_SCANS, _GROUP_POINTS, _GROUP_VOXELS = 32, 4_000_000, 2**16
_KEPT_SCANS, _KEPT_POINTS = 48, 10**8  # on the disk, for their neighbours
_NEARER = 10  # times
_SMALL = 2**19  # bytes that need no file
_SHARED = 2**26  # bytes of a file up to which scans share it, so that few files are open


class Group(NamedTuple):
    """The ``members`` are labelled as one scan, with the edges of their ``neighbours``."""

    members: list[Path]
    neighbours: list[Path]


class StoredGroup(NamedTuple):
    """The scans of a ``Group`` that could be read, and the intake of each."""

    members: list[StoredScan]
    neighbours: list[StoredScan]
    intakes: dict[StoredScan, Intake]


@dataclass
class Survey:
    """Some scans, and what is known of them so far.

    Attributes:
        scratch: The folder for their points.
        failures: If this is a dict, it takes the error of each scan that cannot be labelled.
        guard: Wraps the chunks of a file that is being read, and may end that.
    """

    scans: Sequence[Path]
    schema: Schema
    units: str | None
    reading: Mapping[str, Any]
    keeps_noise: bool
    scratch: Path | None = None
    failures: dict[Path, Exception] | None = None
    guard: Callable[[Iterable[PointCloud]], Iterable[PointCloud]] = iter
    _kept: dict[Path, StoredScan] = field(default_factory=dict)
    _store: Store | None = None

    def chunks(self, path: Path) -> Iterable[PointCloud]:
        return read_chunks(path, CHUNK, **self.reading)

    def attempt[T](self, path: Path, work: Callable[[Path], T]) -> T | None:
        """``work(path)``, or None if the scan has failed, now or before."""
        if self.failures is None:
            return work(path)
        try:
            return None if path in self.failures else work(path)
        except (ValueError, PermissionError, FileNotFoundError) as error:
            self.failures[path] = error.with_traceback(None)
            return None

    def _stored(self, path: Path) -> StoredScan:
        scan = self._kept.pop(path, None)
        if scan is None:
            colours = RGB if set(map(plain, self.schema.features)) & set(RGB) else ()
            needed = (*self.schema.features, *colours, "classification", "withheld")
            chunks = self.guard(read_chunks(path, CHUNK, needed=needed, **self.reading))
            if self._store is None or self._store.size > _SHARED:
                self._store = Store(self.scratch, _SMALL)
            scan = StoredScan(path, chunks, self.schema, self.units, self._store, self.keeps_noise)
        while self._kept and (
            len(self._kept) >= _KEPT_SCANS
            or sum(each.overview.points for each in self._kept.values()) > _KEPT_POINTS
        ):
            del self._kept[next(iter(self._kept))]
        self._kept[path] = scan
        return scan

    @cached_property
    def _sampled(self) -> list[Overview]:
        recipe = self.schema.recipe
        paths = spread_out(self.scans) if len(self.scans) > 1 and recipe.reads_meanings else ()
        scans = filter(None, (self.attempt(path, self._stored) for path in paths))
        overviews = (s.overview for s in scans if s.overview.points >= recipe.fewest_points)
        return list(islice(overviews, SAMPLED_SCANS))

    @cached_property
    def _calibration(self) -> Calibration:
        return Calibration(self.schema.features, self._sampled)

    def _check_shared_unit(self, own: Overview) -> None:
        """Refuse a tile that names no unit, if it lies near another only in that one's unit."""
        for other in self._sampled if own.scale is None and own.points else ():
            scale = 1 if other.scale is None else other.scale
            apart, together = (np.hypot(*(own.low * by - other.low)[:2]) for by in (1, scale))
            if _NEARER * together < apart:
                raise FileError(
                    f"{own.path} names no unit, and fits that of {other.path}; pass `units`"
                )

    def _outline(self, path: Path) -> Array:
        """The corners in plan, and the points. A file that promises them need not be read whole."""
        if not path.is_dir() and format_of(path).streams:
            first = next(iter(read_chunks(path, 100, **self.reading)))
            extent = first.description.extent
            if extent and len(first) and inside(first.xyz, np.array(extent[:2])).all():
                in_metres = Overview(path, first, self.schema.recipe, self.units).in_metres
                return np.r_[in_metres(np.array(extent[:2]))[:, :2].ravel(), extent[2]]
        overview = self._stored(path).overview
        corners = np.r_[overview.low[:2], overview.high[:2]] if overview.points else [np.nan] * 4
        return np.r_[corners, overview.points]

    @cached_property
    def _outlines(self) -> Array:
        """NaN for a scan that is nowhere."""
        found = (self.attempt(path, self._outline) for path in self.scans)
        return np.array([np.full(5, np.nan) if row is None else row for row in found])

    def _overlaps(self, index: int) -> tuple[Array, Array]:
        """For each scan, the width of what it shares with this one, and whether that is much."""
        low, high = self._outlines[:, :2], self._outlines[:, 2:4]
        sides = np.minimum(high, high[index]) - np.maximum(low, low[index])
        areas = np.prod(high - low, axis=1)
        is_much = sides.clip(0).prod(axis=1) > _MOST_SHARED * np.minimum(areas, areas[index])
        return sides.min(axis=1), is_much

    @property
    def _is_tiled(self) -> bool:
        return len(self.scans) > 1 and self.schema.preset == "airborne"

    def _has_own_frame(self, index: int) -> bool:
        return bool(self._overlaps(index)[1].sum() > max(1, len(self.scans) / 2))

    def _group(self, indices: list[int], margin: float) -> Group:
        is_near, is_left_out = np.zeros((2, len(self.scans)), bool)
        for index in indices if self._is_tiled and not self._has_own_frame(indices[0]) else ():
            widths, is_much = self._overlaps(index)
            is_near |= widths > -margin
            is_left_out |= is_much
        is_left_out[indices] = True
        neighbours = np.flatnonzero(is_near & ~is_left_out).tolist()
        return Group([self.scans[i] for i in indices], [self.scans[i] for i in neighbours])

    def group_of(self, path: Path, margin: float) -> Group:
        """One scan, with those that lie within ``margin`` metres of it."""
        return self._group([self.scans.index(path)], margin)

    def _may_join(self, index: int, others: list[int]) -> bool:
        """Tiles with a buffer hold each other's points, and so stay apart."""
        outlines, width = self._outlines[[*others, index]], self.schema.voxel_size[0]
        return bool(
            len(others) < _GROUP_SCANS
            and outlines[:, 4].sum() <= _GROUP_POINTS
            and np.ptp(outlines[:, :4].reshape(-1, 2), axis=0).max() < _GROUP_VOXELS * width
            and (self._overlaps(index)[0][others] < width).all()
            and not any(map(self._has_own_frame, (index, others[0])))
        )

    def groups(self, margin: float) -> list[Group]:
        """Every scan once. Small tiles go together, so that they need no margins between them."""
        if not (self._is_tiled and self.schema.recipe.has_shared_grid):
            return [self._group([index], margin) for index in range(len(self.scans))]
        centres = np.nan_to_num(self._outlines[:, :2] / 2 + self._outlines[:, 2:4] / 2)
        places = (centres - centres.min(axis=0)) / max(np.ptp(centres, axis=0).max(), 1) * 2**30
        order = ops.morton_order(np.pad(places.astype(np.int64), ((0, 0), (1, 1))))
        batches: list[list[int]] = []
        for index in np.asarray(order).tolist():
            if batches and self._may_join(index, batches[-1]):
                batches[-1].append(index)
            else:
                batches.append([index])
        return [self._group(indices, margin) for indices in batches]

    def read(self, groups: Iterable[Group]) -> Iterator[StoredGroup]:
        def checked(path: Path) -> tuple[StoredScan, Intake]:
            scan = self._stored(path)
            self._check_shared_unit(scan.overview)
            return scan, Intake.checked(self.schema, scan.overview, self._calibration)

        for group in groups:
            members, neighbours = (
                dict(filter(None, (self.attempt(path, checked) for path in paths)))
                for paths in group
            )
            yield StoredGroup(list(members), list(neighbours), members | neighbours)
