"""Where the CUDA runtime, which trains and exports models, reads a graph differently."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from lattice_contract import LATTICE_DIALECT

from ..core.records import Form
from ..core.types import Axes, choice
from ..core.window import CONVENTIONS, KernelSpec
from .plan import PlanOperation, RuntimePlan
from .rules import kernel_of
from .weights import StoredWeights


def padding_under(form: Form, convention: str) -> Axes | None:
    """The padding that gives the same window to a graph read by ``convention``, if any does."""
    spec = form.spec
    if form.kind != "forward" or form.convention == convention:
        return spec.padding
    unpadded = KernelSpec(spec.size, dilation=spec.dilation).window(convention).start
    padding = tuple(
        base - start for base, start in zip(unpadded, spec.window(form.convention).start)
    )
    return padding if min(padding) >= 0 else None


def lists_the_same_rows(form: Form, convention: str) -> bool:
    """Whether an op without a target has the same output rows in a graph read by ``convention``."""
    same = form.kind != "forward" or form.convention == convention
    return same or form.spec.window(form.convention).tiles


def _returns(plan: RuntimePlan) -> dict[str, PlanOperation]:
    """For each transposed op's result, the earlier ``conv3d`` that it undoes.

    That is the latest one, on the way to its input, with the same kernel, stride and dilation.
    """
    undone: dict[str, PlanOperation] = {}
    trails: dict[str, tuple[PlanOperation, ...]] = {}
    for op in plan.ops:
        operands, spec = op.by_operand(op.operands), kernel_of(op)
        source = next(
            (operands[role] for role in ("target", "input", "lhs") if role in operands), ""
        )
        trail = trails.get(source, ())
        if op.definition.name == "conv3d" and not spec.is_pointwise:
            trail = (*trail[-63:], op)
        elif op.definition.name in ("conv_transpose3d", "normalized_conv_transpose3d"):
            for depth in reversed(range(len(trail))):
                earlier = kernel_of(trail[depth])
                if (earlier.size, earlier.stride, earlier.dilation) == (
                    spec.size,
                    spec.stride,
                    spec.dilation,
                ):
                    undone[op.results[0]], trail = trail[depth], trail[:depth]
                    break
                if earlier.stride != (1, 1, 1):
                    break
        trails.update(dict.fromkeys(op.results, trail))
    return undone


def first_returning(plan: RuntimePlan) -> PlanOperation | None:
    """The first transposed op that the CUDA runtime would send back to earlier rows."""
    returns = _returns(plan)
    return next((op for op in plan.ops if op.results[0] in returns), None)


def disputed(plan: RuntimePlan) -> Iterator[PlanOperation]:
    """The ops whose result depends on the convention."""
    returns = _returns(plan)
    for op in plan.ops:
        name, spec = op.definition.name, kernel_of(op)
        if name in ("conv3d", "target_conv3d", "pool3d"):
            shifted = spec.window("lattice") != spec.window("torch")
            if shifted or not (name == "target_conv3d" or spec.window("torch").tiles):
                yield op
        elif op.results[0] in returns:
            yield op


def convention_of(plan: RuntimePlan, weights: Mapping[str, Any], asked: str | None) -> str:
    """The reading of a bundle: the caller's, the graph's own, or else its producer's."""
    if asked is None:
        is_torch = isinstance(weights, StoredWeights) and weights.metadata.get("format") == "torch"
        return plan.convention or ("torch" if is_torch else "lattice")
    choice(asked, CONVENTIONS, "convention")
    if plan.convention not in (None, asked) and (first := next(disputed(plan), None)):
        raise ValueError(
            f"the graph was written for convention={plan.convention!r}, and {first.name} on line "
            f"{first.line} would give another result under {asked!r}; leave the convention out"
        )
    return asked


def returning_to_earlier_rows(plan: RuntimePlan) -> RuntimePlan:
    """The plan with each transposed op aimed at the input of the ``conv3d`` that it undoes."""
    returns, ops = _returns(plan), []
    for op in plan.ops:
        if earlier := returns.get(op.results[0]):
            definition = LATTICE_DIALECT.resolve_op(f"target_{op.definition.name}")
            op = replace(
                op,
                name=LATTICE_DIALECT.qualified_op_name(definition),
                definition=definition,
                operands=(op.operands[0], earlier.operands[0], *op.operands[1:]),
                operand_types=(
                    op.operand_types[0],
                    earlier.operand_types[0],
                    *op.operand_types[1:],
                ),
            )
        ops.append(op)
    return replace(plan, ops=tuple(ops))
