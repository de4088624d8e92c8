"""How many columns a ``.bin`` file has. It does not say, so its values must."""

import numpy as np

from ..kernels import Array
from .columns import whole_within

WIDTHS = range(3, 8)

_LONGEST_PERIOD = 12
_BINS = 6
_OPTION = "say how many with columns= or --columns"


def refuse_other_data(values: Array) -> None:
    """Labels, integers and float64 give floats of absurd sizes."""
    even = values[::2]  # the low halves of float64, and never the packed colour of four columns
    sizes = np.abs(even[np.isfinite(even) & (even != 0)])
    if np.count_nonzero((sizes < 1e-15) | (sizes > 1e12)) > 0.25 * len(sizes):
        raise ValueError("it is not a sweep: its bytes are not float32 positions")


def _period(values: Array) -> int:
    """The shortest period at which the values' places differ in their distribution, or 1."""
    values = np.nan_to_num(values.astype(np.float64))
    edges = np.quantile(values, np.arange(1, _BINS) / _BINS)
    kinds = 2 * np.searchsorted(edges, values) + (values == np.floor(values))

    def likelihood(period: int) -> float:
        counts = np.zeros((period, 2 * _BINS))
        np.add.at(counts, (np.arange(len(kinds)) % period, kinds), 1)
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        return float(counts[counts > 0] @ np.log(shares[counts > 0]))

    # The Bayesian information criterion charges for every further distribution.
    cost = (len(np.unique(kinds)) - 1) * np.log(len(kinds)) / 2
    gains = {p: likelihood(p) - likelihood(1) for p in range(1, _LONGEST_PERIOD + 1)}
    best = max(gains, key=lambda period: gains[period] - cost * (period - 1) - 1e-9 * period)
    # Alternate beams or returns differ a little too, which is no reason for twice the columns.
    return min(p for p in gains if best % p == 0 and gains[p] >= 0.7 * gains[best])


def _looks_usual(rows: Array) -> bool:
    """Whether the last columns are a reflectance, a ring number or a colour."""
    width, last = rows.shape[1], rows[:, -1]
    if width == 4:
        return bool(((last >= 0) & (last <= 1)).all()) or whole_within([last], 255)
    return width > 4 and whole_within(rows.T[4 if width == 5 else -3 :], 255)


def guess_width(values: Array, total: int) -> int:
    """From the first of a file's ``total`` values."""
    period = _period(values)
    if period > WIDTHS[-1]:
        raise ValueError(f"it seems to have {period} columns, which no known sweep has; {_OPTION}")
    if period in WIDTHS:
        return period
    possible = [width for width in WIDTHS if total % width == 0 and width % period == 0]
    usual = [w for w in possible if _looks_usual(values[: len(values) // w * w].reshape(-1, w))]
    if len(found := usual or possible) == 1:
        return found[0]
    if not found:
        raise ValueError(f"it is truncated, or not a sweep of 3 to 7 columns; {_OPTION}")
    others = " or ".join(map(str, found[1:]))
    raise ValueError(
        f"it is ambiguous whether it has {found[0]} columns a point or {others}; {_OPTION}"
    )
