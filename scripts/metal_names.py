"""Checks the names in ``metal/`` against the preamble that MLX puts before every custom kernel.

usage: metal_names.py LIBMLX_DYLIB
"""

import re
import sys
from pathlib import Path

SOURCES = Path(__file__).parents[1] / "metal"
_START = b"// Auto generated source for mlx/backend/metal/kernels/utils.h"
_MACRO = re.compile(r"^\s*#\s*define\s+(\w+)", re.MULTILINE)
_DECLARED = re.compile(
    r"\b(?:struct|class|enum|namespace|using)\s+(?!namespace\b)(\w+)|\b(\w+)\s*(?:\(\)|=|\[\]|;)"
)
_NOT_NAMES = {"operator", "metal", "const", "static_assert", "__attribute__", "decltype"}


def preamble(library: Path) -> str:
    """The text, which the library holds as one C string."""
    data = library.read_bytes()
    start = data.index(_START)
    return data[start : data.index(b"\0", start)].decode()


def _code(text: str) -> str:
    return re.sub(r"//.*|/\*(?s:.*?)\*/", "", text).replace("\\\n", " ")


def global_names(text: str) -> set[str]:
    """The macros, and whatever is declared outside all braces."""
    code = _code(text)
    macros = set(_MACRO.findall(code))
    code = re.sub(r"^\s*#.*", "", code, flags=re.MULTILINE)
    for innermost, emptied in ((r"\{[^{}]*\}", " @;"), (r"\([^()]*\)", "`"), (r"<[^<>;]*>", " @")):
        count = 1
        while count:
            code, count = re.subn(innermost, emptied, code)
    code = re.sub(r"=[^;]*;", "=", code).replace("`", "()")
    return macros | {kind or other for kind, other in _DECLARED.findall(code)} - _NOT_NAMES


def clashes(theirs: str, ours: str) -> set[str]:
    """Names that both declare, and names of ours that one of their macros would replace."""
    replaced = set(_MACRO.findall(_code(theirs))) & set(re.findall(r"\w+", _code(ours)))
    return global_names(theirs) & global_names(ours) | replaced


def main() -> int:
    theirs = preamble(Path(sys.argv[1]))
    headers = "\n".join(path.read_text() for path in sorted(SOURCES.glob("*.h")))
    bodies = "".join(f"{{{path.read_text()}\n}}" for path in sorted(SOURCES.glob("*.metal")))
    if found := clashes(theirs, headers + bodies):
        print("MLX's preamble also declares", ", ".join(sorted(found)))
        return 1
    counts = len(global_names(headers)), len(global_names(theirs))
    print("none of our {} global Metal names is among the preamble's {}".format(*counts))
    return 0


if __name__ == "__main__":
    sys.exit(main())
