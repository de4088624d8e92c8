"""Row gathers and reductions over segments of rows, which are each other's transposes."""

from typing import Any

import mlx.core as mx
import numpy as np

from .autodiff import define, linear, product_rule
from .backends import FLOATS, portable
from .dispatch import backend
from .tables import RowMap, Segments, int32


def gather_rows(x: mx.array, rows: RowMap | None, fill: float = 0) -> mx.array:
    """``x[rows]``, with ``fill`` where the row is -1. No map is the identity."""
    if rows is None:
        return x
    if x.shape[0] != rows.sources:
        raise ValueError(f"expected features with {rows.sources} rows, got shape {x.shape}")
    if x.dtype not in FLOATS:
        return portable.gather_rows(x, rows, fill)

    result: mx.array = define(
        lambda x: backend().gather_rows(x, rows, fill),
        [x],
        again=lambda x: gather_rows(x, rows, fill),
        vjp=lambda grad, _output, _x: [gather_rows_backward(grad, rows)],
        jvp=lambda tangents, _x: gather_rows(tangents[0], rows),
    )
    return result


def gather_rows_backward(grad: mx.array, rows: RowMap) -> mx.array:
    return gather_rows(grad, rows.inverse) if rows.distinct else segment_sum(grad, rows.readers)


def _check(x: mx.array, segments: Segments) -> None:
    if x.shape[0] != segments.sources:
        raise ValueError(f"expected features with {segments.sources} rows, got shape {x.shape}")


def segment_sum_backward(x: mx.array, segments: Segments, weights: mx.array | None) -> mx.array:
    """The transpose of ``segment_sum``."""
    reverse, order = segments.reversal
    if weights is not None:
        weights = gather_rows(weights[:, None], order)[:, 0]
    return segment_sum(x, reverse, weights)


def segment_sum(x: mx.array, segments: Segments, weights: mx.array | None = None) -> mx.array:
    """Per segment, the sum of its rows of ``x``, each times its edge's float32 weight."""
    _check(x, segments)

    def again(x: mx.array, weights: mx.array | None) -> mx.array:
        return segment_sum(x, segments, weights)

    def vjp(grad: mx.array, _output: mx.array, x: mx.array, weights: mx.array | None) -> list[Any]:
        by_weight = None if weights is None else sampled_dot(grad, x, segments)
        return [segment_sum_backward(grad, segments, weights), by_weight]

    result: mx.array = define(
        lambda x, weights: backend().segment_sum(x, segments, weights, False),
        [x, weights],
        again=again,
        vjp=vjp,
        jvp=product_rule(again),
    )
    return result


def segment_mean(x: mx.array, segments: Segments) -> mx.array:
    """Per segment, the mean of its rows of ``x``; 0 where it has none."""
    _check(x, segments)

    return linear(
        lambda x: backend().segment_sum(x, segments, None, True),
        x,
        again=lambda x: segment_mean(x, segments),
        transpose=lambda grad: segment_mean_backward(grad, segments),
    )


def segment_mean_backward(grad: mx.array, segments: Segments) -> mx.array:
    reverse, _ = segments.reversal
    return segment_sum(grad, reverse, 1 / segments.lengths[reverse.indices].astype(mx.float32))


def segment_max(x: mx.array, segments: Segments) -> mx.array:
    """Per segment and channel, the largest value: NaN if there is one, 0 with no rows.

    The gradient goes to the first of equal values.
    """
    return segment_max_with_rows(x, segments)[0]


def segment_max_with_rows(x: mx.array, segments: Segments) -> tuple[mx.array, mx.array]:
    """The maxima, and the row of each; -1 with no rows."""
    _check(x, segments)

    def with_winners(x: mx.array) -> Any:
        def jvp(tangents: list[mx.array], x: mx.array) -> tuple[mx.array, mx.array]:
            winners = with_winners(x)[1]
            return _pick(tangents[0], winners), mx.zeros_like(winners)

        return define(
            lambda x: backend().segment_max(x, segments),
            [x],
            again=with_winners,
            vjp=lambda grads, outputs, _x: [segment_max_backward(grads[0], outputs[1], segments)],
            jvp=jvp,
        )

    values, rows = with_winners(x)
    return values, mx.stop_gradient(rows)


def _pick(x: mx.array, winners: mx.array) -> mx.array:
    padded = mx.concatenate([x, mx.zeros((1, x.shape[1]), x.dtype)])  # -1 finds the zeros
    return mx.take_along_axis(padded, mx.stop_gradient(winners), axis=0)


def _holders(segments: Segments) -> Segments:
    """For each row, the segments that hold it: once each, however often they list it."""
    if "holders" not in segments.plans:
        reverse = segments.reversal[0]
        offsets, holders = np.asarray(reverse.offsets), np.asarray(reverse.indices)
        first = np.r_[True, holders[1:] != holders[:-1], True][: len(holders) + 1]
        first[offsets] = True
        if not first.all():
            before = np.cumsum(first) - 1
            reverse = Segments.trusted(
                int32(before[offsets]), int32(holders[first[:-1]]), segments.count
            )
        segments.plans["holders"] = reverse
    found: Segments = segments.plans["holders"]
    return found


def segment_max_backward(grad: mx.array, winners: mx.array, segments: Segments) -> mx.array:
    result: mx.array = define(
        lambda grad, winners: backend().segment_route(grad, winners, _holders(segments)),
        [grad, mx.stop_gradient(winners)],
        again=lambda grad, winners: segment_max_backward(grad, winners, segments),
        vjp=lambda cotangent, _output, _grad, winners: [_pick(cotangent, winners), None],
        jvp=lambda tangents, _grad, winners: segment_max_backward(tangents[0], winners, segments),
    )
    return result


def sampled_dot(a: mx.array, b: mx.array, segments: Segments) -> mx.array:
    """Per edge, the float32 dot product of its segment's row of ``a`` and its row of ``b``."""

    def again(a: mx.array, b: mx.array) -> mx.array:
        return sampled_dot(a, b, segments)

    result: mx.array = define(
        lambda a, b: backend().sampled_dot(a, b, segments),
        [a, b],
        again=again,
        vjp=lambda grad, _, a, b: sampled_dot_backward(grad, a, b, segments),
        jvp=product_rule(again),
    )
    return result


def sampled_dot_backward(
    grad: mx.array, a: mx.array, b: mx.array, segments: Segments
) -> tuple[mx.array, mx.array]:
    return segment_sum(b, segments, grad), segment_sum_backward(a, segments, grad)
