"""The semantics, written slowly on dicts of coordinates and dense float64 grids."""

from itertools import product

import numpy as np


def first_seen(rows):
    return list(dict.fromkeys(rows))


def join_rows(lhs, rhs, join):
    return {
        "inner": [c for c in lhs if c in rhs],
        "left": list(lhs),
        "right": list(rhs),
        "outer": first_seen([*lhs, *rhs]),
    }[join]


def offsets(k, p, d, centred):
    half = [(size - 1) // 2 if centred and size % 2 else 0 for size in k]
    return [(np.array(j) - half) * d - p for j in product(*map(range, k))]


def fine_site(coarse, s, offset):
    return (coarse[0], *(np.array(coarse[1:]) * s + offset).tolist())


def down_rows(rows, s):
    return first_seen((c[0], *(np.array(c[1:]) // s).tolist()) for c in rows)


def grow_rows(rows, s, taps):
    return first_seen(fine_site(c, s, offset) for c in rows for offset in taps)


def torch_rows(rows, s, taps):
    scaled = ((c[0], np.array(c[1:]) - offset) for c in rows for offset in taps)
    return first_seen((b, *(c // s).tolist()) for b, c in scaled if not (c % s).any())


def edges(inputs, outputs, s, taps, up):
    """(output row, tap, input row), by output row and then tap."""
    coarse, fine = (inputs, outputs) if up else (outputs, inputs)
    row_of = {c: row for row, c in enumerate(fine)}
    links = (
        (row, tap, row_of.get(fine_site(c, s, offset)))
        for row, c in enumerate(coarse)
        for tap, offset in enumerate(taps)
    )
    return sorted((f, tap, c) if up else (c, tap, f) for c, tap, f in links if f is not None)


def dense_conv(inputs, x, outputs, weight, s, taps, up, groups=1):
    """Convolve a zero-filled dense grid, and read it at the outputs."""
    out_channels, per_group = weight.shape[0], weight.shape[-1]
    full = np.zeros((out_channels, len(taps), groups, per_group))
    for o in range(out_channels):
        full[o, :, o // (out_channels // groups)] = weight[o].reshape(len(taps), per_group)
    full = full.reshape(out_channels, len(taps), -1)
    result = np.zeros((len(outputs), out_channels))
    if not inputs or not outputs:
        return result
    coarse, fine = map(np.array, (inputs, outputs) if up else (outputs, inputs))
    windows = [np.column_stack([coarse[:, 0], coarse[:, 1:] * s + offset]) for offset in taps]
    low = np.concatenate([fine, *windows]).min(axis=0)
    shape = np.concatenate([fine, *windows]).max(axis=0) - low + 1
    grid = np.zeros((*shape, out_channels if up else x.shape[1]))
    if up:
        for tap, window in enumerate(windows):
            grid[tuple((window - low).T)] += x @ full[:, tap].T
        return grid[tuple((fine - low).T)]
    grid[tuple((fine - low).T)] = x
    for tap, window in enumerate(windows):
        result += grid[tuple((window - low).T)] @ full[:, tap].T
    return result
