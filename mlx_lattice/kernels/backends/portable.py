"""Every kernel in plain MLX ops: for other devices, as the fallback and as a second opinion."""

from collections.abc import Callable
from functools import partial
from itertools import count, pairwise

import mlx.core as mx

from ..operands import AdamLaw, Epilogue, Filters, Update, dense
from ..tables import RandomStreams, RowMap, Segments, Table, int32
from ..values import start_evaluating
from . import JoinMaps, Weighted, norm, plans, turned
from .draws import draw, level_draws
from .norm import ThreeArrays
from .tiled_attention import attention as attention
from .tiled_attention import attention_gradient as attention_gradient

COMBINE: dict[str, Callable[[mx.array, mx.array], mx.array]] = {
    "add": mx.add,
    "sub": mx.subtract,
    "mul": mx.multiply,
    "div": mx.divide,
    "maximum": mx.maximum,
    "minimum": mx.minimum,
    "and": mx.bitwise_and,
    "or": mx.bitwise_or,
    "shl": mx.left_shift,
    "shr": mx.right_shift,
    "gate": lambda lhs, rhs: mx.where(rhs > 0, lhs, 0),
    "cat": lambda lhs, rhs: mx.concatenate([lhs, rhs], axis=1),
}

# MLX sums in order on the CPU, where float32 rounding over a million terms reaches a percent.
_RUN = 1024


def _wide(x: mx.array) -> mx.array:
    return x.astype(mx.float32)


def _add_rows(terms: mx.array, rows: mx.array, size: int) -> mx.array:
    zeros = mx.zeros((size, *terms.shape[1:]))
    return zeros.at[rows].add(terms) if terms.size else zeros


def _add_segments(terms: mx.array, segments: Segments) -> mx.array:
    """One term for each edge. Long segments are summed in runs, so rounding does not pile up."""
    for level in plans.two_levels(segments) or [segments]:
        terms = _add_rows(terms, int32(level.owners()), level.count)
    return terms


def _runs(x: mx.array) -> mx.array:
    """The rows in runs of ``_RUN``, along a new first axis; zeros fill the last."""
    runs = -(-x.shape[0] // _RUN)
    filler = mx.zeros((runs * _RUN - x.shape[0], *x.shape[1:]), x.dtype)
    return mx.concatenate([x, filler]).reshape(runs, _RUN, *x.shape[1:])


def _sum_rows(terms: mx.array) -> mx.array:
    return terms.sum(axis=0) if terms.shape[0] <= _RUN else _sum_rows(_runs(terms).sum(axis=1))


def gather_rows(x: mx.array, rows: RowMap, fill: float) -> mx.array:
    filler = mx.broadcast_to(mx.array(fill, x.dtype), (1, x.shape[1]))
    return mx.concatenate([x, filler])[rows.rows]  # -1 finds the filler


def join_rows(
    lhs: mx.array, rhs: mx.array, op: str, rows: JoinMaps, fills: tuple[float, float]
) -> mx.array:
    left, right = (
        _wide(x) if side is None else gather_rows(_wide(x), side, float(fill))
        for x, side, fill in zip((lhs, rhs), rows, fills)
    )
    return COMBINE[op](left, right).astype(lhs.dtype)


def concatenate(*arrays: mx.array) -> mx.array:
    return mx.concatenate([array.reshape(-1) for array in arrays])


def segment_sum(x: mx.array, segments: Segments, weights: mx.array | None, mean: bool) -> mx.array:
    terms = _wide(x[segments.indices])
    terms = terms if weights is None else terms * weights[:, None]
    terms = _add_segments(terms, segments)
    return (terms / mx.maximum(segments.lengths, 1)[:, None] if mean else terms).astype(x.dtype)


def segment_max(x: mx.array, segments: Segments) -> tuple[mx.array, mx.array]:
    shape, edges = (segments.count, x.shape[1]), segments.edges
    if edges * x.shape[1] == 0:
        return mx.zeros(shape, x.dtype), mx.full(shape, -1, mx.int32)
    owners, values = int32(segments.owners()), _wide(x[segments.indices])
    invalid = mx.isnan(values)
    best = mx.full(shape, -mx.inf).at[owners].maximum(mx.where(invalid, mx.inf, values))
    spoiled = _add_rows(_wide(invalid), owners, segments.count) > 0
    wins = mx.where(spoiled[owners], invalid, mx.equal(values, best[owners]))
    first = (
        mx.full(shape, edges).at[owners].minimum(mx.where(wins, mx.arange(edges)[:, None], edges))
    )
    winners = mx.concatenate([segments.indices, mx.array([-1])])[first]
    picked = mx.take_along_axis(x, mx.maximum(winners, 0), axis=0)
    return mx.where(winners >= 0, picked, 0), winners


def segment_route(x: mx.array, winners: mx.array, segments: Segments) -> mx.array:
    owners = int32(segments.owners())
    won = mx.equal(winners[segments.indices], owners[:, None])
    terms = mx.where(won, _wide(x[segments.indices]), 0)
    return _add_rows(terms, owners, segments.count).astype(x.dtype)


def sampled_dot(a: mx.array, b: mx.array, segments: Segments) -> mx.array:
    return (_wide(a[int32(segments.owners())]) * _wide(b[segments.indices])).sum(axis=1)


def _by_tap(table: Table) -> list[tuple[mx.array, mx.array]]:
    if "by_tap" not in table.plans:
        starts, sources, outputs = table.pairs
        table.plans["by_tap"] = [
            (int32(sources[begin:end]), int32(outputs[begin:end]))
            for begin, end in pairwise(starts)
        ]
    pairs: list[tuple[mx.array, mx.array]] = table.plans["by_tap"]
    return pairs


def _grouped(x: mx.array, groups: int) -> mx.array:
    return _wide(x).reshape(*x.shape[:-1], groups, x.shape[-1] // groups).swapaxes(-3, -2)


def _finished(total: mx.array, epilogue: Epilogue) -> mx.array:
    bias, mean, var, scale, shift, residual, eps, relu = epilogue
    total = total if bias is None else total + bias
    if not (mean is None or var is None or scale is None or shift is None):
        total = (total - mean) * (scale * mx.rsqrt(var + eps)) + shift
    total = total if residual is None else total + _wide(residual)
    return mx.where(total <= 0, 0, total) if relu else total


def finish(x: mx.array, epilogue: Epilogue) -> mx.array:
    return _finished(_wide(x), epilogue).astype(x.dtype)


def gather_gemm(
    x: mx.array, weight: Filters, table: Table, groups: int, epilogue: Epilogue, transposed: bool
) -> mx.array:
    weight = dense(weight, x.dtype)
    if transposed:
        weight, table = turned(weight, table, groups)
    if table.neighbours is None and groups == 1:
        return _finished(_wide(x) @ _wide(weight).squeeze(1).T, epilogue).astype(x.dtype)
    outputs, taps, inputs = weight.shape
    matrices = _wide(weight).reshape(groups, outputs // groups, taps, inputs).transpose(2, 0, 3, 1)
    total = mx.zeros((table.outputs, outputs))
    for tap, (sources, rows) in enumerate(_by_tap(table)):
        if rows.size * weight.size:
            terms = (_grouped(x[sources], groups) @ matrices[tap]).transpose(1, 0, 2)
            total = total.at[rows].add(terms.reshape(rows.size, outputs))
    return _finished(total, epilogue).astype(x.dtype)


def gather_outer(x: mx.array, grad: mx.array, table: Table, groups: int) -> mx.array:
    def outer(a: mx.array, b: mx.array) -> mx.array:
        a, b = (_runs(v) if v.shape[0] > _RUN else v[None] for v in (a, b))
        return _sum_rows(_grouped(a, groups).swapaxes(2, 3) @ _grouped(b, groups))

    by_tap = [outer(grad[rows], x[sources]) for sources, rows in _by_tap(table)]
    return mx.stack(by_tap, axis=2).reshape(grad.shape[1], table.taps, x.shape[1] // groups)


def affine(x: mx.array, coefficients: mx.array, residual: mx.array | None, relu: bool) -> mx.array:
    y = (_wide(x) - coefficients[0]) * coefficients[1] + coefficients[2]
    y = y if residual is None else y + _wide(residual) * coefficients[3]
    return (mx.where(y <= 0, 0, y) if relu else y).astype(x.dtype)


def channel_sums(a: mx.array, b: mx.array, centres: mx.array) -> mx.array:
    left = _wide(a) - centres[0]
    return mx.stack([_sum_rows(left), _sum_rows(left * (_wide(b) - centres[1]))])


normalize = partial(norm.normalize, channel_sums, affine)


def normalize_gradient(
    x: mx.array,
    scale: mx.array,
    moments: mx.array,
    grad: mx.array,
    gate: mx.array | None,
    eps: float,
) -> ThreeArrays:
    grad = grad if gate is None else join_rows(grad, gate, "gate", (None, None), (0, 0))
    return norm.normalize_gradient(
        channel_sums, affine, x, scale, moments[0], moments[1], grad, eps
    )


def event_product(
    x: mx.array,
    binary: bool,
    batch_major: bool,
    by_source: Weighted,
    by_target: Weighted,
    targets: int,
) -> mx.array:
    if by_target:
        segments, weights, order = by_target
    else:
        assert by_source is not None
        (segments, places), weights = by_source[0].reversal, by_source[1]
        order = None if weights.size == 1 else places.rows
    weights = _wide(weights if order is None else weights[order])
    x = x.T if batch_major else x
    values = _wide(mx.not_equal(x, 0) if binary else x)[segments.indices]
    terms = values * (weights if x.ndim == 1 else weights[:, None])
    total = _add_segments(mx.where(mx.not_equal(values, 0), terms, 0), segments)
    return total.T if batch_major else total


def event_update(weights: mx.array, spikes: mx.array, trace: mx.array, how: Update) -> mx.array:
    firing, other = how.ends
    moved = mx.clip(_wide(weights) + trace[other.rows], how.low, how.high).astype(weights.dtype)
    return mx.where(spikes[firing.rows], moved, weights)


def _gaps(streams: RandomStreams, ids: mx.array, counters: mx.array) -> mx.array:
    seed = mx.array(streams.seed_words, mx.uint32)
    draws = draw(seed, ids[:, None], counters).astype(mx.uint64)
    survival, gaps = mx.array(2**32 - 1, mx.uint64), mx.zeros(draws.shape, mx.int64)
    for level, chance in reversed(list(enumerate(streams.survival))):
        longer = (survival * mx.array(chance, mx.uint64)) >> 32
        survival = mx.where(longer > draws, longer, survival)
        gaps = gaps + (longer > draws).astype(mx.int64) * 2**level
    return gaps


def random_product(
    x: mx.array, streams: RandomStreams, push: bool, levels: mx.array | None
) -> mx.array:
    # Positions never depend on x, so they can be evaluated even while x is being traced.
    draws = min(int(1.25 * streams.length * streams.prob) + 8, 2**16)
    block = max(1, 2**17 // draws)
    spare = mx.zeros((1, *x.shape[1:]))
    x = mx.concatenate([_wide(x), spare])
    size = streams.length if push else streams.count
    total = mx.zeros((size + 1, *x.shape[1:]))
    for first in range(0, streams.count, block):
        ids = mx.arange(first, min(first + block, streams.count), dtype=mx.uint32)
        reached = mx.full((ids.size, 1), -1, mx.int64)
        for counter in count(0, draws):
            gaps = _gaps(streams, ids, mx.arange(counter, counter + draws, dtype=mx.uint32))
            positions = reached + mx.cumsum(gaps + 1, axis=1)
            reached = positions[:, -1:]
            positions = mx.minimum(positions, streams.length)  # past the end lies the spare row
            terms = x[ids][:, None] if push else x[positions]
            if levels is not None:
                weights = levels[level_draws(streams, ids[:, None], positions)]
                terms = terms * (weights if x.ndim == 1 else weights[..., None])
            total = total.at[positions].add(terms) if push else total.at[ids].add(terms.sum(axis=1))
            if start_evaluating(total):
                mx.eval(total)
            if reached.min() >= streams.length:
                break
    return total[:size]


def adam_step(
    values: mx.array,
    grad: mx.array,
    mean: mx.array,
    square: mx.array,
    rates: mx.array,
    law: AdamLaw,
) -> ThreeArrays:
    """``rates`` are what weight decay keeps, the step's length, and the factor of the root."""
    mean = law.first_decay * mean + (1 - law.first_decay) * grad
    square = law.second_decay * square + (1 - law.second_decay) * mx.square(grad)
    return (
        values * rates[0] - rates[1] * mean / (mx.sqrt(square) * rates[2] + law.eps),
        mean,
        square,
    )
