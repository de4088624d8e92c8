"""Rows past ``active_rows``. A coordinate set does not have them; this remembers them beside it."""

import mlx.core as mx
import numpy as np

from ...kernels import Array
from ..coordinates import Coordinates, Lineage
from ..types import ArrayLike, Axes, Count, active, host, host_coords


def without_padding(
    coords: ArrayLike, stride: Axes, count: Count | None, lineage: Lineage | None = None
) -> Coordinates:
    """The set of the first ``count`` rows of a copy of ``coords``."""
    rows = host_coords(coords, dimension=len(stride)).copy()
    coordinates = Coordinates.trusted(rows[: active(count, len(rows))], stride, lineage)
    coordinates.cached("_padded rows", lambda: rows)
    return coordinates


def padded_rows(coordinates: Coordinates) -> Array:
    return coordinates.cached("_padded rows", lambda: coordinates.rows)


def capacity(coordinates: Coordinates) -> int:
    return len(padded_rows(coordinates))


def padded(values: mx.array, coordinates: Coordinates) -> mx.array:
    """``values``, with rows of zeros up to the capacity."""
    spare = capacity(coordinates) - values.shape[0]
    return mx.pad(values, [(0, spare), (0, 0)]) if spare else values


def active_mask(mask: ArrayLike, coordinates: Coordinates) -> Array:
    """A boolean for each row that exists, from one for each row of the capacity or of the set."""
    keep, count = host(mask, "mask"), len(coordinates)
    if keep.shape not in ((capacity(coordinates),), (count,)) or (keep.size and keep.dtype != bool):
        raise ValueError(
            f"mask must be booleans of shape ({capacity(coordinates)},), got "
            f"{keep.dtype} {keep.shape}"
        )
    if np.any(keep[count:]):
        raise ValueError("mask selects a padding row; it must be false past the active rows")
    return keep[:count]
