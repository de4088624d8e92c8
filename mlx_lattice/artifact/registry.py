"""How a function is registered as the meaning of a dialect op."""

import inspect
from collections.abc import Callable
from typing import Any

from lattice_contract import LATTICE_DIALECT, OpDef

type OpHandle = str | OpDef | Callable[..., Any]

CONTEXT = ("convention", "weights")
"""Keywords that an adapter may ask for besides the op's attributes."""

_adapters: dict[str, Callable[..., Any]] = {}


def _resolve(op: OpHandle) -> OpDef:
    try:
        return LATTICE_DIALECT.resolve_op(op)
    except (AttributeError, TypeError):
        raise ValueError(
            f"{op!r} is not a lattice op, nor a function marked with lattice_lowering"
        ) from None


def lowerings() -> dict[str, Callable[..., Any]]:
    """The adapter of each op, by its name in the contract."""
    return dict(_adapters)


def lattice_lowering[F: Callable[..., Any]](*, op: OpHandle) -> Callable[[F], F]:
    """Mark a public function as the implementation of a dialect op (a declaration or a name)."""
    definition = _resolve(op)

    def mark(function: F) -> F:
        needed = [o.name for o in definition.operands if o.kind == "ssa" and not o.optional]
        parameters = inspect.signature(function).parameters.values()
        if len(parameters) < len(needed) and not any(
            p.kind is p.VAR_POSITIONAL for p in parameters
        ):
            raise ValueError(
                f"{function.__name__} cannot take the operands of {definition.name}: "
                f"{', '.join(needed)}"
            )
        vars(function)["__lattice_op__"] = definition
        return function

    return mark


def _check_adapter(adapter: Callable[..., Any], definition: OpDef) -> None:
    signature = inspect.signature(adapter)
    operands = [operand for operand in definition.operands if operand.kind == "ssa"]
    keywords = {attribute.name for attribute in definition.attributes} | {*CONTEXT} & {
        *signature.parameters
    }
    try:
        for given in (operands, [operand for operand in operands if not operand.optional]):
            signature.bind(*given, **dict.fromkeys(keywords))
    except TypeError as error:
        listed = ", ".join(f"{o.name}=None" if o.optional else o.name for o in operands)
        raise ValueError(
            f"the signature of {adapter.__name__} does not fit lattice.{definition.name}, "
            f"which is called as ({listed}, *, "
            f"{', '.join(a.name for a in definition.attributes)}): {error}"
        ) from None


def artifact_lowering[F: Callable[..., Any]](*, op: OpHandle) -> Callable[[F], F]:
    """Register the adapter of a dialect op, in place of any earlier one, for programs loaded later.

    ``op`` is the contract's declaration, its name, or a function marked with ``lattice_lowering``.
    The adapter takes the operands by position and the attributes by keyword, and may also ask for
    ``convention`` and ``weights``.
    """
    definition = _resolve(op)

    def register(adapter: F) -> F:
        _check_adapter(adapter, definition)
        _adapters[definition.name] = adapter
        return adapter

    return register
