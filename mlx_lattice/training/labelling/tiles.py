"""Cuts what is too large for the memory into overlapping tiles."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ... import ops
from ...core.tensor import SparseTensor, sparse
from ...core.types import integer
from ...kernels import Array, to_numpy
from ...nn.inspection import in_evaluation_mode
from ..runs.networks import Model, row_scores
from ..scans.cells import inside

WHOLE = 2**61
"""A margin that takes in a whole axis."""


class Zone(NamedTuple):
    """A tile pays the ``cost`` of each place within a ``margin`` of its own, by axis."""

    margin: tuple[int, int, int]
    cost: Array


class TileTooLarge(ValueError):
    """No cut brings a tile within the budget. ``cost`` is what it needs."""

    cost = 0.0


def widened(box: Array, margin: Sequence[int]) -> Array:
    return np.array([box[0] - margin, box[1] + margin])


def _bounds(places: Array) -> Array:
    return np.array([(along.min(), along.max()) for along in places.T]).T


def _parts(sides: Array, box: Array, near: list[tuple[Zone, Array, float]], budget: float) -> Array:
    """Into how many to cut each axis, if the cost is spread evenly. The longest side goes first."""
    parts, widths = np.ones(3), box[1] - box[0] + 1
    while (can_cut := (parts < widths) & (sides > 0)).any():
        axis = np.argmax(np.where(can_cut, sides / parts, 0))
        parts[axis] += max(1, parts[axis] // 8)
        cost = 0.0
        for zone, spans, whole in near:
            margin, outside = np.array(zone.margin, float), spans - widths
            added = np.select([parts == 1, parts == 2], [outside, margin + outside / 2], 2 * margin)
            cost += whole * np.prod(np.minimum((widths / parts + added) / spans, 1))
        if cost <= budget:
            break
    return parts


def cut(
    places: Array, is_wanted: Array, zones: Sequence[Zone], budget: float, size: Sequence[float]
) -> Iterator[Array]:
    """Boxes, as their two corners, that share the wanted places and each cost ``budget`` at most.

    ``places`` are ``(N, 3)`` int64 cells of this ``size``, and ``zones`` ever wider. Margins
    are worked on twice, so the boxes are few, equally full, and cut across their longest side.
    """
    pending = [(np.arange(len(places)), is_wanted)] if is_wanted.any() else []
    while pending:
        rows, is_own = pending.pop()
        held = places.take(rows, axis=0)
        own, own_cost = held[is_own], zones[0].cost[rows[is_own]]
        box, near = _bounds(own), []
        for zone in zones:
            is_near = inside(held, widened(box, zone.margin))
            spans = np.ptp(_bounds(held[is_near]), axis=0) + 1
            near.append((zone, spans, float(zone.cost[rows[is_near]].sum())))
        cost = sum(own_share for _, _, own_share in near)
        if cost <= budget:
            yield box
            continue
        if (box[1] - box[0] < np.maximum(np.array(zones[0].margin) // 2, 1)).all():
            error = TileTooLarge(
                f"the smallest tile holds {cost:.0f} voxels with its overlap, more than the budget "
                f"of {budget:.0f}; allow more memory or less overlap"
            )
            error.cost = cost
            raise error
        centred = own - np.average(own, axis=0, weights=own_cost)
        sides = np.sqrt(np.average(centred**2, axis=0, weights=own_cost)) * size
        parts = _parts(np.where(box[1] > box[0], sides + 1e-9, 0), box, near, budget)
        axis = int(np.argmax(parts))
        share = parts[axis] // 2 / parts[axis]
        last = np.quantile(own[:, axis], share, weights=own_cost, method="inverted_cdf")
        rows, is_own, along = rows[is_near], is_own[is_near], held[is_near, axis]
        is_before = along <= min(last, box[1, axis] - 1)
        pending += [(rows, is_own & ~is_before), (rows, is_own & is_before)]


def tiled_scores(model: Model, x: SparseTensor, max_voxels: int, overlap: int) -> Array:
    """The float32 features of ``model(x)``, which must keep its rows, from tiles of ``max_voxels``.

    A tile sees ``overlap`` voxels beyond its own. Tiles keep their coordinates, so strided layers
    line up, and an overlap that covers the model's reach gives exactly the untiled result.

    Args:
        model: The network. It runs as in evaluation mode.
        x: A sparse tensor.
        max_voxels: The voxels in a tile, its margin included.
        overlap: The margin's width.
    """
    most, overlap = integer(max_voxels, "max_voxels", 1), integer(overlap, "overlap", 0, WHOLE)
    model, places = in_evaluation_mode(model), sparse(x).coordinates.rows[:, 1:].astype(np.int64)
    places = np.pad(places, ((0, 0), (0, 2)))[:, :3]  # a fourth axis is never cut
    zone, scores = Zone((overlap, overlap, overlap), np.ones(len(places))), None
    for box in cut(places, np.ones(len(places), bool), [zone], most, (1, 1, 1)):
        rows = np.flatnonzero(inside(places, widened(box, zone.margin)))
        tile, is_own = to_numpy(row_scores(model, ops.prune(x, rows))), inside(places[rows], box)
        if scores is None:
            scores = np.zeros((len(places), tile.shape[1]), np.float32)
        scores[rows[is_own]] = tile[is_own]
    return to_numpy(row_scores(model, ops.prune(x, []))) if scores is None else scores
