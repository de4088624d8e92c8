"""A scan that has been read once, and sorted into cells so that any box of it can be had again."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...clouds.fields import field_of, has_field
from ...clouds.roles import plain
from ...io import PointCloud
from ...io.problems import naming
from ...kernels import Array, geometry
from ...ops.spacing import lowest_corner
from ...storage.store import Store, Stored
from ...validation.footprint import LEVELS
from .heights import floor_points
from .intake import check_density, check_span, stored_fields
from .overview import SMALL_PATCH, Overview, usable_points
from .schema import Schema

CELL = (16, 16, 64)
"""In voxels."""

_NOISE = {7, 18}  # LAS's classes


def noise_marks(cloud: PointCloud, schema: Schema) -> Array:
    """Each point's LAS class if that marks it as noise, and otherwise 0."""
    marks = np.zeros(len(cloud), np.uint8)
    if plain(schema.label_field) == "classification" and has_field(cloud, "classification"):
        labels = field_of(cloud, "classification")
        learned = {*schema.classes, *dict(schema.class_map)} - set(schema.noise_classes)
        for code in _NOISE - learned if labels.ndim == 1 else ():
            marks[labels == code] = code
    return marks


def inside(places: Array, box: Array) -> Array:
    """Which places lie between the box's two corners, or on its edge."""
    found = np.ones(len(places), bool)
    for along, low, high in zip(places.T, *box):
        found &= (along >= low) & (along <= high)
    return found


class Census(NamedTuple):
    """The ``(M, 3)`` int64 ``cells`` that hold points; the ``points`` and ``voxels`` of each."""

    cells: Array
    points: Array
    voxels: Array

    def holds(self, cells: Array) -> Array:
        """Which of its cells are among these."""
        index, _ = geometry.index_rows(np.pad(cells, ((0, 0), (1, 0))))
        return np.asarray(index.lookup(np.pad(self.cells, ((0, 0), (1, 0))))) >= 0


def merged(parts: Sequence[Census]) -> Census:
    cells, *counts = (np.concatenate(side) for side in zip(*parts))
    index, rows = geometry.index_rows(np.pad(cells, ((0, 0), (1, 0))))
    sums = (np.bincount(np.asarray(rows), own, len(index)).astype(np.int64) for own in counts)
    return Census(index.coords()[:, 1:].copy(), *sums)


class _Block(NamedTuple):
    """The usable points of one chunk, cell by cell."""

    box: Array
    cells: Stored
    offsets: Stored
    rows: Stored  # in the chunk
    xyz: Stored
    fields: dict[str, Stored]


class Piece(NamedTuple):
    """Some points of one chunk: the chunk's ``number``, and their ``places`` in its block."""

    scan: "StoredScan"
    number: int
    places: Array

    def _taken(self, stored: Stored) -> Array:
        return self.scan.store[stored].take(self.places, axis=0)

    def rows(self) -> Array:
        return self._taken(self.scan.blocks[self.number].rows)

    def xyz(self) -> Array:
        return self._taken(self.scan.blocks[self.number].xyz)

    def fields(self) -> dict[str, Array]:
        return {name: self._taken(v) for name, v in self.scan.blocks[self.number].fields.items()}


class StoredScan:
    """The positions in metres and the feature fields of a scan's usable points.

    Attributes:
        overview: The statistics of those points.
        census: Where they lie. A voxel that two chunks share counts twice.
        level_rows: The voxels of each of ``LEVELS``, counted in the same way.
        chunk_sizes: The number of points in each chunk of the file, usable or not.
        floors: The ``floor_points`` of each chunk, if the schema levels the terrain.
    """

    def __init__(
        self,
        path: Path | None,
        chunks: Iterable[PointCloud],
        schema: Schema,
        units: str | None,
        store: Store,
        keeps_noise: bool,
    ) -> None:
        self.store, self._schema = store, schema
        self.blocks: list[_Block] = []
        self.chunk_sizes: list[int] = []
        self.floors = [np.zeros((0, 3))]
        self.level_rows = np.zeros(LEVELS, np.int64)
        counted: list[Census] = []
        with naming(path):
            rest = iter(chunks)
            first = next(rest)
            self.overview = Overview(path, first, schema.recipe, units, SMALL_PATCH)
            for chunk in chain([first], rest):
                kept = usable_points(chunk, schema.recipe, schema.preset)
                if keeps_noise:
                    kept &= noise_marks(chunk, schema) == 0
                counted.append(self._add(chunk, np.flatnonzero(kept)))
                if sum(len(part.cells) for part in counted) > 2 * len(counted[0].cells):
                    counted = [merged(counted)]
            check_density(self.overview, schema, units)
        self.census = merged(counted)

    def _add(self, chunk: PointCloud, rows: Array) -> Census:
        xyz = np.ascontiguousarray(self.overview.add(chunk, rows))
        check_span(self.overview, self._schema)
        size = self._schema.voxel_size
        if self._schema.recipe.levels_terrain:
            self.floors.append(floor_points(xyz, size))
        corner = np.floor(lowest_corner(xyz) / size / CELL)
        voxels, voxel_of = geometry.index_cells(xyz, None, (corner * CELL * size).tolist(), size)
        level = voxels
        for number in range(LEVELS):
            self.level_rows[number] += len(level)
            level, _ = geometry.index_parents(level.coords(), (2, 2, 2))
        index, cell_rows = geometry.index_parents(voxels.coords(), CELL)
        cells, cell_of = index.coords()[:, 1:] + corner.astype(np.int64), np.asarray(cell_rows)
        grouped = geometry.group_by(cell_of[np.asarray(voxel_of)], len(cells))
        offsets, order = map(np.array, grouped)
        rows = rows[order].astype(np.int32)
        box = np.array([cells.min(axis=0, initial=2**62), cells.max(axis=0, initial=-(2**62))])
        arrays = map(self.store.add, (cells, offsets, rows, xyz.take(order, axis=0)))
        fields = {
            name: self.store.add(values.take(rows, axis=0))
            for name, values in stored_fields(chunk, self._schema).items()
            if values.dtype.kind in "biuf"
        }
        self.blocks.append(_Block._make((box, *arrays, fields)))
        self.chunk_sizes.append(len(chunk))
        return Census(cells, np.diff(offsets), np.bincount(cell_of, minlength=len(cells)))

    def pieces(self, box: Array, without: Array | None = None) -> Iterator[Piece]:
        """The points in a box of cells, but for those in another."""
        for number, block in enumerate(self.blocks):
            if (block.box[0] > box[1]).any() or (block.box[1] < box[0]).any():
                continue
            cells, offsets = self.store[block.cells], self.store[block.offsets]
            wanted = inside(cells, box)
            if without is not None:
                wanted &= ~inside(cells, without)
            if wanted.any():
                starts, counts = offsets[:-1][wanted], np.diff(offsets)[wanted]
                places = np.repeat(starts - np.cumsum(counts, dtype=np.int32) + counts, counts)
                places += np.arange(len(places), dtype=np.int32)
                yield Piece(self, number, places)
