"""The stages from stored scans to their labels, each on a thread of its own."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...core.tensor import SparseTensor
from ...io.problems import FileError
from ...kernels import Array, backend_name, checked_together, int32, to_numpy
from ...nn.inspection import in_evaluation_mode
from ...storage.store import Store, Stored
from ...validation.footprint import Footprint
from ..runs.networks import Model
from ..scans.cells import CELL, Piece, StoredScan, inside, merged
from ..scans.heights import FAR_REACH, floor_points, reach_of
from ..scans.intake import grid_origin, standardize
from ..scans.schema import Schema
from ..scans.survey import StoredGroup
from ..stages import Stages
from .tiles import WHOLE, TileTooLarge, Zone, cut, widened
from .votes import Prediction, view_of, winners, with_votes

# The bytes that all work in flight takes for each point of a tile.
_POSITION_BYTES = 130  # in two tiles, and in the tree of one or its turned copy
_CHANNEL_BYTES = 10  # for each input channel, in two tiles and while one is handed to MLX
_CLASS_BYTES = 12  # for each class: the sums before and after a view, and the last tile's
_CONTEXT_BYTES = 50  # for a point that serves only the heights
_CONTEXT_VOXEL_BYTES = 150

_ROUNDING = 0.01  # of a cell


class Labels:
    """The class indices of a group's points, kept by the chunk that they came in."""

    def __init__(self, group: StoredGroup, store: Store) -> None:
        self.group, self._store = group, store
        self.tiles_left = 0
        self._parts = defaultdict[tuple[StoredScan, int], list[list[Stored]]](list)

    def add(self, pieces: list[Piece], found: Prediction) -> None:
        ends = np.cumsum([len(piece.places) for piece in pieces])
        for piece, *own in zip(pieces, *(np.split(side, ends) for side in found)):
            stored = [self._store.add(side) for side in (piece.rows(), *own)]
            self._parts[piece.scan, piece.number].append(stored)

    def of_chunk(self, scan: StoredScan, number: int) -> Prediction:
        """A point that got none has the index -1."""
        count = scan.chunk_sizes[number]
        found = Prediction(np.full(count, -1, np.int32), np.zeros(count, np.float32))
        for part in self._parts[scan, number]:
            rows, indices, confidence = (self._store[stored] for stored in part)
            found.labels[rows], found.confidence[rows] = indices, confidence
        return found


class _Tile(NamedTuple):
    labels: Labels
    box: Array
    origin: Array


class _Points(NamedTuple):
    """What the network sees of a tile. The points of ``own`` come first."""

    tile: _Tile
    own: list[Piece]
    xyz: Array
    features: mx.array


class _View(NamedTuple):
    labels: Labels
    own: list[Piece]
    x: SparseTensor
    rows: mx.array
    is_last: bool


def _count(pieces: list[Piece]) -> int:
    return sum(len(piece.places) for piece in pieces)


def _beyond(piece: Piece, members: list[StoredScan]) -> Piece:
    """Less a neighbour's points that lie among the members, as those of a buffer do."""
    plan, is_kept = piece.xyz()[:, :2], np.ones(len(piece.places), bool)
    for member in members:
        if member.overview.points:
            is_kept &= ~inside(plan, np.array([member.overview.low, member.overview.high]))
    return piece._replace(places=piece.places[is_kept])


class Pipeline:
    """A model with checked options.

    Attributes:
        margin: The metres beyond which other points do not matter.
        new_store: Makes the store for a group's labels.
        wanted: For some scans, the box of stored positions outside which no label is needed.
        failures: If this is a dict, it takes the error of each scan that does not fit the memory.
        advance: Takes the number of points that were just labelled.
    """

    def __init__(
        self, model: Model, schema: Schema, views: int, memory: float, overlap: int | None
    ) -> None:
        self.model, self.schema = in_evaluation_mode(model), schema
        self.views, self.memory = views, memory
        self.footprint = Footprint.of(self.model, len(schema.mean), len(schema.classes))
        overlap = self.footprint.reach if overlap is None else overlap
        reach = reach_of(schema.recipe)
        widest = max(reach, FAR_REACH if schema.recipe.levels_terrain else 0)
        self.margin = (overlap + widest) * schema.voxel_size[0]
        x, y, z = (math.ceil(overlap / side) for side in CELL)
        self._margins = (x, y, z), (x + reach // CELL[0], y + reach // CELL[1], WHOLE)
        self.new_store: Callable[[], Store] = partial(Store, None, math.inf)
        self.wanted: dict[Path | None, Array] = {}
        self.failures: dict[Path, Exception] | None = None
        self.advance: Callable[[int], object] = int

    def _fail(self, group: StoredGroup, cost: float) -> None:
        for path in (scan.overview.path for scan in group.members):
            error = FileError(
                f"{path or 'the cloud'} is too dense for the memory: one tile alone needs "
                f"{cost / 1e9:.2g} GB; allow more `memory` or less `overlap`"
            )
            if path is None or self.failures is None:
                raise error from None
            self.failures[path] = error

    def _boxes(self, group: StoredGroup) -> list[Array]:
        census = merged([scan.census for scan in (*group.members, *group.neighbours)])
        cell_size = np.multiply(CELL, self.schema.voxel_size)
        owned = [scan.census.cells for scan in group.members]
        for i, scan in enumerate(group.members):
            if scan.overview.path in self.wanted:
                corners = scan.overview.in_metres(self.wanted[scan.overview.path]) / cell_size
                box = np.floor([corners[0] - _ROUNDING, corners[1] + _ROUNDING])
                owned[i] = owned[i][inside(owned[i], box)]
        is_wanted = census.holds(np.concatenate(owned))
        channels, classes = len(self.schema.mean), len(self.schema.classes)
        point_bytes = _POSITION_BYTES + _CHANNEL_BYTES * channels + _CLASS_BYTES * classes
        level_rows = np.sum([scan.level_rows for scan in group.members], axis=0)
        voxel_bytes = self.footprint.bytes_per_voxel(level_rows)
        inner, outer = self._margins
        zones = [
            Zone(inner, census.points * point_bytes + census.voxels * voxel_bytes),
            Zone(outer, census.points * _CONTEXT_BYTES + census.voxels * _CONTEXT_VOXEL_BYTES),
        ]
        return list(cut(census.cells, is_wanted, zones, self.memory * 1e9, cell_size.tolist()))

    def _cut(self, groups: Iterator[StoredGroup], begun: deque[Labels]) -> Iterator[_Tile]:
        for group in groups:
            try:
                boxes = self._boxes(group) if group.members else []
            except TileTooLarge as error:
                self._fail(group, error.cost)
                continue
            labels = Labels(group, self.new_store())
            labels.tiles_left = len(boxes)
            begun.append(labels)
            lows = [scan.overview.low for scan in group.members if scan.overview.points]
            for box in boxes:
                yield _Tile(labels, box, grid_origin(np.min(lows, axis=0), self.schema))

    def _far_floors(self, scans: list[StoredScan], inner: Array, outer: Array) -> Array:
        size = self.schema.voxel_size
        points = np.concatenate([floor for scan in scans for floor in scan.floors])
        cells, far = np.floor(points[:, :2] / size[:2] / CELL[:2]), FAR_REACH // CELL[0]
        is_far = inside(cells, widened(inner, (far, far, 0))) & ~inside(cells, outer)
        return floor_points(points[is_far], size)

    def _with_features(self, tile: _Tile) -> _Points:
        members, neighbours, intakes = tile.labels.group

        def held(box: Array, without: Array) -> list[Piece]:
            return [piece for scan in members for piece in scan.pieces(box, without)]

        def borrowed(box: Array, without: Array | None) -> list[Piece]:
            return [_beyond(p, members) for scan in neighbours for p in scan.pieces(box, without)]

        inner, outer = (widened(tile.box, margin) for margin in self._margins)
        own = [piece for scan in members for piece in scan.pieces(tile.box)]
        seen = own + held(inner, tile.box) + borrowed(inner, None)
        pieces = seen + held(outer, inner) + borrowed(outer, inner)
        far = self._far_floors([*members, *neighbours], inner, outer)
        xyz = np.empty((_count(pieces) + len(far), 3))
        xyz[len(xyz) - len(far) :] = far
        features, end = np.empty((_count(seen), len(self.schema.mean)), np.float32), 0
        for number, piece in enumerate(pieces):
            rows = slice(end, end + len(piece.places))
            xyz[rows], end = piece.xyz(), rows.stop
            if number < len(seen):
                intakes[piece.scan].fill_fields(features[rows], piece.fields())
        placed = intakes[members[0]].fill_computed(features, xyz, self.schema, tile.origin)
        xyz = placed.copy() if placed.base is xyz and len(placed) < len(xyz) else placed
        return _Points(tile, own, xyz, mx.array(standardize(features, self.schema)))

    def _views(self, points: _Points) -> Iterator[_View]:
        for number in range(self.views):
            x, rows = view_of(self.schema, points.xyz, points.tile.origin, points.features, number)
            if prepare := getattr(self.model, "prepare", None):
                prepare(x)
            rows = int32(np.asarray(rows)[: _count(points.own)])
            yield _View(points.tile.labels, points.own, x, rows, number + 1 == self.views)
            del x, rows

    def _count_votes(self, labels: Labels, own: list[Piece], votes: Array) -> None:
        labels.add(own, winners(votes, self.views))
        self.advance(len(votes))

    def run(self, groups: Iterator[StoredGroup], stages: Stages) -> Iterator[Labels]:
        """Each group's labels, in order. The network runs on the calling thread."""
        begun, votes = deque[Labels](), None
        tiles = stages.ahead("cut", self._cut(stages.ahead("read", groups), begun))
        points = stages.ahead("features", map(self._with_features, tiles))
        for view in stages.ahead(
            "voxels and tables", chain.from_iterable(map(self._views, points))
        ):
            with stages.timing("network"):
                votes = checked_together(partial(with_votes, votes, self.model, view.x, view.rows))
                mx.eval(votes)
            if view.is_last:
                stages.behind(
                    "vote", partial(self._count_votes, view.labels, view.own, to_numpy(votes))
                )
                view.labels.tiles_left -= 1
                votes = None
            if view.is_last or backend_name() != "metal":
                mx.clear_cache()  # only Metal's size classes let the next view reuse the buffers
            del view
            while begun and not begun[0].tiles_left:
                stages.finish("vote")
                yield begun.popleft()
        yield from begun
