"""Prints docs/reference.md, from the signatures and docstrings of the public names."""

import importlib
import inspect
from collections.abc import Iterator
from enum import EnumType
from typing import Any

MODULES = (
    "",
    ".transforms",
    ".core",
    ".extend",
    ".ops",
    ".nn",
    ".models",
    ".events",
    ".artifact",
    ".artifact.lowering",
    ".io",
    ".training",
    ".interop",
    ".validation",
)


def signature(name: str, value: Any) -> str:
    try:
        own = inspect.signature(value)
    except (TypeError, ValueError):
        return name
    parameters = [
        p.replace(annotation=p.empty) for p in own.parameters.values() if p.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def described(value: Any) -> str:
    return (inspect.getdoc(value) or "").replace("``", "`")


def members(owner: type) -> Iterator[str]:
    for name in dir(owner):
        home = next((base for base in owner.__mro__ if name in vars(base)), None)
        if name.startswith("_") or home is None or not home.__module__.startswith("mlx_lattice"):
            continue
        member = getattr(owner, name)
        if inspect.isroutine(member) or isinstance(member, property):
            text = " ".join(described(member).split())
            yield f"- `{signature(name, member)}`{': ' if text else ''}{text}"


def lines() -> Iterator[str]:
    yield "# API reference\n"
    yield "Generated from the docstrings by `make reference`. Bad arguments raise `ValueError`."
    seen: list[Any] = []
    for path in MODULES:
        module = importlib.import_module(f"mlx_lattice{path}")
        yield f"\n## `{module.__name__}`\n\n{described(module)}"
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if not callable(value) or any(value is earlier for earlier in seen):
                continue
            seen.append(value)
            call = name if isinstance(value, EnumType) else signature(name, value)
            yield f"\n### `{name}`\n\n`{call}`\n\n{described(value)}"
            if isinstance(value, EnumType):
                yield "\n" + ", ".join(f"`{member}`" for member in value.__members__)
            if inspect.isclass(value) and (listed := list(members(value))):
                yield "\n" + "\n".join(listed)


if __name__ == "__main__":
    print("\n".join(lines()))
