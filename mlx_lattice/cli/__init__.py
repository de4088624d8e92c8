"""The ``mlx-lattice`` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import __version__
from . import artifacts, doctor, measure, scans, train

__all__ = ["main"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _say(kind: str, message: Any) -> None:
    print(f"mlx-lattice: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A user's mistake is one line, not a traceback."""
    parser = _Parser(
        prog="mlx-lattice", description="Train on point clouds, label them and run artifacts."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (train, scans, artifacts, doctor, measure):
        module.register(commands)
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            return int(arguments.run(arguments) or 0)
    except KeyboardInterrupt as interrupt:
        _say("interrupted", str(interrupt) or "nothing was changed since the last save")
        return 130
    except (ValueError, OSError, ImportError, MemoryError, FloatingPointError) as error:
        _say("error", str(error) or "out of memory")
        return 1
