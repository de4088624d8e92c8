"""Rotary position encoding in one to four dimensions."""

import mlx.core as mx
import numpy as np

from ..core.coordinates import Coordinates
from ..core.tensor import SparseTensor, coordinates_of
from ..core.types import ArrayLike, as_array, host, positive
from ..extend import join_rows, primitive
from ..kernels import FLOATS, Array


def _waves(positions: Array, size: int, base: float) -> tuple[mx.array, mx.array]:
    """Each channel's cosine, and its sine with the sign that its partner is taken with."""
    rows, axes = positions.shape
    if size % 2 or size < 2 * axes:
        raise ValueError(
            f"rotary encoding needs an even head size of at least {2 * axes}, got {size}"
        )
    count, angles = size // 2 // axes, np.zeros((rows, size // 2))
    rates = base ** -(np.arange(count) / count)
    angles[:, : axes * count] = (positions[:, :, None] * rates).reshape(rows, axes * count)
    cosines, sines = np.cos(angles).repeat(2, axis=1), np.sin(angles).repeat(2, axis=1)
    sines[:, ::2] *= -1
    return mx.array(cosines.astype(np.float32)), mx.array(sines.astype(np.float32))


@primitive
def rotary_encoding(
    x: ArrayLike, positions: SparseTensor | Coordinates | ArrayLike, *, base: float = 10000.0
) -> mx.array:
    """Turns pairs of channels by angles that grow with the position, in the shape and type of x.

    Applied to queries and keys, it makes a score depend on the difference of their positions.
    With ``F = head_size // (2 * axes)``, channels ``2p`` and ``2p + 1`` of pair ``p = a * F + f``
    turn by ``position[a] * base ** (-f / F)``. Pairs that are left over stay as they are.

    Args:
        x: ``(rows, heads, head_size)`` floats, with an even head size.
        positions: A tensor or a coordinate set, or ``(rows, axes)`` numbers. Angles are worked out
            in float64, so coordinates far from the origin lose nothing.
        base: The ratio between the fastest rate and the slowest, nearly.
    """
    heads, base = as_array(x, "x"), positive(base, "base")
    if heads.ndim != 3 or heads.dtype not in FLOATS:
        raise ValueError(f"x must be floats of shape (rows, heads, head_size), got {heads.shape}")
    rows, count, size = heads.shape
    if isinstance(positions, SparseTensor | Coordinates):
        cells = coordinates_of(positions)
        waves = cells.cached(("_rotary", size, base), lambda: _waves(cells.rows[:, 1:], size, base))
    elif (given := host(positions, "positions")).ndim == 2 and given.shape[1]:
        waves = _waves(given, size, base)
    else:
        raise ValueError(f"positions must have shape (rows, axes), got {given.shape}")
    if len(waves[0]) != rows:
        raise ValueError(f"expected one position for each of {rows} rows, got {len(waves[0])}")
    wide = heads.astype(mx.float32)
    partners = wide.reshape(rows, count, size // 2, 2)[..., ::-1].reshape(heads.shape)
    terms = [(part * wave[:, None]).flatten(1) for part, wave in zip((wide, partners), waves)]
    return join_rows(terms[0], terms[1], "add").reshape(heads.shape).astype(heads.dtype)
