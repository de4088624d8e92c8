"""Space-filling curves through a coordinate set, as Point Transformer V3 draws them."""

from typing import Any

import mlx.core as mx
import numpy as np

from ..kernels import Array, geometry
from .coordinates import Coordinates
from .tensor import SparseTensor, coordinates_of
from .types import choice, integer

CURVES = ("z", "z-trans", "hilbert", "hilbert-trans")
MAX_DEPTH = 32


def _has_negatives(coordinates: Coordinates) -> bool:
    return coordinates.cached("_negative", lambda: bool(coordinates.rows.min(initial=0) < 0))


def without_negatives(coordinates: Coordinates) -> Array:
    """The rows, with each batch moved up to 0 along every axis on which it reaches below."""
    rows, batches = coordinates.rows, coordinates.batch_size()
    if not _has_negatives(coordinates):
        return rows
    clouds = coordinates.by_batch(batches)
    lengths = np.asarray(clouds.lengths)
    lows = np.zeros((clouds.count, rows.shape[1]), np.int64)
    starts = np.asarray(clouds.offsets)[:-1][lengths > 0]
    lows[lengths > 0] = np.minimum.reduceat(rows[np.asarray(clouds.indices)], starts)
    moved: Array = rows - np.minimum(lows, 0)[rows[:, 0]]
    if moved.min() < 0:
        raise ValueError("a batch spans more than int64 can hold")
    return moved


def highest_cell(coordinates: Coordinates) -> int:
    """The largest coordinate of ``without_negatives``."""
    return coordinates.cached(
        "_highest cell",
        lambda: max(int(axis.max(initial=0)) for axis in without_negatives(coordinates).T[1:]),
    )


def curve_depth(coordinates: Coordinates, depth: int | None) -> int:
    """The bits that each axis takes: ``depth``, checked, or else the fewest that will do."""
    needed = highest_cell(coordinates).bit_length()
    if needed > MAX_DEPTH:
        raise ValueError(
            f"a curve runs through coordinates below 2^{MAX_DEPTH}, but these reach "
            f"{highest_cell(coordinates)}; move them to the origin"
        )
    return needed if depth is None else integer(depth, "depth", needed, MAX_DEPTH)


def _along(function: Any, coordinates: Coordinates, curve: str, depth: int, most: int) -> mx.array:
    batch_bits = max(coordinates.batch_size() - 1, 0).bit_length()
    if (bits := batch_bits + coordinates.dimension * depth) > most:
        raise ValueError(
            f"these batches and coordinates need codes of {bits} bits; the most is {most}"
        )
    rows = without_negatives(coordinates)
    rows = rows.view(np.uint32) if rows.itemsize == 4 else rows.astype(np.uint32)
    result: mx.array = function(rows, depth, batch_bits, "hilbert" in curve, "trans" in curve)
    return result


def _hand_up(coordinates: Coordinates, order: mx.array, curve: str, depth: int) -> None:
    """A parent's code begins its children's, so the coarser levels need no sort of their own."""
    if depth and (coarser := coordinates._coarser_order(order)):
        parents, own = coarser
        parents.cached(("_curve", curve, depth - 1), lambda: own)
        _hand_up(parents, own, curve, depth - 1)


def curve_codes(
    x: SparseTensor | Coordinates, curve: str = "z", *, depth: int | None = None
) -> mx.array:
    """Each row's int64 ``batch * 2 ** (dimension * depth) + place along the curve``, as ``(N,)``.

    The first axis is the most significant, unlike in ``morton_codes``. A batch that reaches below
    0 on an axis is first moved up to 0. Codes of over 63 bits are a ValueError.

    Args:
        x: A tensor or a coordinate set.
        curve: ``'z'`` or ``'hilbert'``, or with ``'-trans'`` the first two axes exchanged.
        depth: The bits of each axis, on which a Hilbert curve's turns depend. By default it is the
            bits of the largest coordinate in any batch.
    """
    coordinates, curve = coordinates_of(x), choice(curve, CURVES, "curve")
    words = _along(geometry.curve_codes, coordinates, curve, curve_depth(coordinates, depth), 63)
    return mx.array(np.asarray(words).reshape(-1).view(np.int64))


def curve_order(
    x: SparseTensor | Coordinates, curve: str = "z", *, depth: int | None = None
) -> mx.array:
    """The ``(N,)`` int32 rows, sorted by batch and then along a curve. It is kept with the set.

    Args:
        x: A tensor or a coordinate set, with any number of batches.
        curve: As for ``curve_codes``.
        depth: As for ``curve_codes``; at most 32.
    """
    coordinates, curve = coordinates_of(x), choice(curve, CURVES, "curve")
    bits = curve_depth(coordinates, depth)

    def build() -> mx.array:
        order = _along(geometry.curve_order, coordinates, curve, bits, 128)
        if not _has_negatives(coordinates):
            _hand_up(coordinates, order, curve, bits)
        return order

    return mx.array(coordinates.cached(("_curve", curve, bits), build))
