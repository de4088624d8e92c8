"""Tiny cases that reach every source file and branch of each kernel."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from ..tables import RandomStreams, RowMap, Segments, Table, int32
from . import JOIN_OPS
from .plans import LONG_SEGMENT, LONGEST_SEGMENT

_ROWS, _CHANNELS = 37, 5


def probes(kernel: str, dtype: mx.Dtype) -> Iterator[tuple[Any, ...]]:
    """Argument tuples for ``kernel``. MLX's random state is left alone."""
    rng = np.random.default_rng(0)

    def values(*shape: int, kind: mx.Dtype = dtype) -> mx.array:
        return mx.array(rng.uniform(-1, 1, shape).astype(np.float32)).astype(kind)

    def segments(*lengths: int) -> Segments:
        indices = int32(rng.integers(0, _ROWS, sum(lengths)))
        return Segments(int32(np.cumsum([0, *lengths])), indices, _ROWS)

    def partial_permutation() -> Any:
        return np.where(rng.random(_ROWS) < 0.7, rng.permutation(_ROWS), -1)

    x, y, f32 = values(_ROWS, _CHANNELS), values(_ROWS, _CHANNELS), mx.float32
    rows = RowMap(int32(partial_permutation()), _ROWS)
    mixed, split = segments(3, 0, LONG_SEGMENT + 9, 1), segments(2, LONGEST_SEGMENT + 1)
    table = Table(int32(np.stack([partial_permutation() for _ in range(2)])), _ROWS)
    match kernel:
        case "gather_rows":
            yield x, rows, 0.5
        case "join_rows":
            yield from ((x, y, op, (None, rows), (0.5, 2.0)) for op in JOIN_OPS)
        case "segment_sum":
            yield x, mixed, values(mixed.edges, kind=f32), False
            yield x, split, None, True
        case "segment_max":
            yield from ((x, mixed), (x, split))
        case "segment_route":
            yield x, int32(rng.integers(0, 4, x.shape)), mixed
        case "sampled_dot":
            yield values(mixed.count, _CHANNELS), y, mixed
        case "gather_gemm":
            yield values(_ROWS, 35), values(34, 2, 35), values(34, kind=f32), table, 1
            yield x, values(_CHANNELS, 2, 1), None, table, _CHANNELS
        case "gather_outer":
            yield from ((x, values(_ROWS, 34), table, 1), (x, y, table, _CHANNELS))
        case "affine":
            yield x, values(4, _CHANNELS, kind=f32), y, True
        case "channel_sums":
            yield x, y, values(2, _CHANNELS, kind=f32)
        case "normalize":
            yield x, *values(2, _CHANNELS, kind=f32), y, 1e-3, True
        case "normalize_gradient":
            scale, mean, var, by_mean, by_var = values(5, _CHANNELS, kind=f32)
            yield x, scale, mean, var + 2, y, by_mean, by_var, 1e-3
        case "event_product":
            matrix = segments(1, 100, 40)
            weights, (reverse, order) = values(matrix.edges), matrix.reversal
            for events in ([1.0, 0, 0], [1.0, -2, 3]):  # pushed, then pulled
                sides = (matrix, weights), (reverse, weights[order.rows])
                yield mx.array(events), False, False, *sides, _ROWS
        case "random_product":
            streams = RandomStreams(_ROWS, _ROWS, 0.2, 1)
            yield from ((values(_ROWS, 2, kind=f32), streams, push) for push in (False, True))
        case _:
            raise KeyError(kernel)
