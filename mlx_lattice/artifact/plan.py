"""A verified graph, as plain records."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import mlx.core as mx
from lattice_contract import OpDef

DTYPES = {"f32": mx.float32, "f16": mx.float16, "i32": mx.int32, "i64": mx.int64, "i1": mx.bool_}
# A module attribute of our own, which other readers of the format pass over.
CONVENTION_ATTRIBUTE = "mlx_lattice.convention"


class ValueType(str):
    """A type's MLIR text, with its parts. ``kind`` is tensor, sparse_tensor or weight."""

    kind: str
    dtype: str
    shape: tuple[int | None, ...]
    family: str

    @classmethod
    def of(
        cls, text: str, kind: str, dtype: str, shape: tuple[int | None, ...] = (), family: str = ""
    ) -> Self:
        made = cls(text)
        made.kind, made.dtype, made.shape, made.family = kind, dtype, shape, family
        return made

    def admits(self, shape: tuple[int | None, ...]) -> bool:
        """Whether a shape could be this one; None is any size."""
        return len(shape) == len(self.shape) and all(
            None in pair or pair[0] == pair[1] for pair in zip(shape, self.shape)
        )


@dataclass(frozen=True)
class PlanArgument:
    """``name`` labels the value inside the plan, and ``abi_name`` is its public name.

    Args:
        name: Its label.
        abi_name: Its public name.
        type: Its type in the dialect.
        role: What it is for, such as a sparse tensor's coordinates.
    """

    name: str
    abi_name: str
    type: ValueType
    role: str


@dataclass(frozen=True)
class PlanOutput(PlanArgument):
    """A returned value, described like an argument.

    Args:
        name: Its label.
        abi_name: Its public name.
        type: Its type in the dialect.
        role: What it is for, such as a sparse tensor's coordinates.
    """


@dataclass(frozen=True)
class PlanOperation:
    """One op, such as ``'lattice.conv3d'``, with the labels and types of its values.

    Args:
        name: With its dialect's prefix.
        definition: The op's entry in the dialect's schema.
        operands: The labels of its inputs.
        results: The labels of its outputs.
        attrs: Its attributes, by name.
        operand_types: In the order of ``operands``.
        result_types: In the order of ``results``.
        line: Where it stands in the graph's text.
    """

    name: str
    definition: OpDef
    operands: tuple[str, ...]
    results: tuple[str, ...]
    attrs: Mapping[str, Any]
    operand_types: tuple[ValueType, ...]
    result_types: tuple[ValueType, ...]
    line: int = field(default=0, compare=False)

    def by_operand[T](self, values: tuple[T, ...] | list[T]) -> dict[str, T]:
        """One value per operand, under the operand's name in the contract."""
        return dict(zip((o.name for o in self.definition.operands if o.kind == "ssa"), values))


@dataclass(frozen=True)
class RuntimePlan:
    """The verified graph. ``returns`` holds the labels of its results.

    ``convention`` is the reading that the graph says it was written for, if it says.

    Args:
        ir_version: Of the format.
        schema_digest: Names the dialect's schema.
        weight_file: The weights' name in the bundle.
        name: The graph's function.
        args: The inputs.
        ops: In the order in which they run.
        returns: The labels of the results.
        outputs: Their descriptions.
        convention: ``'lattice'``, ``'torch'`` or None.
    """

    ir_version: int
    schema_digest: str
    weight_file: str
    name: str
    args: tuple[PlanArgument, ...]
    ops: tuple[PlanOperation, ...]
    returns: tuple[str, ...]
    outputs: tuple[PlanOutput, ...]
    convention: str | None = None


def require(holds: object, cause: str) -> None:
    if not holds:
        raise ValueError(cause)


@contextmanager
def located(line: int, op: str) -> Iterator[None]:
    """Put the line and the op on a complaint."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"graph.mlir line {line}, {op}: {error}") from error
