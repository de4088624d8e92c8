"""Events times a dense matrix."""

import mlx.core as mx
import numpy as np

from ..kernels import FLOATS, Segments, int32, is_traced, segment_sum, to_numpy


def select_rows(events: mx.array, dense: mx.array) -> mx.array:
    """``events @ dense`` for ``(batch, n)`` events and an ``(n, m)`` matrix: sums of its rows."""
    dense = dense if dense.dtype in FLOATS else dense.astype(mx.float32)
    if is_traced(events):  # which rows are active cannot be known, so all take part
        fired = mx.not_equal(events, 0).astype(dense.dtype)
        if events.dtype in FLOATS:
            fired += (events - mx.stop_gradient(events)).astype(dense.dtype)
        return fired @ dense
    batches, rows = np.nonzero(to_numpy(mx.not_equal(events, 0)))
    offsets = np.searchsorted(batches, np.arange(events.shape[0] + 1))
    return segment_sum(dense, Segments.trusted(int32(offsets), int32(rows), dense.shape[0]))
