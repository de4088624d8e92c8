"""Attaches derivative and batching rules to a kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from .extension import native

type Operands = Sequence[mx.array | None]
type Rule = Callable[..., Any]


def define(
    forward: Rule,
    operands: Operands,
    *,
    again: Rule,
    vjp: Rule,
    jvp: Rule,
    vmap: Rule | None = None,
) -> Any:
    """Call ``forward(*operands)``, which gives an array or a tuple, under MLX's transforms.

    An operand may be None. ``again`` is the differentiable function itself, and the rules use such
    functions too, so transforms nest to any depth:

    * ``vjp(cotangent, output, *operands)`` returns a gradient per operand; None means zero;
    * ``jvp(tangents, *operands)``, where a tangent is None if its operand has none;
    * ``vmap(axes, *operands)`` returns the output and its axis, or None to loop over the batch.
    """
    if not native.in_transform():
        return forward(*operands)
    given = [operand is not None for operand in operands]

    def spread(values: Sequence[Any]) -> list[Any]:
        remaining = iter(values)
        return [next(remaining) if present else None for present in given]

    def pull_back(arrays: Operands, cotangent: Any, output: Any) -> list[mx.array]:
        primals = spread(arrays)
        return [
            mx.zeros_like(primal) if grad is None else grad.astype(primal.dtype)
            for primal, grad in zip(primals, vjp(cotangent, output, *primals), strict=True)
            if primal is not None
        ]

    def batch(arrays: Sequence[mx.array], axes: Sequence[int | None]) -> Any:
        if vmap and (batched := vmap(spread(axes), *spread(arrays))):
            return batched
        size = next(a.shape[axis] for a, axis in zip(arrays, axes) if axis is not None)
        if size == 0:
            raise ValueError("mx.vmap needs at least one element along its axis")
        columns = [
            [a] * size if axis is None else [part.squeeze(axis) for part in mx.split(a, size, axis)]
            for a, axis in zip(arrays, axes)
        ]
        results = [again(*spread(row)) for row in zip(*columns)]
        if isinstance(results[0], tuple):
            return tuple(mx.stack(list(part)) for part in zip(*results)), (0,) * len(results[0])
        return mx.stack(results), 0

    function: Any = mx.custom_function(lambda arrays: forward(*spread(arrays)))
    function.vjp(pull_back)
    function.jvp(lambda arrays, tangents: jvp(spread(tangents), *spread(arrays)))
    function.vmap(batch)
    return function([operand for operand in operands if operand is not None])


def linear(forward: Rule, x: mx.array, *, again: Rule, transpose: Rule) -> mx.array:
    """A kernel that is linear in its one operand."""
    result: mx.array = define(
        forward,
        [x],
        again=again,
        vjp=lambda cotangent, _output, _x: [transpose(cotangent)],
        jvp=lambda tangents, _x: again(tangents[0]),
    )
    return result


def product_rule(function: Rule) -> Rule:
    """The jvp of a function that is linear in each of its two operands."""

    def jvp(tangents: Operands, a: mx.array, b: mx.array | None) -> Any:
        da, db = tangents
        if da is None or db is None:
            return function(a, db) if da is None else function(da, b)
        return function(da, b) + function(a, db)

    return jvp


def jvp_of(composition: Rule) -> Rule:
    """The jvp of a fused kernel, taken from an unfused composition that computes the same."""

    def jvp(tangents: Operands, *operands: mx.array | None) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if tangent is not None]

        def partial(*values: mx.array) -> Any:
            replaced = dict(zip(moving, values))
            return composition(*(replaced.get(i, operand) for i, operand in enumerate(operands)))

        primals: Any = [operands[i] for i in moving]
        _, results = mx.jvp(partial, primals, [t for t in tangents if t is not None])
        return results[0] if len(results) == 1 else tuple(results)

    return jvp
