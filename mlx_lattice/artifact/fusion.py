"""Runs a batch norm with the residual and ReLU that follow it in one pass, as the layers do."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from .. import ops
from ..core.tensor import SparseTensor
from ..ops.norm import stored_norm
from .plan import PlanOperation

_PLAIN = ("batch_norm", "activation")
_RESIDUAL = (
    "batch_norm",
    "sparse.with_features",
    "sparse.binary",
    "sparse.decompose",
    "activation",
)


class Step(NamedTuple):
    op: PlanOperation
    run: Callable[..., Any]


def _with_residual(features: mx.array, *operands: Any, eps: float) -> tuple[SparseTensor, mx.array]:
    scale, bias, mean, var, rows, skip = operands
    x = rows.replace(feats=features)
    y = ops.batch_norm(
        x, weight=scale, bias=bias, mean=mean, var=var, eps=eps, residual=skip, relu=True
    )
    return y, y.feats


def _fused(chain: Sequence[PlanOperation], readers: Counter[str]) -> Step | None:
    norm, *middle, last = chain
    links = [op.results[1 if op.definition.name == "sparse.decompose" else 0] for op in chain]
    private = all(readers[label] == (label in links) for op in chain[:-1] for label in op.results)
    connected = all(link in op.operands[:2] for link, op in zip(links, chain[1:]))
    alike = len({t.dtype for op in chain for t in op.result_types} - {"i32"}) == 1
    if not (private and connected and alike and last.attrs["kind"] == "relu"):
        return None
    if not middle:
        return Step(
            replace(norm, results=last.results),
            partial(stored_norm, eps=norm.attrs["eps"], relu=True),
        )
    wrap, add, _ = middle
    if add.operands[0] != wrap.results[0] or tuple(
        map(add.attrs.get, ("op", "join", "lhs_fill", "rhs_fill"))
    ) != ("add", "outer", 0, 0):
        return None
    op = replace(
        norm,
        operands=(*norm.operands, wrap.operands[0], add.operands[1]),
        results=(*add.results, *last.results),
        result_types=(*add.result_types, *last.result_types),
    )
    return Step(op, partial(_with_residual, eps=norm.attrs["eps"]))


def fuse(steps: Sequence[Step], returns: Sequence[str], replaced: set[str]) -> list[Step]:
    """Only values that nothing else reads are fused away, and no op whose lowering was replaced."""
    readers = Counter(returns)
    for op, _ in steps:
        rows_only = "input" if op.definition.name == "sparse.with_features" else "target"
        readers.update(
            label for role, label in op.by_operand(op.operands).items() if role != rows_only
        )
    borrowed = {op.operands[0] for op, _ in steps if op.definition.name == "sparse.with_features"}
    borrowed |= {op.by_operand(op.operands).get("target", "") for op, _ in steps}
    result, i = [], 0
    while i < len(steps):
        step, length = steps[i], 1
        for names in (_PLAIN, _RESIDUAL):
            chain = [op for op, _ in steps[i : i + len(names)]]
            matches = tuple(op.definition.name for op in chain) == names and not replaced & {*names}
            if (
                matches
                and chain[1].results[0] not in borrowed
                and (found := _fused(chain, readers))
            ):
                step, length = found, len(names)
        result.append(step)
        i += length
    return result
