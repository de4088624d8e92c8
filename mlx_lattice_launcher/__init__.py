"""Starts the ``mlx-lattice`` command.

It stands outside ``mlx_lattice`` so that it runs before that package's slow import.
"""

import signal
import sys


def main() -> int:
    # Nothing is open yet, so Ctrl-C may simply end the process.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        from mlx_lattice import cli
    except (ImportError, ValueError) as error:
        print(f"mlx-lattice: error: {error}", file=sys.stderr)
        return 1
    signal.signal(signal.SIGINT, handler)
    return cli.main()
