"""The lattice dialect for xDSL, generated from the contract's schema, and its parser."""

import functools
import re
from typing import Any

from lattice_contract import LATTICE_DIALECT
from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, BytesAttr, LocationAttr, ModuleOp, StringAttr, UnknownLoc
from xdsl.dialects.func import Func
from xdsl.ir import Data, Dialect, Operation, TypeAttribute
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError
from xdsl.utils.mlir_lexer import MLIRTokenKind

from .plan import require

MAX_NESTING = 32
_LARGEST_ALIAS = 2**20

type Fields = tuple[tuple[str | None, str | int], ...]


class Parameters(Data[Fields]):
    """``<word, key = value, ...>``, which is the form of every lattice type and attribute."""

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Fields:
        def word() -> str | int:
            for parse in (parser.parse_optional_identifier, parser.parse_optional_str_literal):
                if (found := parse()) is not None:
                    return found
            return parser.parse_integer(allow_boolean=False)

        def field() -> tuple[str | None, str | int]:
            first = word()
            return (str(first), word()) if parser.parse_optional_punctuation("=") else (None, first)

        return tuple(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, field))

    def print_parameter(self, printer: Printer) -> None:
        fields = (f"{key} = {value}" if key else str(value) for key, value in self.data)
        printer.print_string(f"<{', '.join(fields)}>")


def _parse_op(cls: Any, parser: Parser) -> Operation:
    """``@symbol {...} : result`` for a weight, else ``operands {...} : inputs -> results``."""
    start = parser.pos
    symbolic = any(o.kind == "symbol" for o in LATTICE_DIALECT.resolve_op(cls.name).operands)
    properties = {"sym_name": parser.parse_symbol_name()} if symbolic else {}
    operands = parser.parse_optional_undelimited_comma_separated_list(
        parser.parse_optional_unresolved_operand, parser.parse_unresolved_operand
    )
    attributes = parser.parse_optional_attr_dict()
    parser.parse_punctuation(":")

    def types() -> list[Any]:
        listed = parser.parse_optional_comma_separated_list(
            parser.Delimiter.PAREN, parser.parse_type
        )
        return [parser.parse_type()] if listed is None else listed

    inputs = [] if symbolic else types()
    if not symbolic:
        parser.parse_punctuation("->")
    resolved = parser.resolve_operands(operands or [], inputs, start)
    op: Operation = cls.create(
        operands=resolved, result_types=types(), attributes=attributes, properties=properties
    )
    return op


@functools.cache
def _dialect() -> Dialect:
    def generate(name: str, bases: tuple[type, ...], **members: Any) -> Any:
        return type(name, bases, {"name": f"{LATTICE_DIALECT.namespace}.{name}", **members})

    ops = [
        generate(
            op.name,
            (IRDLOperation,),
            parse=classmethod(_parse_op),
            ins=var_operand_def(),
            outs=var_result_def(),
        )
        for op in LATTICE_DIALECT.iter_ops()
    ]
    attributes = [
        generate(t.mnemonic, (Parameters, TypeAttribute)) for t in LATTICE_DIALECT.types.values()
    ]
    attributes += [generate(a.mnemonic, (Parameters,)) for a in LATTICE_DIALECT.attrs.values()]
    return Dialect(
        LATTICE_DIALECT.namespace,
        list(map(irdl_op_definition, ops)),
        list(map(irdl_attr_definition, attributes)),
    )


class _Parser(Parser):
    """Remembers where each op starts, and bounds what aliases expand to."""

    def __init__(self, context: Context, text: str) -> None:
        super().__init__(context, text)
        self.text = text
        self.lines: dict[Operation, int] = {}
        self._counted = (0, 1)
        self._alias_sizes: dict[str, int] = {}

    def parse_operation(self) -> Operation:
        position, line = self._counted
        self._counted = self.pos, line + self.text.count("\n", position, self.pos)
        line = self._counted[1]
        op = super().parse_operation()
        self.lines[op] = line
        return op

    def _parse_location(self) -> LocationAttr:
        """MLIR prints the aliases of locations after their uses. They mean nothing here."""
        if self._parse_optional_token(MLIRTokenKind.HASH_IDENT):
            return UnknownLoc()
        return super()._parse_location()

    def _parse_alias_def(self) -> None:
        start = self.pos
        super()._parse_alias_def()  # type: ignore[no-untyped-call]
        name, *used = re.findall(r"[#!][\w.$-]+", self.text[start : self.pos])
        self._alias_sizes[name] = (
            self.pos - start + sum(self._alias_sizes.get(other, 0) for other in used)
        )
        if self._alias_sizes[name] > _LARGEST_ALIAS:
            self.raise_error(
                f"alias {name} expands to more than {_LARGEST_ALIAS} characters", start
            )


def _refuse_bombs(text: str) -> None:
    """Short texts on which the parser would spend unbounded time or memory."""
    depth = 0
    skipped = r'"(?:[^"\\\n\v\f]|\\["nt\\]|\\[0-9A-Fa-f]{2})*+"|//.*|->'
    brackets = r"[(\[{<)\]}>]"
    huge = r"\bdense\w*\s*<|(?<![\w%@.$-])[su]?i\d{4}|xi\d{4}|\d{400}|\b(?:\d+x){32}"
    for token in re.finditer(f'{skipped}|{brackets}|{huge}|"', text):
        word = token[0]
        depth += (word in "([{<") - (word in ")]}>" and depth > 0)
        if word == '"':  # xDSL's lexer takes exponential time to give up on one
            cause = "a string is truncated or holds a bad escape"
        elif word[0].isalnum():
            cause = f"{word[:12]!r} is not supported"
        elif depth > MAX_NESTING:
            cause = f"brackets nest deeper than {MAX_NESTING}"
        else:
            continue
        line = text.count("\n", 0, token.start()) + 1
        raise ValueError(f"graph.mlir line {line}: {cause}")


def parse(text: str) -> tuple[ModuleOp, dict[Operation, int]]:
    """The module, and the line of each op."""
    _refuse_bombs(text)
    context = Context()
    for dialect in (Builtin, Func, _dialect()):
        context.load_dialect(dialect)
    parser = None
    try:
        parser = _Parser(context, text)
        return parser.parse_module(), parser.lines
    except Exception as error:  # xDSL reports bad text in many kinds
        position = (
            error.span.start if isinstance(error, ParseError) else parser.pos if parser else 0
        )
        cause = error.msg if isinstance(error, ParseError) else f"{type(error).__name__}: {error}"
        line = text.count("\n", 0, position) + 1
        op = re.search(r"= (lattice\.[\w.]+)", text.split("\n")[line - 1])
        where = f"graph.mlir line {line}{f', {op[1]}' if op else ''}"
        ended = "the text ends too soon: " if position >= len(text.rstrip()) else ""
        raise ValueError(f"{where}: {ended}{' '.join(cause.split())[:300]}") from None


def text_of(attribute: Any, name: str) -> str:
    if isinstance(attribute, BytesAttr):  # how xDSL reads escaped UTF-8
        return attribute.data.decode()
    require(isinstance(attribute, StringAttr), f"{name} must be a string")
    return str(attribute.data)
