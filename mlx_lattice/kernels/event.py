"""Products of a sparse matrix, stored or random, with mostly-zero events."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from .autodiff import Operands, Rule, define, jvp_of, shielded, vjp_of
from .backends import Side
from .backends.draws import level_draws
from .dispatch import backend
from .operands import Update
from .segment import gather_rows, sampled_dot
from .tables import RandomStreams, RowMap, Segments, int32
from .values import alias, is_traced, same_value, to_numpy


class ReversedWeights:
    """Gives a matrix's weights to its reversed structure.

    Reordering them costs the whole matrix, and then saves a cache miss for each weight that a
    product reads. So it waits until they have served ``patience`` columns of events.
    """

    PATIENCE = 256

    def __init__(self, patience: int = 0) -> None:
        self._kept: tuple[mx.array, mx.array] | None = None
        self._patience = patience

    def __call__(self, weights: mx.array, segments: Segments, columns: int) -> Side:
        reverse, order = segments.reversal
        if weights.size == 1:
            return reverse, shielded(weights), None
        # The kept handle is private, so its value can neither change nor be collected.
        if (kept := self._kept) and same_value(kept[0], weights):
            return reverse, kept[1], None
        waiting, self._patience = self._patience > 0, self._patience - columns
        if not (waiting or kept or is_traced(weights)):
            reordered = gather_rows(weights[:, None], order).reshape(-1)
            with suppress(ValueError):  # a gradient of something that is being compiled
                mx.eval(reordered)
                self._kept = alias(weights), reordered
                return reverse, reordered, None
        return reverse, shielded(weights), order.rows


@dataclass(frozen=True)
class Product:
    """How a stored matrix meets its events.

    ``by_source`` says that each segment belongs to an event and lists the results that it reaches;
    otherwise each belongs to a result. With ``reversed_weights`` both directions are on offer.
    """

    segments: Segments
    by_source: bool
    binary: bool
    batch_major: bool
    reversed_weights: ReversedWeights | None


def _fold(function: Rule, x: mx.array, axis: int, batch_major: bool) -> tuple[mx.array, int]:
    """A batch of products as one product with more columns."""
    if batch_major:
        x = mx.moveaxis(x, axis, 0)
        y = function(x.flatten(0, -2))
        return y.reshape(*x.shape[:-1], y.shape[1]), 0
    x = mx.moveaxis(x, axis, -1)
    y = function(x.flatten(1))
    return y.reshape(y.shape[0], *x.shape[1:]), x.ndim - 1


def event_product(weights: mx.array, x: mx.array, how: Product) -> mx.array:
    """The float32 product with bool or float32 events, for one weight per edge or one for all.

    The derivative in ``x`` is that of the linear product, even where events count as 1.
    """
    segments = how.segments
    plain = replace(how, binary=False) if how.binary else how

    def forward(values: mx.array, x: mx.array) -> mx.array:
        stored, reverse = (segments, values, None), None
        if how.reversed_weights:
            # The caller's own array is the one that is remembered.
            columns = 1 if x.ndim == 1 else x.shape[not how.batch_major]
            reverse = how.reversed_weights(weights, segments, columns)
        by_source, by_target = (stored, reverse) if how.by_source else (reverse, stored)
        targets = segments.sources if how.by_source else segments.count
        return backend().event_product(
            x, how.binary, how.batch_major, by_source, by_target, targets
        )

    def vjp(grad: mx.array, _output: mx.array, weights: mx.array, x: mx.array) -> list[Any]:
        if weights.size == 1:
            by_weight = (grad * event_product(mx.ones(1), x, how)).sum().reshape(1)
        else:
            sides = [((x != 0) if how.binary else x).astype(mx.float32), grad]
            sides = [s[:, None] if s.ndim == 1 else s.T if how.batch_major else s for s in sides]
            by_weight = sampled_dot(sides[not how.by_source], sides[how.by_source], segments)
        if x.dtype == mx.bool_:
            return [by_weight, None]
        return [
            by_weight,
            event_product(weights, grad, replace(plain, by_source=not how.by_source)),
        ]

    def jvp(tangents: Operands, weights: mx.array, x: mx.array) -> Any:
        by_weight = 0 if tangents[0] is None else event_product(tangents[0], x, how)
        return by_weight + (
            0 if tangents[1] is None else event_product(weights, tangents[1], plain)
        )

    def vmap(axes: list[Any], weights: mx.array, x: mx.array) -> Any:
        if axes[0] is not None:
            return None
        batch_major = how.batch_major if x.ndim == 3 else axes[1] == 0
        folded = replace(how, batch_major=batch_major)
        return _fold(lambda x: event_product(weights, x, folded), x, axes[1], batch_major)

    result: mx.array = define(
        forward,
        [weights, x],
        again=lambda weights, x: event_product(weights, x, how),
        vjp=vjp,
        jvp=jvp,
        vmap=vmap,
    )
    return result


def random_product(
    x: mx.array, streams: RandomStreams, push: bool, binary: bool, levels: mx.array | None = None
) -> mx.array:
    """The float32 product of a random matrix with events, a vector or one column per batch.

    With ``push`` each event owns a stream; otherwise each result does. A connection weighs 1, or
    one of the 2^16 ``levels``, which are constants.
    """

    def forward(x: mx.array) -> mx.array:
        if streams.prob == 0 or streams.count * streams.length == 0 or x.size == 0:
            return mx.zeros((streams.length if push else streams.count, *x.shape[1:]))
        return backend().random_product(mx.not_equal(x, 0) if binary else x, streams, push, levels)

    def again(x: mx.array) -> mx.array:
        return random_product(x, streams, push, binary, levels)

    result: mx.array = define(
        forward,
        [x],
        again=again,
        vjp=lambda grad, _output, _x: [random_product(grad, streams, not push, False, levels)],
        jvp=lambda tangents, _x: random_product(tangents[0], streams, push, False, levels),
        vmap=lambda axes, x: _fold(again, x, axes[0], False),
    )
    return result


def drawn_levels(streams: RandomStreams, stored: Segments) -> RowMap:
    """For each edge of ``streams.stored()``, which of the 2^16 levels it weighs."""
    with mx.stream(mx.Device(mx.cpu)):
        drawn = level_draws(streams, int32(stored.owners()), stored.indices)
    return RowMap.trusted(int32(to_numpy(drawn)), 2**16)


def event_update(weights: mx.array, spikes: mx.array, trace: mx.array, how: Update) -> mx.array:
    """The weights, of which those that the bool ``spikes`` touch gain the float32 ``trace``."""

    def composed(weights: mx.array, spikes: mx.array, trace: mx.array) -> mx.array:
        fired, gain = (
            gather_rows(v.astype(mx.float32)[:, None], e)[:, 0]
            for v, e in zip((spikes, trace), how.ends)
        )
        return mx.where(
            fired > 0, mx.clip(weights + gain, how.low, how.high).astype(weights.dtype), weights
        )

    result: mx.array = define(
        lambda *operands: backend().event_update(*operands, how),  # type: ignore[call-arg]
        [weights, spikes, trace],
        again=lambda *operands: event_update(*operands, how),  # type: ignore[call-arg]
        vjp=vjp_of(composed),
        jvp=jvp_of(composed),
    )
    return result
