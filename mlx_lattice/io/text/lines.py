"""The lines of a text file, a block at a time."""

import re
from collections.abc import Iterator
from pathlib import Path

from ..encoding import open_text

_BLOCK = 2**21  # characters

_TIDY = {
    "\N{NO-BREAK SPACE}": " ",
    "\N{NARROW NO-BREAK SPACE}": " ",
    "\N{MINUS SIGN}": "-",
    "\ufeff": "",
    "\x1a": "",  # ends a DOS file
    "\x10": " ",  # a stray one separates two numbers in S3DIS
    "\f": "\n",
}

QUOTED = re.compile(r'(?:^|(?<=[,;\t| ]))"(?:[^"]|"")*"(?=[,;\t| ]|$)', re.MULTILINE)
"""A cell in quotes, whatever the delimiter."""


def blocks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Whole lines, each of which ends in a line feed."""
    with open_text(path, encoding) as file:
        while text := file.read(_BLOCK) + file.readline():
            for odd, plain in _TIDY.items():
                text = text.replace(odd, plain)
            yield text if text.endswith("\n") else text + "\n"
