"""Prints requirements from pyproject.toml, as they apply on Linux, one to a line.

usage: requirements.py build | lowest
"""

import re
import sys
import tomllib
from pathlib import Path


def main() -> None:
    settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    project = settings["project"]
    extras = project["optional-dependencies"]
    running = [
        *project["dependencies"],
        *(line for name in extras.keys() - {"dev"} for line in extras[name]),
    ]
    wanted = {
        "build": settings["build-system"]["requires"],
        "lowest": [re.sub(r">=([\d.]+)[^;]*", r"==\1", line) for line in running],
    }[sys.argv[1]]
    print(*(line.partition(";")[0] for line in wanted if "!= 'linux'" not in line), sep="\n")


if __name__ == "__main__":
    main()
