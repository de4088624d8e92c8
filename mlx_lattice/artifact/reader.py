"""From graph text to a verified plan: the module's rules, its types and its attributes."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import lattice_contract as contract
import numpy as np
from lattice_contract import LATTICE_DIALECT, OpDef, Packing
from xdsl.dialects import builtin, func
from xdsl.ir import Operation, SSAValue

from ..core.types import choice
from ..core.window import CONVENTIONS
from .dialect import Parameters, parse, text_of
from .plan import (
    CONVENTION_ATTRIBUTE,
    DTYPES,
    PlanArgument,
    PlanOperation,
    PlanOutput,
    RuntimePlan,
    ValueType,
    located,
    require,
)
from .rules import check_operation, check_roles

_WORDS = {attribute.mnemonic: attribute.values for attribute in LATTICE_DIALECT.attrs.values()}


def _type(declared: Any) -> ValueType:
    if isinstance(declared, builtin.TensorType):
        dtype = str(declared.element_type)
        require(dtype in DTYPES, f"tensors of {dtype[:40]} are not supported")
        shape = tuple(size if size >= 0 else None for size in declared.get_shape())
        return ValueType.of(str(declared), "tensor", dtype, shape)
    require(
        isinstance(declared, Parameters), f"{declared.name} is not a tensor, sparse or weight type"
    )
    kind, (*described, (_, dtype)) = declared.name.partition(".")[2], declared.data or ((None, ""),)
    packed = kind == "weight" and dtype in ("i4", "i8")
    require(packed or dtype in ("f16", "f32"), f"the dtype of {declared} must be f16 or f32")
    if kind == "weight":
        require(len(described) == 1, f"{declared} must name a family and a dtype")
        return ValueType.of(str(declared), kind, dtype, family=described[0][1])
    expected = contract.SparseTensorType(dtype).mlir()
    require(str(declared) == expected, f"a sparse type must be {expected}, got {declared}")
    return ValueType.of(expected, kind, dtype)


def _packing(fields: Any) -> Packing:
    (_, kind), *rest = fields
    keys = [key for key, _ in rest]
    require(
        keys == ["group_size", "scale_dtype", "mode"] or (kind == "dense" and not keys),
        f"packing {kind} needs group_size, scale_dtype and mode",
    )
    return Packing(kind, **dict(rest))


def _attribute(name: str, kind: str, value: Any) -> Any:
    if kind == "str":
        return text_of(value, name)
    if kind == "i64":
        require(
            isinstance(value, builtin.IntegerAttr) and value.type == builtin.i64,
            f"{name} must be an i64",
        )
        return value.value.data
    if kind == "f32":
        require(
            isinstance(value, builtin.FloatAttr) and value.type == builtin.f32,
            f"{name} must be a float with ': f32'",
        )
        with np.errstate(over="ignore"):
            return float(np.float32(value.value.data))
    if kind.endswith("_triple"):
        element = kind.partition("_")[0]
        require(
            isinstance(value, builtin.DenseArrayBase) and str(value.elt_type) == element,
            f"{name} must be an array<{element}>",
        )
        require(len(value) == 3, f"{name} must have three entries, got {len(value)}")
        return tuple(value.get_values())
    require(
        isinstance(value, Parameters) and value.name == f"lattice.{kind}" and value.data,
        f"{name} must be a #lattice.{kind}",
    )
    word = value.data[0][1]
    require(
        word in _WORDS[kind] and (kind == "packing" or value.data == ((None, word),)),
        f"{name} must be one of {', '.join(_WORDS[kind])}, got {value}",
    )
    return _packing(value.data) if kind == "packing" else word


def _attributes(definition: OpDef, given: Mapping[str, Any]) -> Mapping[str, Any]:
    declared = {attribute.name: attribute for attribute in definition.attributes}
    for name in given:
        require(name in declared, f"it does not take the attribute {name!r}")
    for name, attribute in declared.items():
        require(name in given or not attribute.required, f"the attribute {name!r} is missing")
    return MappingProxyType(
        {name: _attribute(name, declared[name].kind, value) for name, value in given.items()}
    )


def _strings(module: builtin.ModuleOp, name: str, count: int) -> list[str]:
    listed: Any = module.attributes.get(f"lattice.{name}")
    require(isinstance(listed, builtin.ArrayAttr), f"lattice.{name} is missing or is not a list")
    strings = [text_of(item, f"each of lattice.{name}") for item in listed]
    require(len(strings) == count, f"lattice.{name} must have {count} entries, got {len(strings)}")
    if name.endswith("names"):
        require(
            all(strings) and len(set(strings)) == count,
            f"lattice.{name} holds an empty or repeated name",
        )
    return strings


def _function(module: builtin.ModuleOp) -> func.FuncOp:
    expected = {
        "ir_version": ("i64", contract.CURRENT_DIALECT_VERSION),
        "schema_digest": ("str", contract.DIALECT_SCHEMA_DIGEST),
        "weight_file": ("str", contract.ARTIFACT_WEIGHT_FILE),
    }
    for name, (kind, value) in expected.items():
        require(f"lattice.{name}" in module.attributes, f"lattice.{name} is missing")
        found = _attribute(f"lattice.{name}", kind, module.attributes[f"lattice.{name}"])
        require(found == value, f"lattice.{name} must be {value!r}, got {str(found)[:80]!r}")
    ops: list[Any] = [
        op for region in module.regions for block in region.blocks for op in block.ops
    ]
    require(
        len(ops) == 1 and isinstance(ops[0], func.FuncOp),
        "it must hold exactly one func.func and nothing else",
    )
    function: func.FuncOp = ops[0]
    require(
        text_of(function.properties.get("sym_name"), "its name") == "forward",
        "its function must be named @forward",
    )
    require(
        len(function.regions) == 1 and len(function.body.blocks) == 1,
        "@forward must have a body of one block",
    )
    require(
        isinstance(function.properties.get("function_type"), builtin.FunctionType),
        "@forward has no signature",
    )
    require(len(function.function_type.outputs), "@forward must have a result")
    return function


class _Values:
    """Labels for the values defined so far."""

    def __init__(self) -> None:
        self.labels: dict[SSAValue, str] = {}

    def define(self, values: Any) -> tuple[tuple[str, ...], tuple[ValueType, ...]]:
        for value in values:
            self.labels[value] = f"v{len(self.labels)}"
        return self.use(values)

    def use(self, values: Any) -> tuple[tuple[str, ...], tuple[ValueType, ...]]:
        for value in values:
            require(value in self.labels, f"%{value.name_hint or '?'} is used before it is defined")
        return tuple(self.labels[v] for v in values), tuple(_type(v.type) for v in values)

    def operation(self, op: Operation, line: int) -> PlanOperation:
        require(
            op.name.startswith("lattice.") and not op.regions and not op.successors,
            "only lattice ops may stand before the return",
        )
        definition, given = LATTICE_DIALECT.resolve_op(op.name), {**op.attributes, **op.properties}
        for operand in definition.operands:
            if operand.kind == "symbol":
                text_of(given.pop(operand.name, None), operand.name)  # it has no meaning
        (operands, inputs), (results, outputs) = self.use(op.operands), self.define(op.results)
        planned = PlanOperation(
            op.name,
            definition,
            operands,
            results,
            _attributes(definition, given),
            inputs,
            outputs,
            line,
        )
        check_operation(planned)
        return planned


def read_plan(text: str) -> RuntimePlan:
    module, lines = parse(text)
    values = _Values()
    with located(lines.get(module, 1), "module"):
        function = _function(module)
        block, signature = function.body.block, function.function_type
        require(
            [v.type for v in block.args] == list(signature.inputs),
            "the arguments differ from the signature",
        )
        labels, types = values.define(block.args)
        names, roles = (
            _strings(module, f"input_{part}", len(labels)) for part in ("names", "roles")
        )
        args = tuple(map(PlanArgument, labels, names, types, roles))
        require(isinstance(block.last_op, func.ReturnOp), "@forward must end with a return")
    *body, last = block.ops
    ops = []
    for op in body:
        with located(lines[op], op.name):
            ops.append(values.operation(op, lines[op]))
    with located(lines[last], "return"):
        labels, types = values.use(last.operands)
        require(
            [v.type for v in last.operands] == list(signature.outputs),
            "the returned types differ from the signature",
        )
    with located(lines.get(module, 1), "module"):
        names, roles = (
            _strings(module, f"output_{part}", len(labels)) for part in ("names", "roles")
        )
        outputs = tuple(map(PlanOutput, labels, names, types, roles))
        check_roles(args, outputs)
        convention = None
        if (said := module.attributes.get(CONVENTION_ATTRIBUTE)) is not None:
            convention = choice(
                text_of(said, CONVENTION_ATTRIBUTE), CONVENTIONS, CONVENTION_ATTRIBUTE
            )
    header = (
        contract.CURRENT_DIALECT_VERSION,
        contract.DIALECT_SCHEMA_DIGEST,
        contract.ARTIFACT_WEIGHT_FILE,
    )
    return RuntimePlan(*header, "forward", args, tuple(ops), labels, outputs, convention)
