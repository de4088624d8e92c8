"""Which rows of a coordinate set attend to each other. Each grouping is kept with its set."""

import numpy as np

from ..kernels import Array, AttentionGroups, Segments, geometry, int32, to_numpy
from .coordinates import Coordinates
from .curves import CURVES, curve_depth, curve_order
from .tensor import SparseTensor, coordinates_of
from .types import INT32_MAX, AxesLike, choice, integer, per_axis


def _running(lengths: Array) -> Array:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _patches(coordinates: Coordinates, order: Array, size: int) -> AttentionGroups:
    bounds = np.asarray(coordinates.by_batch(coordinates.batch_size()).offsets, np.int64)
    counts = -(-np.diff(bounds) // size)
    clouds = np.repeat(np.arange(len(counts)), counts)
    begins = bounds[clouds] + size * (np.arange(len(clouds)) - _running(counts)[clouds])
    ends = np.minimum(begins + size, bounds[clouds + 1])
    firsts = np.maximum(ends - size, bounds[clouds])  # a short last patch reaches back for keys
    offsets = _running(ends - firsts)
    places = np.arange(offsets[-1]) + np.repeat(firsts - offsets[:-1], ends - firsts)
    return AttentionGroups.trusted(
        Segments.trusted(int32(_running(ends - begins)), int32(order), len(order)),
        Segments.trusted(int32(offsets), int32(order[places]), len(order)),
    )


def patch_groups(
    x: SparseTensor | Coordinates,
    size: int,
    curve: str = "z",
    *,
    depth: int | None = None,
    shrink: bool = False,
) -> AttentionGroups:
    """Runs of ``size`` rows along a curve through each batch, for ``segment_attention``.

    The rows of a short last run attend to the batch's last ``size`` rows. A batch of fewer rows is
    one patch.

    Args:
        x: A tensor or a coordinate set.
        size: The rows of a patch.
        curve: ``'z'``, ``'z-trans'``, ``'hilbert'`` or ``'hilbert-trans'``.
        depth: As for ``curve_codes``.
        shrink: Whether ``size`` falls to the rows of the smallest batch that has any, as it does
            in Point Transformer V3 with ``enable_flash=False``.
    """
    coordinates, size = coordinates_of(x), integer(size, "size", 1)
    curve, depth = choice(curve, CURVES, "curve"), curve_depth(coordinates, depth)
    if shrink:
        lengths = np.asarray(coordinates.by_batch(coordinates.batch_size()).lengths)
        size = int(lengths[lengths > 0].min(initial=size))
    return coordinates.cached(
        ("_patches", size, curve, depth),
        lambda: _patches(coordinates, to_numpy(curve_order(x, curve, depth=depth)), size),
    )


def window_groups(
    x: SparseTensor | Coordinates, size: AxesLike, shift: AxesLike = 0
) -> AttentionGroups:
    """The rows of a batch that share ``floor((c + shift) / size)``, for ``segment_attention``.

    Args:
        x: A tensor or a coordinate set.
        size: The cells of a window, along each axis or all.
        shift: What is added to the coordinates first. Alternate blocks often use half the size.
    """
    coordinates = coordinates_of(x)
    sizes = per_axis(size, "size", 1, coordinates.dimension)
    shifts = per_axis(shift, "shift", -INT32_MAX, coordinates.dimension)
    shifts = tuple(step % extent for step, extent in zip(shifts, sizes))

    def build() -> AttentionGroups:
        if any(shifts):  # in two parts, of which neither can overflow
            whole, rest = np.divmod(coordinates.rows, (1, *sizes))
            index, windows = geometry.index_rows(whole + np.add(rest, (0, *shifts)) // (1, *sizes))
        else:
            index, windows = geometry.index_parents(coordinates.rows, sizes)
        return AttentionGroups.trusted(Segments.trusted_grouping(windows, len(index)))

    return coordinates.cached(("_windows", sizes, shifts), build)


def cloud_groups(
    x: SparseTensor | Coordinates, keys: SparseTensor | Coordinates | None = None
) -> AttentionGroups:
    """All rows of each batch, for ``segment_attention``.

    Args:
        x: The tensor or coordinate set of the queries.
        keys: That of the keys, for cross-attention; batch b of ``x`` attends to its batch b.
    """
    own = coordinates_of(x)
    other = own if keys is None else coordinates_of(keys, "keys")
    count = max(own.batch_size(), other.batch_size())
    return own.cached(
        "_clouds",
        lambda: AttentionGroups.trusted(own.by_batch(count), other.by_batch(count)),
        other,
    )
