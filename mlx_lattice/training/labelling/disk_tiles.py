"""Cuts any number of points into overlapping tiles on the disk, each of which fits in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...io import PointCloud
from ...kernels import Array
from ..scans.draws import even_draws
from ..scans.store import Place, Store

CONTEXT = -1
"""The number of a point that a tile holds only for its neighbours' sake."""

_BRANCHES = 32  # each is an open file
_FILL = 0.95
_SAMPLE = 2**16


def as_records(ready: PointCloud, numbers: Array) -> Array:
    fields = [(f"f{i}", "f4", values.shape[1:]) for i, values in enumerate(ready.fields.values())]
    records = np.empty(len(ready), [("xyz", "f8", 3), ("number", "i8"), *fields])
    records["xyz"], records["number"] = ready.xyz, numbers
    for i, values in enumerate(ready.fields.values()):
        records[f"f{i}"] = values
    return records


def as_cloud(records: Array, names: list[str]) -> PointCloud:
    fields = {name: np.array(records[f"f{i}"]) for i, name in enumerate(names)}
    return PointCloud(np.array(records["xyz"]), fields)


def inside(xy: Array, box: Array, margin: Array | float = 0) -> Array:
    """``box`` is the lower corner and the upper one, which is left out."""
    (left, front), (right, back) = box[0] - margin, box[1] + margin
    return np.asarray((xy[0] >= left) & (xy[0] < right) & (xy[1] >= front) & (xy[1] < back))


@dataclass
class Tile:
    """Points in the order of their numbers, and the context that lies around them."""

    store: Store
    places: list[Place] = field(default_factory=list)
    points: int = 0
    owned: int = 0

    def add(self, records: Array) -> None:
        if len(records):
            self.places.append(self.store.add(records))
            self.points += len(records)
            self.owned += int(np.count_nonzero(records["number"] != CONTEXT))

    def __iter__(self) -> Iterator[Array]:
        return (self.store[place] for place in self.places)

    def thinned(self, most: int) -> Array:
        """All its records, or about ``most`` from all over it. The context goes first."""
        context = self.points - self.owned
        kept = min(self.owned, most - min(context, most // 4))
        shares, parts, start = np.array([kept / self.owned, (most - kept) / max(context, 1)]), [], 0
        for records in self:
            share = shares[(records["number"] == CONTEXT).astype(np.intp)]
            parts.append(records[even_draws(start, len(records)) < share])
            start += len(records)
        return np.concatenate(parts)


def _boxes(xy: Array, box: Array, parts: int, margin: Array) -> list[Array]:
    """Boxes with equal shares of the sample, cut across the longer side if it is long enough."""
    if parts < 2 or not xy.size or (sides := np.ptp(xy, axis=1) / margin).max() < 1:
        return [box]
    axis, few = int(sides.argmax()), parts // 2
    low, high = xy[axis].min(), xy[axis].max()
    cut = np.clip(
        np.quantile(xy[axis], few / parts), low + margin[axis] / 3, high - margin[axis] / 3
    )
    before, after, lower = box.copy(), box.copy(), xy[axis] < cut
    before[1, axis] = after[0, axis] = cut
    return _boxes(xy[:, lower], before, few, margin) + _boxes(
        xy[:, ~lower], after, parts - few, margin
    )


def _parts(xy: Array, owned: int, most: int, margin: Array) -> int:
    """How many to cut into, so that few come out too large with their context, or half empty."""
    area = float(np.prod(np.ptp(xy, axis=1) + margin / 100)) if xy.size else 0
    side = max(math.sqrt(_FILL * most * area / owned) - margin.sum(), margin.mean())
    needed = max(2, math.ceil(area / side**2))
    return needed if needed <= _BRANCHES else min(math.ceil(needed / 16), _BRANCHES)


def split_to_fit(tile: Tile, most: int, margin: Array, folder: Path | None) -> Iterator[Tile]:
    """Tiles of ``most`` points at most, but where the points are too dense for any cut to help."""
    if not tile.owned:
        return
    boxes = []
    if tile.points > most:
        sample = tile.thinned(_SAMPLE)
        xy = sample["xyz"][sample["number"] != CONTEXT, :2].T
        parts = _parts(xy, tile.owned, most, margin)
        boxes = _boxes(xy, np.array([[-np.inf] * 2, [np.inf] * 2]), parts, margin)
    if len(boxes) < 2:
        yield tile
        return
    children = [Tile(Store(folder)) for _ in boxes]
    for records in tile:
        xy = np.ascontiguousarray(records["xyz"][:, :2].T)
        for child, box in zip(children, boxes):
            near = records[rows := np.flatnonzero(inside(xy, box, margin))]
            near["number"][~inside(xy[:, rows], box)] = CONTEXT
            child.add(near)
    tile.places.clear()
    del tile.store
    while children:
        yield from split_to_fit(children.pop(), most, margin, folder)
