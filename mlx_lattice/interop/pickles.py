"""Reads a pickle as plain data. Nothing that it names is imported or called.

Python's own unpickler is not used even with its classes restricted: a small file can make it
allocate gigabytes for its memo, or overflow the stack while it hashes a key.
"""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import batched
from typing import Any


@dataclass(frozen=True, repr=False)
class Name:
    """A class or function, by its dotted name."""

    dotted: str


@dataclass(eq=False, repr=False)
class Call:
    """An object that would have been made by a call, and what was then put into it."""

    function: Any
    arguments: tuple[Any, ...]
    items: dict[str, Any] = field(default_factory=dict)
    state: Any = None

    @property
    def name(self) -> str:
        return self.function.dotted if isinstance(self.function, Name) else ""


_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BYTEARRAY8"),
}


def _set_items(target: Any, flat: list[Any]) -> None:
    """Keys become strings, and an entry whose key is not a string or a small int is left out."""
    items = target.items if isinstance(target, Call) else target
    if not isinstance(items, dict):
        raise ValueError("it sets an item of something that has none")
    for key, value in batched(flat, 2):
        if isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**63):
            items[str(key)] = value


def _call(function: Any, arguments: Any) -> Call:
    call = Call(function, tuple(arguments) if isinstance(arguments, list) else arguments)
    if not isinstance(call.arguments, tuple):
        raise ValueError("it makes a call without a tuple of arguments")
    return call


class _Machine:
    def __init__(self, persistent: Callable[[Any], Any]) -> None:
        self.persistent = persistent
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def take(self, count: int | None = None) -> list[Any]:
        """The top of the stack: so many values, or those since the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError
        taken, self.stack[start:] = self.stack[start:], []
        return taken

    def step(self, op: str, argument: Any) -> None:
        stack, take = self.stack, self.take
        match op:
            case _ if op in _LITERALS or op in _CONSTANTS:
                stack.append(_CONSTANTS.get(op, argument))
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument % 2**32] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "MARK":
                self.marks.append(len(stack))
            case "POP" | "POP_MARK":
                take(1 if op == "POP" else None)
            case "DUP":
                stack.append(stack[-1])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(take(int(op[5:]) if op[5:] else None)))
            case "EMPTY_LIST" | "EMPTY_SET" | "LIST" | "FROZENSET":
                stack.append([] if "EMPTY" in op else take())
            case "APPEND" | "APPENDS" | "ADDITEMS":
                added = take(1 if op == "APPEND" else None)
                if isinstance(stack[-1], list):
                    stack[-1].extend(added)
            case "EMPTY_DICT" | "DICT" | "SETITEM" | "SETITEMS":
                flat = take({"EMPTY_DICT": 0, "SETITEM": 2}.get(op))
                stack.extend([{}] if "DICT" in op else [])
                _set_items(stack[-1], flat)
            case "GLOBAL":
                stack.append(Name(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Name(".".join(part[:200] for part in take(2))))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments = take(3 if op == "NEWOBJ_EX" else 2)[:2]
                stack.append(_call(function, arguments if isinstance(arguments, tuple) else None))
            case "INST" | "OBJ":
                stack.append(_call(None, take()))
            case "BUILD":
                (state,) = take(1)
                if isinstance(stack[-1], Call):
                    stack[-1].state = state
            case "BINPERSID":
                stack.append(self.persistent(stack.pop()))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"it uses the pickle instruction {op}")


def read_pickle(stream: Any, persistent: Callable[[Any], Any] = lambda _: None) -> Any:
    """The next pickle of a stream that is in memory, so that no read can be larger than it.

    A set comes back as a list, a class or function as a ``Name``, and any other object as a
    ``Call``. ``persistent`` gives the value of a persistent id. Damage is a ValueError.
    """
    machine = _Machine(persistent)
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            machine.step(opcode.name, argument)
        return machine.stack[-1]
    except (LookupError, TypeError, OverflowError, DeprecationWarning):
        raise ValueError("its pickle is damaged") from None
