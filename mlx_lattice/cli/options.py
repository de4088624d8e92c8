"""Pieces of argument parsing that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..defaults import READING


def listed[T](item: Callable[[str], T]) -> Callable[[str], tuple[T, ...]]:
    def comma_separated_list(text: str) -> tuple[T, ...]:
        return tuple(item(part.strip()) for part in text.split(","))

    comma_separated_list.__name__ = (
        f"comma-separated {item.__name__}"  # argparse puts it in its complaint
    )
    return comma_separated_list


class OneLabel(argparse.Action):
    """argparse would silently keep the last of several."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{flag} takes one label; to leave out more, list the rest in --classes")
        setattr(namespace, self.dest, value)


def add_output(parser: argparse.ArgumentParser, metavar: str, help: str) -> None:
    parser.add_argument("-o", "--out", type=Path, required=True, metavar=metavar, help=help)
    parser.add_argument("--overwrite", action="store_true", help=f"replace {metavar} if it exists")


def check_output(arguments: argparse.Namespace) -> None:
    """Before the work, not after it."""
    out: Path = arguments.out
    if (out / "run.json").exists():
        raise FileExistsError(f"{out} holds a run; choose another --out")
    for path in [out, *([out.with_suffix(".label")] if out.suffix.lower() == ".bin" else [])]:
        if path.exists() and not arguments.overwrite:
            raise FileExistsError(f"{path} exists; pass --overwrite to replace it")
    out.parent.mkdir(parents=True, exist_ok=True)


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading, in place of a guess").add_argument
    add("--columns", metavar="N|x,y,z,...", help="of text, .bin or .npy: how many, or their names")
    add("--delimiter", metavar="CHARACTER", help="of text; also 'tab' and 'space'")
    add("--decimal", choices=(".", ","), metavar=".|,", help="the decimal mark of text")
    add("--encoding", metavar="NAME", help="of text, such as shift_jis")


def reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords for ``read_points`` that were given."""
    given = {name: getattr(arguments, name) for name in READING}
    return {name: value for name, value in given.items() if value is not None}


def add_units(add: Callable[..., Any]) -> None:
    add(
        "--units",
        metavar="UNIT",
        help="m, ft, us-ft, cm or mm, or as ft,m where z differs; default: the file's, or m",
    )


def add_class_options(add: Callable[..., Any], merging: bool = True) -> None:
    if merging:
        add("--map", dest="class_map", metavar="252=10,3=5", help="labels that count as others")
    add(
        "--class-names",
        metavar="2=ground,...",
        help="for tables and pictures; or one for each class",
    )
