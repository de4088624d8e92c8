"""Finds in a graph what a ``ConvBlock`` runs as one kernel, and runs it the same way."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from ..core.records import Form
from ..core.tensor import SparseTensor
from ..ops.conv import Operator
from ..ops.fusion import convolve_and_normalize
from ..ops.norm import StoredNorm
from ..ops.targets import link_of
from .plan import PlanOperation
from .rules import form_of
from .weights import fitted

_RESIDUAL = "sparse.with_features", "sparse.binary", "sparse.decompose"
_TAILS = (*_RESIDUAL, "activation"), ("activation",), ()


class Step(NamedTuple):
    op: PlanOperation
    run: Callable[..., Any]


def _norm(features: mx.array, *operands: Any, eps: float, relu: bool) -> Any:
    """The operands are the norm's four vectors, and then perhaps the rows and the residual."""
    scale, bias, mean, var, *sides = operands
    norm = StoredNorm(scale, bias, mean, var, eps)
    if not sides:
        return norm(features, None, relu)
    y = norm(sides[0].replace(feats=features), sides[1], relu)
    return y, y.feats


def _rows_alone(x: SparseTensor, *operands: Any, form: Form, targeted: bool) -> SparseTensor:
    """A fused convolution's result, for the later ops that take only its rows."""
    targets = operands[:targeted]
    out = link_of(x, form, *targets).out
    return x.moved_to(out, mx.zeros((len(out), 0), x.dtype), *targets)


def _block(*operands: Any, conv: PlanOperation, form: Form, eps: float, relu: bool) -> Any:
    given = conv.by_operand(operands[: len(conv.operands)])
    scale, bias, mean, var, *sides = operands[len(conv.operands) :]
    x, norm = given["input"], StoredNorm(scale, bias, mean, var, eps)
    weight = fitted(given["weight"], x.channels, form.spec.size)
    operator = Operator(conv.name, form, weight, given.get("bias"))
    if sides and sides[0].coordinates is not link_of(x, form, given.get("target")).out:
        return _norm(operator(x, given.get("target")).feats, *norm[:4], *sides, eps=eps, relu=relu)
    y = convolve_and_normalize(
        x, operator, given.get("target"), norm, sides[1] if sides else None, relu
    )
    return (y, y.feats) if sides else y.feats


def _link(op: PlanOperation) -> str:
    return op.results[op.definition.name == "sparse.decompose"]


def _is_chain(chain: Sequence[PlanOperation], readers: Counter[str]) -> bool:
    """Whether each op feeds the next, in one type, and nothing else reads what lies between."""
    links = list(map(_link, chain))
    private = all(readers[label] == (label in links) for op in chain[:-1] for label in op.results)
    connected = all(link in op.operands[:2] for link, op in zip(links, chain[1:]))
    return (
        private
        and connected
        and len({t.dtype for op in chain for t in op.result_types} - {"i32"}) == 1
    )


def _with_tail(chain: Sequence[PlanOperation], borrowed: set[str]) -> PlanOperation | None:
    """A norm and the ops after it as one op, if they are a ReLU or a residual and a ReLU."""
    norm, *middle = chain
    if not middle:
        return norm
    last = middle.pop()
    if last.attrs["kind"] != "relu":
        return None
    if not middle:
        return replace(norm, results=last.results)
    wrap, add, _ = middle
    how = tuple(map(add.attrs.get, ("op", "join", "lhs_fill", "rhs_fill")))
    if wrap.results[0] in borrowed or (add.operands[0], how) != (
        wrap.results[0],
        ("add", "outer", 0, 0),
    ):
        return None
    return replace(
        norm,
        operands=(*norm.operands, wrap.operands[0], add.operands[1]),
        results=(*add.results, *last.results),
        result_types=(*add.result_types, *last.result_types),
    )


def fuse(
    steps: Sequence[Step], returns: Sequence[str], replaced: set[str], convention: str
) -> list[Step]:
    """Only values that nothing else reads are fused away, and no op whose lowering was replaced."""
    readers, borrowed = Counter(returns), set()
    for op, _ in steps:
        rows_only = "input" if op.definition.name == "sparse.with_features" else "target"
        operands = op.by_operand(op.operands)
        borrowed.add(operands.pop(rows_only, ""))
        readers.update(operands.values())

    def chain_at(first: int, names: Sequence[str]) -> list[PlanOperation]:
        chain = [op for op, _ in steps[first : first + len(names)]]
        matches = [op.definition.name for op in chain] == list(names) and not replaced & {*names}
        return chain if matches and _is_chain(chain, readers) else []

    def convolution_before(norm: PlanOperation) -> tuple[PlanOperation, PlanOperation, Form] | None:
        """The convolution whose features the norm alone reads, and the op that takes them out."""
        parts = makers.get(norm.operands[0])
        if parts is None or parts.definition.name != "sparse.decompose":
            return None
        conv = makers.get(parts.operands[0])
        if conv is None or replaced & {conv.definition.name, parts.definition.name}:
            return None
        form = form_of(conv, convention)
        return (conv, parts, form) if form and _is_chain([conv, parts, norm], readers) else None

    makers = {label: op for op, _ in steps for label in op.results}
    result: dict[tuple[str, ...], Step] = {}  # by their results, in order
    i = 0
    while i < len(steps):
        chains = filter(None, (chain_at(i, ("batch_norm", *tail)) for tail in _TAILS))
        found = ((len(c), whole) for c in chains if (whole := _with_tail(c, borrowed)))
        step, (length, fused) = steps[i], next(found, (1, None))
        if fused:
            options: dict[str, Any] = {"eps": fused.attrs["eps"], "relu": length > 1}
            if before := convolution_before(step.op):
                conv, parts, form = before
                rows = partial(
                    _rows_alone, form=form, targeted="target" in conv.by_operand(conv.operands)
                )
                result[conv.results] = Step(conv, rows)
                del result[parts.results]
                fused = replace(fused, operands=(*conv.operands, *fused.operands[1:]))
                step = Step(fused, partial(_block, conv=conv, form=form, **options))
            else:
                step = Step(fused, partial(_norm, **options))
        result[step.op.results] = step
        i += length
    return list(result.values())
