"""Attention inside segments, and its derivative rules."""

from functools import partial
from typing import Any

import mlx.core as mx

from .autodiff import define, jvp_by_transposing, jvp_of, vjp_of
from .backends import portable
from .dispatch import backend
from .groups import AttentionGroups
from .operands import AttentionOptions
from .segment import segment_sum


def _operands(options: AttentionOptions) -> list[mx.array | None]:
    return [options.bias and options.bias.table, options.dropping and options.dropping.seed]


def _holding(options: AttentionOptions, table: Any, seed: Any) -> AttentionOptions:
    return options._replace(
        bias=options.bias and options.bias._replace(table=table),
        dropping=options.dropping and options.dropping._replace(seed=mx.stop_gradient(seed)),
    )


def attention(
    q: mx.array, k: mx.array, v: mx.array, groups: AttentionGroups, options: AttentionOptions
) -> mx.array:
    """``softmax(scale * q k^T + bias) v`` in each segment, on ``(rows, heads, size)`` arrays."""
    return attention_with_softmax(q, k, v, groups, options)[0]


def attention_backward(
    arrays: list[mx.array], groups: AttentionGroups, options: AttentionOptions
) -> list[mx.array]:
    """From q, k, v, both results and the gradient: those of q, k, v and the bias table."""
    by_q, *by_edges, by_table = _gradient(arrays, groups, options)
    if edges := groups.key_edges:
        by_edges = [segment_sum(x.flatten(1), edges).reshape(arrays[1].shape) for x in by_edges]
    return [by_q, *by_edges, by_table]


def attention_with_softmax(
    q: mx.array, k: mx.array, v: mx.array, groups: AttentionGroups, options: AttentionOptions
) -> tuple[mx.array, mx.array]:
    """The result, and what the gradient needs of each softmax."""

    def on(function: Any) -> Any:
        return lambda q, k, v, *rest: function(q, k, v, groups, _holding(options, *rest))

    def vjp(grads: Any, outputs: Any, q: mx.array, k: mx.array, v: mx.array, *rest: Any) -> Any:
        arrays = [q, k, v, *outputs, grads[0]]
        return [*attention_backward(arrays, groups, _holding(options, *rest)), None]

    def with_softmax(*operands: Any) -> Any:
        return define(
            on(lambda *arguments: backend().attention(*arguments)),
            operands,
            again=with_softmax,
            vjp=vjp,
            jvp=jvp_of(on(partial(portable.attention, in_turn=False))),
        )

    out, softmax = with_softmax(q, k, v, *_operands(options))
    return out, softmax


def _gradient(arrays: list[mx.array], groups: AttentionGroups, options: AttentionOptions) -> Any:
    def on(function: Any) -> Any:
        return lambda *given: function(*given[:6], groups, _holding(options, *given[6:]))

    composition = on(partial(portable.attention_gradient, in_turn=False))

    def again(*operands: Any) -> Any:
        return define(
            on(lambda *arguments: backend().attention_gradient(*arguments)),
            operands,
            again=again,
            vjp=vjp_of(composition),
            jvp=jvp_by_transposing(composition),
        )

    return again(*arrays, *_operands(options))
