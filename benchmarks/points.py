"""Searching and sampling among a scan's float points, beside SciPy and NumPy."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial import cKDTree

from mlx_lattice import ops
from mlx_lattice.kernels import Array

from .cases import Scan
from .timing import Row, check_agreement, interleave, timer

_LOOPED = 300  # every turn of NumPy's loop costs the same, so only this many are timed


def _nearest(xyz: Array) -> Any:
    return ops.nearest_points(xyz, xyz, 16).distances


def _nearest_with_scipy(xyz: Array) -> Any:
    return cKDTree(xyz).query(xyz, 16, workers=-1)[0]


def _sample(xyz: Array) -> Any:
    return ops.farthest_points(xyz, len(xyz) // 4)


def _sample_with_numpy(columns: Array) -> list[int]:
    """One contiguous column at a time, and no allocation inside the loop."""
    nearest, (total, term), rows = (
        np.full(columns.shape[1], np.inf),
        np.empty_like(columns[:2]),
        [0],
    )
    for _ in range(_LOOPED - 1):
        np.square(np.subtract(columns[0], columns[0, rows[-1]], out=total), out=total)
        for column in columns[1:]:
            total += np.square(np.subtract(column, column[rows[-1]], out=term), out=term)
        rows.append(int(np.minimum(nearest, total, out=nearest).argmax()))
    return rows


def rows(scan: Scan, rounds: int) -> Iterator[Row]:
    xyz = scan.xyz.astype(np.float64)
    columns, step = xyz.T.copy(), np.array([1.01 * np.ptp(xyz[:, 0]), 0, 0])
    tenfold = np.concatenate([xyz + i * step for i in range(10)])
    check_agreement("nearest points", _nearest(xyz), _nearest_with_scipy(xyz))
    check_agreement("farthest points", _sample(xyz)[:_LOOPED], _sample_with_numpy(columns), 0)
    loop = timer(partial(_sample_with_numpy, columns))
    for name, ours, rival, theirs in (
        ("16 nearest points", _nearest, "SciPy", timer(partial(_nearest_with_scipy, xyz))),
        ("sampling a quarter", _sample, "NumPy", lambda: loop() * (len(xyz) // 4) / _LOOPED),
    ):
        timers = {"ours": timer(partial(ours, xyz)), "tenfold": timer(partial(ours, tenfold))}
        times = interleave({**timers, rival: theirs}, rounds)
        yield (
            name,
            times,
            {
                f"x {rival}": times[rival] / times["ours"],
                "x the time for ten times the points": times["tenfold"] / times["ours"],
            },
        )
