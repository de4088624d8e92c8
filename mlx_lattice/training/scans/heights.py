"""A point's height above the ground, which no file has to hold."""

from itertools import product

import numpy as np

from ... import ops
from ...kernels import Array
from .units import VoxelSize

COLUMNS = {1: 4, 2: 9}
"""Of the feature, in each version of a schema."""

REACH = 64
"""The distance in voxels beyond which other points hardly change a point's heights."""

_SCALES = (1, 2, 6, 20)  # in voxels; each looks at 3 x 3 cells
_COMPANY = 4  # voxels, in 3 x 3 x 3 cells of four voxels' width and two of height
_CEILING = 96  # voxel widths over the terrain; what is higher is a bird or a cloud, not a canopy
_PIT_RANK, _PIT_DEPTH = 6, 8  # noise lies 8 voxel widths under the 6th lowest of 7 x 7 cells


class _Cells:
    """Groups the rows of ``(N, 3)`` integer places into cells of a given size."""

    def __init__(self, places: Array, size: tuple[int, int, int]) -> None:
        cells = ops.sparse_quantize(places, size)
        self._coords, self.rows = np.asarray(cells.coords), np.asarray(cells.inverse_rows)
        self._found: dict[tuple[int, int], Array] = {}

    @property
    def places(self) -> Array:
        return self._coords[:, 1:]

    def lowest(self, values: Array) -> Array:
        found = np.full(len(self._coords), np.inf, np.float32)
        np.minimum.at(found, self.rows, values)
        return found

    def around(self, values: Array, fill: float, reach: int = 1, upwards: int = 0) -> Array:
        """``(neighbours, cells)``: the values of each cell's neighbours, its own among them."""
        if (reach, upwards) not in self._found:
            sides, levels = range(-reach, reach + 1), range(-upwards, upwards + 1)
            steps = np.array(list(product([0], sides, sides, levels)), self._coords.dtype)
            rows = ops.lookup_coords(self._coords, (self._coords + steps[:, None]).reshape(-1, 4))
            self._found[reach, upwards] = np.asarray(rows).reshape(len(steps), -1)
        filled: Array = np.pad(values, (0, 1), constant_values=fill)
        return np.asarray(filled.take(self._found[reach, upwards]))


def _flat(places: Array) -> Array:
    return np.asarray(places * np.array([1, 1, 0], places.dtype))


def _has_company(voxels: Array, size: VoxelSize) -> Array:
    near = _Cells(voxels, (4, 4, max(1, round(2 * size[0] / size[2]))))
    company = near.around(np.bincount(near.rows).astype(np.int32), 0, upwards=1).sum(axis=0)
    return np.asarray(company[near.rows] >= _COMPANY)


def _outside_pits(voxels: Array, lowest: Array, usable: Array, size: VoxelSize) -> Array:
    """Those of the ``usable`` voxels that lie in no deep, narrow pit, as a clump of noise does."""
    blocks = _Cells(_flat(voxels), (6, 6, 1))
    floors = blocks.around(blocks.lowest(np.where(usable, lowest, np.inf)), np.inf, reach=3)
    floors.sort(axis=0)
    limit = np.where(np.isfinite(floors[2 * _PIT_RANK]), floors[_PIT_RANK - 1], -np.inf)
    return np.asarray(usable & (lowest >= limit[blocks.rows] - _PIT_DEPTH * size[0]))


def _terrain(fine: _Cells, lowest: Array, opened: list[Array], size: VoxelSize) -> Array:
    """For each column, the mean of the nearest cells whose lowest point lies on the ground."""
    on_ground = np.isfinite(lowest)
    for surface, slack in zip(opened, (0.5, 1, 3)):
        on_ground &= lowest <= surface + slack * size[0]
    floor = fine.lowest(np.where(on_ground, lowest, np.inf))
    known = np.isfinite(floor)
    terrain = opened[-1]
    for scale in (4, 1):
        cells = _Cells(fine.places, (scale, scale, 1))
        sums, counts = (
            cells.around(np.bincount(cells.rows, values), 0).sum(axis=0)[cells.rows][fine.rows]
            for values in (np.where(known, floor, 0), known.astype(float))
        )
        terrain = np.where(counts > 0, sums / np.maximum(counts, 1), terrain).astype(np.float32)
    return terrain


def heights(xyz: Array, size: VoxelSize, origin: Array, version: int) -> list[Array]:
    """Columns of log heights, in voxels, on a grid that starts at ``origin``.

    The first four are above the lowest point nearby, at four scales. Version 2 passes over low
    noise. It adds three above the morphological opening of those surfaces, which follows a slope,
    one above the terrain, and the depth under the highest point nearby.
    """
    if not len(xyz):
        return [np.zeros(0, np.float32)] * COLUMNS[version]
    moved = xyz - origin
    z = moved[:, 2].astype(np.float32)
    cells = ops.sparse_quantize(moved, size)
    del moved
    voxels, voxel_of = np.asarray(cells.coords)[:, 1:], np.asarray(cells.inverse_rows)
    in_voxel = np.full(len(voxels), np.inf, np.float32)
    np.minimum.at(in_voxel, voxel_of, z)
    columns = _Cells(_flat(voxels), (1, 1, 1))
    real = usable = np.ones(len(voxels), bool)
    if version > 1:
        usable = _outside_pits(voxels, in_voxel, real := _has_company(voxels, size), size)
    lowest, column_of = columns.lowest(np.where(usable, in_voxel, np.inf)), columns.rows[voxel_of]
    grids, eroded, opened = [_Cells(columns.places, (s, s, 1)) for s in _SCALES], [], []
    for grid in grids:
        floor = grid.around(grid.lowest(lowest), np.inf).min(axis=0)
        eroded.append(floor[grid.rows])
        if version > 1 and grid is not grids[0]:
            raised = grid.around(np.where(np.isfinite(floor), floor, -np.inf), -np.inf).max(axis=0)
            opened.append(raised[grid.rows])
    unit = np.float32(size[2])
    if version == 1:
        return [np.log1p((z - surface[column_of]) / unit) for surface in eroded]
    surfaces = [*eroded, *opened, _terrain(grids[1], lowest, opened, size)]
    found = []
    for surface in surfaces:
        above = (z - np.where(np.isfinite(surface), surface, np.nan)[column_of]) / unit
        found.append(np.copysign(np.log1p(np.abs(above)), above).clip(-1, None))
    real &= in_voxel <= surfaces[-1][columns.rows] + _CEILING * size[0]
    fine, depths = grids[1], columns.lowest(np.where(real, -in_voxel, np.inf))
    top = -fine.around(fine.lowest(depths), np.inf).min(axis=0)[fine.rows]
    return [*found, np.log1p(np.maximum(top[column_of] - z, 0) / unit)]
