"""Attaches derivative and batching rules to a kernel."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from .values import may_be_in_transform

type Operands = Sequence[mx.array | None]
type Rule = Callable[..., Any]


@dataclass(slots=True, eq=False)
class _Rules:
    forward: Rule
    again: Rule
    vjp: Rule
    jvp: Rule
    vmap: Rule | None
    given: list[bool]

    def spread(self, values: Sequence[Any]) -> Sequence[Any]:
        """One value for each operand, from one for each that is not None."""
        if len(values) == len(self.given):
            return values
        remaining = iter(values)
        return [next(remaining) if present else None for present in self.given]


# One function serves every kernel, since making one costs more than a small kernel's launch. Its
# argument is {rules: arrays}: MLX misplaces vmap's axes if a tree has leaves that are not arrays.
type _Call = dict[_Rules, Any]


def _opened(call: _Call) -> tuple[_Rules, Sequence[Any]]:
    ((rules, values),) = call.items()
    return rules, rules.spread(values)


# Before 0.32.5, mx.jvp also differentiates the inside of a function that has its own rule.
_JVP_LOOKS_INSIDE = re.match(r"0\.32\.[0-4]\b", getattr(mx, "__version__", "")) is not None


def shielded(array: mx.array) -> mx.array:
    """What a forward rule must compute from, in place of an array that may be traced."""
    return mx.stop_gradient(array) if _JVP_LOOKS_INSIDE else array


def _forward(call: _Call) -> Any:
    ((rules, values),) = call.items()
    return rules.forward(*rules.spread(list(map(shielded, values))))


def _pull_back(call: _Call, cotangent: Any, output: Any) -> list[mx.array]:
    rules, operands = _opened(call)
    return [
        mx.zeros_like(operand) if grad is None else grad.astype(operand.dtype)
        for operand, grad in zip(operands, rules.vjp(cotangent, output, *operands), strict=True)
        if operand is not None
    ]


def _push_forward(call: _Call, tangents: _Call) -> Any:
    rules, operands = _opened(call)
    return rules.jvp(_opened(tangents)[1], *operands)


def _batch(call: _Call, mapped: _Call) -> Any:
    (rules, operands), axes = _opened(call), _opened(mapped)[1]
    if rules.vmap and (batched := rules.vmap(axes, *operands)):
        return batched
    slices = {
        i: [part.squeeze(axis) for part in mx.split(operand, operand.shape[axis], axis)]
        if operand.shape[axis]
        else []
        for i, (operand, axis) in enumerate(zip(operands, axes))
        if axis is not None
    }
    results = list(map(_of_some(rules.again, operands, list(slices)), *slices.values()))
    if not results:
        raise ValueError("mx.vmap needs at least one element along its axis")
    if isinstance(results[0], tuple):
        return tuple(mx.stack(list(part)) for part in zip(*results)), (0,) * len(results[0])
    return mx.stack(results), 0


_differentiable: Any = mx.custom_function(_forward)
_differentiable.vjp(_pull_back)
_differentiable.jvp(_push_forward)
_differentiable.vmap(_batch)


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
    if not may_be_in_transform():
        return forward(*operands)
    rules = _Rules(forward, again, vjp, jvp, vmap, [operand is not None for operand in operands])
    return _differentiable({rules: [operand for operand in operands if operand is not None]})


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


def _of_some(composition: Rule, operands: Operands, moving: Sequence[int]) -> Rule:
    """``composition`` as a function of the operands at the ``moving`` positions."""

    def partial(*values: mx.array) -> Any:
        replaced = dict(zip(moving, values))
        return composition(*(replaced.get(i, operand) for i, operand in enumerate(operands)))

    return partial


def jvp_of(composition: Rule) -> Rule:
    """The jvp of a fused kernel, taken from an unfused composition that computes the same."""

    def jvp(tangents: Operands, *operands: mx.array | None) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
        primals: Any = [operands[i] for i in moving]
        function = _of_some(composition, operands, moving)
        _, results = mx.jvp(function, primals, [t for t in tangents if t is not None])
        return results[0] if len(results) == 1 else tuple(results)

    return jvp


def jvp_by_transposing(composition: Rule) -> Rule:
    """``jvp_of`` for several results, where MLX lacks an op's jvp, as it does scatter's."""

    def jvp(tangents: Operands, *operands: mx.array | None) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
        primals: Any = [operands[i] for i in moving]
        function = _of_some(composition, operands, moving)
        _, results = mx.vjp(
            lambda *cotangents: mx.vjp(function, primals, list(cotangents))[1],
            list(map(mx.zeros_like, function(*primals))),
            [t for t in tangents if t is not None],
        )
        return tuple(results)

    return jvp


def vjp_of(composition: Rule) -> Rule:
    """The vjp of a fused kernel, likewise. MLX recomputes only what the gradients depend on."""

    def vjp(cotangent: Any, _output: Any, *operands: mx.array | None) -> list[mx.array | None]:
        floats = {
            i: operand
            for i, operand in enumerate(operands)
            if operand is not None and mx.issubdtype(operand.dtype, mx.floating)
        }
        cotangents = [cotangent] if isinstance(cotangent, mx.array) else list(cotangent)
        function = _of_some(composition, operands, list(floats))
        grads = dict(zip(floats, mx.vjp(function, list(floats.values()), cotangents)[1]))
        return [grads.get(i) for i in range(len(operands))]

    return vjp
