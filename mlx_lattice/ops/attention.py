"""Attention on plain arrays, inside segments of rows."""

from typing import Any

import mlx.core as mx
import numpy as np

from .. import kernels
from ..core.records import Opaque, Value, current_listener, emit
from ..core.types import INT32_MAX, ArrayLike, as_array, host, host_integers
from ..extend import AttentionGroups, Segments
from ..extend.validated import attention_options
from ..kernels import int32


def _heads(value: ArrayLike, name: str) -> mx.array:
    array = as_array(value, name)
    if array.ndim != 3 or not array.shape[2] or array.dtype not in kernels.FLOATS:
        raise ValueError(
            f"{name} must be floats of shape (rows, heads, head_size), got {array.dtype} "
            f"{array.shape}"
        )
    return array


def _segments(offsets: ArrayLike, rows: ArrayLike | None, sources: int, prefix: str) -> Segments:
    listed = np.arange(sources)
    if rows is not None:
        listed = host_integers(rows, f"{prefix}rows", 0, sources - 1)
    ends = host_integers(offsets, f"{prefix}offsets", 0, INT32_MAX)
    kernels.check_offsets(ends, len(listed), f"{prefix}offsets", f"{prefix}rows")
    return Segments.trusted(int32(ends), int32(listed), sources)


def _position_bias(table: ArrayLike, cells: Any, q: mx.array, k: mx.array) -> kernels.PositionBias:
    biases = as_array(table, "position_bias")
    if (
        biases.ndim != 3
        or biases.shape[2] != q.shape[1]
        or not biases.size
        or biases.shape[1] % 2 == 0
    ):
        raise ValueError(
            f"position_bias must have shape (axes, 2 * reach + 1, {q.shape[1]}), got {biases.shape}"
        )
    if cells is None:
        raise ValueError("position_bias needs cells, the integer position of each row")
    sides = [host(side, "cells") for side in (cells if isinstance(cells, tuple) else [cells] * 2)]
    wanted = [(x.shape[0], biases.shape[0]) for x in (q, k)]
    if [side.shape for side in sides] != wanted or any(s.dtype.kind not in "iu" for s in sides):
        got = ", ".join(f"{side.dtype} {side.shape}" for side in sides)
        raise ValueError(f"cells must be integers of shapes {wanted[0]}, {wanted[1]}, got {got}")
    both = np.concatenate([side.astype(np.int64) for side in sides])
    both -= both.min(axis=0) if len(both) else 0
    if (both.astype(np.uint64) > INT32_MAX).any():
        raise ValueError("cells must span less than 2^31 on each axis")
    by_head = biases.astype(mx.float32).flatten(0, 1).T
    return kernels.PositionBias(by_head, int32(both[: q.shape[0]]), int32(both[q.shape[0] :]))


def segment_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    offsets: ArrayLike | AttentionGroups,
    *,
    scale: float | None = None,
    key_offsets: ArrayLike | None = None,
    rows: ArrayLike | None = None,
    key_rows: ArrayLike | None = None,
    position_bias: ArrayLike | None = None,
    cells: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
) -> mx.array:
    """``softmax(scale * q @ k.T) @ v`` for each head, inside each segment of rows.

    Segment ``i`` is rows ``offsets[i]:offsets[i + 1]``, and may have any length, 0 included. No
    matrix of rows by keys is stored, for the gradient either, and sums are float32. The result is
    ``(rows, heads, value_size)``. It is zero for a row that is in no segment or has no keys.

    Args:
        q: The queries, ``(rows, heads, head_size)`` floats.
        k: The keys, ``(key_rows, heads, head_size)``.
        v: The values, ``(key_rows, heads, value_size)``.
        offsets: ``(segments + 1,)`` integers that rise from 0 to the number of rows. Or it is
            ready-made groups, such as those of ``patch_groups``, in place of all four of
            ``offsets``, ``key_offsets``, ``rows`` and ``key_rows``.
        scale: What multiplies each dot product; ``head_size ** -0.5`` by default.
        key_offsets: The keys' own offsets, of as many segments, for cross-attention.
        rows: An index to read through, so that segment ``i`` is the rows
            ``rows[offsets[i]:offsets[i + 1]]``. No row may be listed twice.
        key_rows: Likewise for the keys, which may repeat. Without ``key_offsets`` it defaults to
            ``rows``.
        position_bias: ``(axes, 2 * reach + 1, heads)``. For each axis, a score gains the entry at
            ``reach + clip(query's cell - key's cell, -reach, reach)``.
        cells: For ``position_bias``, ``(rows, axes)`` integers; or a tuple of the queries' and the
            keys'.
        dropout: The chance that a weight is set to zero, while the rest are scaled up.
        seed: Fixes which weights are dropped. By default MLX's random state does.
    """
    q, k, v = _heads(q, "q"), _heads(k, "k"), _heads(v, "v")
    if k.shape[1:] != q.shape[1:] or v.shape[:2] != k.shape[:2]:
        raise ValueError(
            "q and k must agree in heads and head size, and k and v in rows and heads; got "
            f"{q.shape}, {k.shape} and {v.shape}"
        )
    if isinstance(offsets, AttentionGroups):
        if not (key_offsets is None and rows is None and key_rows is None):
            raise ValueError("AttentionGroups bring their own key_offsets, rows and key_rows")
        groups = offsets
    else:
        if key_offsets is None and key_rows is None:
            key_rows = rows
        queries = _segments(offsets, rows, q.shape[0], "")
        ends = offsets if key_offsets is None else key_offsets
        groups = AttentionGroups(queries, _segments(ends, key_rows, k.shape[0], "key_"))
    options = attention_options(q, k, groups, scale, dropout, seed)
    if position_bias is not None:
        options = options._replace(bias=_position_bias(position_bias, cells, q, k))
    size, dtype = max(q.shape[2], v.shape[2]), mx.result_type(q, k, v)
    q, k, values = (
        (x if x.shape[2] == size else mx.pad(x, [(0, 0), (0, 0), (0, size - x.shape[2])])).astype(
            dtype
        )
        for x in (q, k, v)
    )
    y = kernels.attention(q, k, values, groups, options)
    y = y if size == v.shape[2] else y[:, :, : v.shape[2]]
    if current_listener():
        own = (position_bias,) if isinstance(position_bias, mx.array) else ()
        work = 2 * groups.pair_count()  # a product for the score, and one for the value
        emit(Opaque("segment_attention", Value(y.flatten(1)), own, work, 1, "attention"))
    return y
