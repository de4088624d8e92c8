"""The ``mlx-lattice`` command."""

import argparse
import importlib.util
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from .parser import build_parser

__all__ = ["main"]

# MLX reports whatever goes wrong on a GPU as a RuntimeError.
_EXPECTED = ValueError, OSError, ImportError, MemoryError, FloatingPointError, RuntimeError
_OVERLOADED = re.compile(r"malloc|memory|timeout|interactivity|resource limit", re.IGNORECASE)
# The library names an argument as `name` or `name=value`.
_ARGUMENT = re.compile(r"`(\w+)(?:='?([^`']*)'?)?`")


def _with_flags(message: str, arguments: argparse.Namespace) -> str:
    """The message, with the flags that stand for the arguments that it names."""
    actions = arguments.parser._actions if "parser" in arguments else ()  # noqa: SLF001
    flags = {action.dest: action.option_strings[-1] for action in actions if action.option_strings}

    def as_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in flags and value is None:
            return match[0]
        flag = flags.get(name, "--" + name.replace("_", "-"))
        return flag if value in (None, "True") else f"{flag} {value}"

    return _ARGUMENT.sub(as_flag, message)


def _say(kind: str, message: Any, arguments: argparse.Namespace) -> None:
    line = _with_flags(" ".join(str(message).split()), arguments)
    print(f"mlx-lattice: {kind}: {line}", file=sys.stderr)


def _import(file: Path) -> None:
    if not (file.is_file() and file.suffix == ".py"):
        raise FileNotFoundError(f"there is no Python file {file}")
    sys.path.insert(0, str(file.resolve().parent))
    spec = importlib.util.spec_from_file_location(file.stem, file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(file.stem, module)
    spec.loader.exec_module(module)


def _run(argv: Sequence[str] | None, arguments: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a field's name may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        vars(arguments).update(vars(build_parser().parse_args(argv)))
        if getattr(arguments, "imported", None):
            _import(arguments.imported)
        module, function = arguments.handler
        command = getattr(importlib.import_module(f".{module}", __name__), function)
        say_once = cache(partial(_say, "warning", arguments=arguments))
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say_once(str(message))
            return int(command(arguments) or 0)
    finally:
        if sys.stdout:
            sys.stdout.flush()  # so that a closed pipe shows here, and not as Python exits


def _explained(error: Exception) -> str:
    """The message, with advice where MLX says that the GPU had too much to do."""
    message = str(error) or "out of memory"
    if isinstance(error, RuntimeError) and _OVERLOADED.search(message):
        return (
            f"{message}. The GPU ran out of memory or time: use fewer or smaller crops or tiles, "
            "larger voxels, or half precision (see --help)"
        )
    return message


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A user's mistake is one line, not a traceback."""
    arguments = argparse.Namespace()
    try:
        return _run(argv, arguments)
    except KeyboardInterrupt as interrupt:
        _say("interrupted", str(interrupt) or "nothing was changed since the last save", arguments)
        return 130
    except BrokenPipeError:
        # The reader has seen enough. What is still buffered must go somewhere.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141
    except _EXPECTED as error:
        _say("error", _explained(error), arguments)
        return 1
