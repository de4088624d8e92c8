"""The ``mlx-lattice`` command."""

import argparse
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import __version__
from . import artifacts, doctor, files, measure, scans, train

__all__ = ["main"]

# MLX reports whatever goes wrong on a GPU as a RuntimeError.
_EXPECTED = ValueError, OSError, ImportError, MemoryError, FloatingPointError, RuntimeError
_OVERLOADED = re.compile(r"malloc|memory|timeout|interactivity|resource limit", re.IGNORECASE)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _say(kind: str, message: Any) -> None:
    print(f"mlx-lattice: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


def _run(argv: Sequence[str] | None) -> int:
    parser = _Parser(
        prog="mlx-lattice", description="Train on point clouds, label them and run artifacts."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (train, scans, files, artifacts, doctor, measure):
        module.register(commands)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a field's name may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = parser.parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            return int(arguments.run(arguments) or 0)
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
    try:
        return _run(argv)
    except KeyboardInterrupt as interrupt:
        _say("interrupted", str(interrupt) or "nothing was changed since the last save")
        return 130
    except BrokenPipeError:
        # The reader has seen enough. What is still buffered must go somewhere.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141
    except _EXPECTED as error:
        _say("error", _explained(error))
        return 1
