"""How far the terrain through the predicted ground lies from that through the true ground."""

from contextlib import suppress
from typing import Any

import numpy as np

from ... import ops
from ...clouds.units import metres_per_unit
from ...io import PointCloud
from ...kernels import Array, geometry, warn

GROUND = 2
"""LAS's class."""

_NEAREST = 8  # cells
_STEP, _STEPS = 0.005, 100_000  # of the errors' histogram, in metres


def _by_cell(sums: Array) -> Array:
    """Rows of x, y, z and a count, each times that count, added up for each square metre."""
    cells = np.zeros((len(sums), 4), np.int64)
    cells[:, 1:3] = np.floor(sums[:, :2] / sums[:, 3:])
    index, rows = geometry.index_rows(cells)
    return np.column_stack([np.bincount(np.asarray(rows), own, len(index)) for own in sums.T])


def _heights(ground: Array, xy: Array) -> Array:
    """At each place, of the plane through the nearest ground, in which the nearest weighs most."""
    sides = [np.pad(100 * side, ((0, 0), (1, 1))).astype(np.int64) for side in (ground[:, :2], xy)]
    found = ops.build_knn_relation(*sides, k=min(_NEAREST, len(ground)))
    near = ground[np.asarray(found.edges.source_rows).reshape(len(xy), -1)]
    terms = np.concatenate([near[..., :2] - xy[:, None], np.ones_like(near[..., :1])], axis=2)
    weighted = (terms / ((terms[..., :2] ** 2).sum(axis=2, keepdims=True) + 1e-4)).mT
    level = np.diag([0.01, 0.01, 0])  # so that cells in a line give a plane too
    return np.asarray(np.linalg.solve(weighted @ terms + level, weighted @ near[..., 2:])[:, 2, 0])


class TerrainError:
    """Compares the two terrains in each square metre where either side has ground.

    ``units`` replace those that the scans name. Without either, positions count as they are.
    """

    def __init__(self, units: str | None = None) -> None:
        self._units = units
        self._scan_units: set[str | None] = set()
        self._sums: tuple[list[Array], list[Array]] = ([], [])
        self._counts = np.zeros(_STEPS, np.int64)

    def add(self, xyz: Array, truth: Array, predicted: Array) -> None:
        for sums, labels in zip(self._sums, (truth, predicted)):
            sums.append(
                _by_cell(np.pad(xyz[labels == GROUND], ((0, 0), (0, 1)), constant_values=1))
            )

    def add_points(self, cloud: PointCloud, rows: Array, truth: Array, predicted: Array) -> None:
        with suppress(ValueError):  # it is in degrees
            metres = metres_per_unit(cloud, self._units)
            self._scan_units.add(None if metres is None else "m")
            self.add(cloud.xyz[rows] * (1 if metres is None else metres), truth, predicted)

    def end_scan(self) -> None:
        sides = [_by_cell(np.concatenate([np.zeros((0, 4)), *sums])) for sums in self._sums]
        self._sums = ([], [])
        if not all(map(len, sides)):
            return
        true, predicted, either = (
            side[:, :3] / side[:, 3:] for side in (*sides, _by_cell(np.concatenate(sides)))
        )
        for xy in np.array_split(either[:, :2], len(either) // 2**18 + 1):
            errors = np.abs(_heights(predicted, xy) - _heights(true, xy))
            steps = np.minimum(np.rint(errors / _STEP), _STEPS - 1).astype(np.int64)
            self._counts += np.bincount(steps, minlength=_STEPS)

    def report(self) -> dict[str, Any]:
        """The root mean square, the 95th percentile and their unit, if both sides have ground."""
        if not self._counts.any():
            return {}
        if len(self._scan_units) > 1:
            warn("no terrain error is given, because only some scans name a unit; pass `units`")
            return {}
        errors, shares = np.arange(_STEPS) * _STEP, self._counts / self._counts.sum()
        return {
            "rmse": float(np.sqrt(shares @ errors**2)),
            "p95": float(errors[np.searchsorted(np.cumsum(shares), 0.95)]),
            "unit": next(iter(self._scan_units), None),
        }
