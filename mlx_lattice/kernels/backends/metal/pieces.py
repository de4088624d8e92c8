"""Cuts a large product into pieces, since macOS ends a launch that takes long."""

from collections.abc import Callable
from itertools import pairwise

import mlx.core as mx
import numpy as np

from ...tables import Table, int32
from .. import plans

MOST_MULTIPLY_ADDS = 25 * 10**9  # of one launch
MOST_PAIR_BYTES = 2**28  # of the rows that MLX's own products store for their pairs

type Piece = tuple[slice, Table]


def _cut(table: Table, key: str, starts: Callable[[], list[int]]) -> list[Piece]:
    if key not in table.plans:
        spans = [slice(*span) for span in pairwise([*starts(), table.outputs])]
        host = table.host()
        table.plans[key] = [(s, Table.trusted(int32(host[:, s]), table.sources)) for s in spans]
    pieces: list[Piece] = table.plans[key]
    return pieces


def _power_of_two(most: int) -> int:
    """Layers of like widths share their pieces."""
    return 1 << max(most.bit_length() - 1, 0)


def most_pairs(multiply_adds: int, stored_bytes: int = 0) -> int:
    """The pairs of one piece, if each costs so many multiply-adds and bytes."""
    by_work = MOST_MULTIPLY_ADDS // max(multiply_adds, 1)
    return min(by_work, MOST_PAIR_BYTES // stored_bytes) if stored_bytes else by_work


def by_rows(table: Table, most: int) -> list[Piece]:
    """Ranges of output rows with their tables, each of at most ``most`` rows times taps."""
    if table.outputs * table.taps <= most:
        return [(slice(None), table)]
    rows = _power_of_two(most // table.taps)
    return _cut(table, f"pieces of {rows} rows", lambda: list(range(0, table.outputs, rows)))


def by_pairs(table: Table, most: int) -> list[Piece]:
    """Ranges of output rows with their tables, each of about ``most`` pairs or fewer."""
    if table.outputs * table.taps <= most or plans.tap_starts(table)[-1] <= most:
        return [(slice(None), table)]
    pairs = _power_of_two(most)

    def starts() -> list[int]:
        totals = np.cumsum((table.host() >= 0).sum(axis=0))
        return sorted({0, *np.searchsorted(totals, range(pairs, totals[-1], pairs)).tolist()})

    return _cut(table, f"pieces of {pairs} pairs", starts)


def of_linear(rows: int, multiply_adds: int) -> list[slice]:
    """Ranges of the rows of a product with no table."""
    most = max(most_pairs(multiply_adds), 1)
    return [slice(start, start + most) for start in range(0, max(rows, 1), most)]


def after(array: mx.array, earlier: mx.array | None) -> mx.array:
    """``array``, for a piece that must wait for the one before, so as to reuse its memory."""
    if earlier is None:
        return array
    waiting: mx.array = mx.depends(array, earlier)
    return waiting
