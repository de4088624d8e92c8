"""Writes the reference into a folder, a page for each package. It fails on a missing description.

pdoc finds the public names and their members, and converts the docstrings.
"""

import argparse
import inspect
import re
import sys
from collections.abc import Iterator
from enum import EnumType
from functools import cached_property
from inspect import Signature
from pathlib import Path
from typing import Any

from pdoc import doc_ast, docstrings
from pdoc.doc import Class, Doc, Function, Module

import mlx_lattice

from .commands import commands_page

PACKAGES = [
    f"mlx_lattice{path}"
    for path in (
        "",
        ".ops",
        ".nn",
        ".models",
        ".transforms",
        ".extend",
        ".core",
        ".io",
        ".training",
        ".events",
        ".artifact",
        ".artifact.lowering",
        ".interop",
        ".validation",
        ".torch",
    )
]


def signature(value: Any) -> Signature | None:
    """Without types, which the descriptions give as shapes."""
    is_exception = isinstance(value, type) and issubclass(value, BaseException)
    if not callable(value) or isinstance(value, EnumType) or is_exception:
        return None
    given = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
    return Signature([p.replace(annotation=p.empty) for p in given if not p.name.startswith("_")])


def members(entry: Doc[Any]) -> Iterator[tuple[Doc[Any], Any]]:
    """A class's methods and properties, but for those that it has from another library."""
    for name, member in (entry.members if isinstance(entry, Class) else {}).items():
        value = inspect.getattr_static(entry.obj, name, None)
        listed = isinstance(member, Function) or isinstance(value, property | cached_property)
        if listed and not name.startswith("_") and member.taken_from[0].startswith("mlx_lattice"):
            member.docstring = inspect.getdoc(getattr(entry.obj, name)) or ""
            yield member, getattr(entry.obj, name)


def declared(package: Module, name: str) -> str:
    """The description of a constant or a type, which stands under its assignment."""
    modules = [m for path, m in sys.modules.copy().items() if path.startswith(package.fullname)]
    return "".join(doc_ast.walk_tree(m).var_docstrings.get(name, "") for m in modules)


def gaps(entry: Doc[Any], value: Any) -> Iterator[str]:
    """A function of one argument may speak of it in its summary."""
    if not entry.docstring or entry.docstring.startswith(f"{entry.name}("):
        yield f"{entry.fullname} has no description"
    elif (call := signature(value)) and len(call.parameters) > 1:
        for name in call.parameters:
            if not re.search(rf"(^ +|``)\*{{0,2}}{name}\b", entry.docstring, re.M):
                yield f"{entry.fullname} does not describe {name}"
    for member in members(entry):
        yield from gaps(*member)


def markdown(docstring: str) -> str:
    text = docstrings.google(docstring).replace("``", "`").replace(":**  ", ":** ")
    return re.sub(r"\n+#{6} (.*)", r"\n\n\1\n", text).strip()


def section(entry: Doc[Any], value: Any, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{entry.qualname}`"
    if (call := signature(value)) is not None:
        yield f"`{entry.name}{call}`"
    yield markdown(entry.docstring)
    if isinstance(value, EnumType):
        yield ", ".join(f"`{name}`" for name in value.__members__)
    if isinstance(entry, Class) and "__call__" in entry.members:
        own = markdown(inspect.cleandoc(value.__call__.__doc__ or ""))
        yield f"An instance is called with `{signature(value.__call__)}`. {own}".strip()
    for member in members(entry):
        yield from section(*member, level + 1)


def pages() -> tuple[dict[str, str], list[str]]:
    """The text of each file, and what lacks a description. A name stands on its first page."""
    found, missing, homes = {}, list[str](), dict[tuple[str, str], str]()
    index = [
        "# Reference",
        "Bad arguments raise `ValueError`, with what was expected and what came.",
    ]
    # pdoc reads a module's dict, which a lazy package has not filled.
    vars(mlx_lattice).update({name: getattr(mlx_lattice, name) for name in mlx_lattice.__all__})
    rows = ["| package | what it holds |", "|---|---|"]
    for package in map(Module.from_name, PACKAGES):
        page, elsewhere = f"{package.fullname}.md", []
        parts = [f"# `{package.fullname}`", package.docstring.replace("``", "`")]
        rows.append(f"| [`{package.fullname}`]({page}) | {parts[1].splitlines()[0]} |")
        for name, entry in sorted(package.members.items(), key=lambda item: item[0].lower()):
            if isinstance(entry, Module) or name.startswith("_"):
                continue
            if (home := homes.setdefault((entry.taken_from[0], name), page)) != page:
                elsewhere.append(f"[`{name}`]({home}#{name.lower()})")
            else:
                entry.docstring = entry.docstring or declared(package, name)
                parts += section(entry, getattr(package.obj, name), 2)
                missing += gaps(entry, getattr(package.obj, name))
        if elsewhere:
            parts.insert(2, f"Also here: {', '.join(elsewhere)}.")
        found[page] = "\n\n".join(parts) + "\n"
    found["commands.md"] = commands_page()
    index.append("[Commands](commands.md) has every command, flag and environment variable.")
    found["README.md"] = "\n\n".join([*index, "\n".join(rows)]) + "\n"
    return found, missing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, (found, missing) = parser.parse_args().folder, pages()
    for name, text in found.items():
        (folder / name).write_text(text, "utf-8")
    sys.exit("\n".join(missing) or None)


if __name__ == "__main__":
    main()
