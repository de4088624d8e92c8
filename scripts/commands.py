"""The reference page of the commands, from their parser."""

import argparse
import inspect
from collections.abc import Iterator

from mlx_lattice.cli.descriptions import ENVIRONMENT
from mlx_lattice.cli.parser import build_parser


def _table(heading: str, rows: dict[str, str]) -> str:
    cells = ((f"`{name}`".replace("|", r"\|"), text) for name, text in rows.items())
    return "\n".join(
        [f"| {heading} | meaning |", "|---|---|", *(f"| {a} | {b} |" for a, b in cells)]
    )


def _usage(action: argparse.Action) -> str:
    choices = "|".join(map(str, action.choices or ()))
    value = "" if action.nargs == 0 else str(action.metavar or choices or action.dest.upper())
    more = "..." if action.nargs in ("*", "+") else ""
    return " ".join(filter(None, (", ".join(action.option_strings), value, more)))


def _sections(parser: argparse.ArgumentParser) -> Iterator[str]:
    actions = parser._actions  # noqa: SLF001
    groups = [action.choices for action in actions if isinstance(action.choices, dict)]
    for command in (command for group in groups for command in group.values()):
        yield from _sections(command)
    if not groups:
        yield f"## `{parser.prog}`"
        yield inspect.cleandoc(parser.description or "")
        yield _table(
            "argument", {_usage(a): (a.help or "") % vars(a) for a in actions if a.dest != "help"}
        )


def commands_page() -> str:
    parts = [
        "# Commands",
        "A mistake gives one line on the standard error, and exit status 1, or 2 for a flag.",
        *_sections(build_parser()),
        "## Environment variables",
        _table("variable", ENVIRONMENT),
    ]
    return "\n\n".join(parts) + "\n"
