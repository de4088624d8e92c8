"""``python -m mlx_lattice.torch SCRIPT ARGS``"""

import argparse
import runpy
import sys
from pathlib import Path

from . import install, names


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m mlx_lattice.torch",
        description="Run a script that was written for CUDA's sparse libraries.",
    )
    parser.add_argument(
        "--cuda",
        choices=("cpu", "mps"),
        default="cpu",
        help="where CUDA's tensors go (default: cpu)",
    )
    parser.add_argument(
        "--replace",
        action="append",
        default=[],
        choices=names.PACKAGES,
        metavar="PACKAGE",
        help="stand in for this one although it is installed",
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="SCRIPT is a module's name"
    )
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if not given.is_module:
        if not Path(given.script).is_file():
            parser.error(f"there is no file {given.script}")
        sys.path[0 : 0 if sys.flags.safe_path else 1] = [str(Path(given.script).resolve().parent)]
    try:
        install(given.cuda, replace=given.replace)
    except (ImportError, ValueError) as error:
        parser.error(str(error))
    sys.argv = [given.script, *given.arguments]
    if given.is_module:
        runpy.run_module(given.script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(given.script, run_name="__main__")


if __name__ == "__main__":
    main()
