"""The text at the start of a PLY file."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

NAMES = {
    "i1": "char",
    "u1": "uchar",
    "i2": "short",
    "u2": "ushort",
    "i4": "int",
    "u4": "uint",
    "f4": "float",
    "f8": "double",
}
_TYPES = {name: code for code, name in NAMES.items()} | {
    np.dtype(code).name: code for code in [*NAMES, "i8", "u8", "f2"]
}
_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}


class Header(NamedTuple):
    """A file's comment lines."""

    comments: tuple[str, ...] = ()


class Property(NamedTuple):
    """A list also has the type of its ``length``."""

    name: str
    type: str
    length: str | None = None


@dataclass
class Element:
    name: str
    count: int
    properties: list[Property] = field(default_factory=list)


def header_end(data: bytes) -> int:
    # The header's own line end decides where binary data starts: it may well begin with \n.
    start = re.match(rb"(?i)(?:\xef\xbb\xbf)?\s*ply[ \t]*(\r\n|\r|\n)", data)
    ending = start and (rb"\r" if start[1] == b"\r" else rb"\r?\n")
    end = ending and re.search(rb"(?i)[\r\n][ \t]*end_header[ \t]*(?:" + ending + rb"|\Z)", data)
    if not end:
        raise ValueError("it is truncated, or has no PLY header from 'ply' to 'end_header'")
    return end.end()


def parse_header(text: str) -> tuple[str, list[Element], Header]:
    """The byte order, which is empty for ASCII, the elements, and what a copy should know."""
    order, elements, comments = None, [], []
    for line in text.splitlines():
        match [word.lower() for word in line.split()]:
            case ["format", name, _] if name in _ORDERS:
                order = _ORDERS[name]
            case ["element", name, count] if count.isdecimal():
                elements.append(Element(name, int(count)))
            case ["property", kind, first, *more] if elements and kind in _TYPES:
                elements[-1].properties.append(Property(" ".join([first, *more]), _TYPES[kind]))
            case ["property", "list", length, kind, name, *_] if (
                elements and kind in _TYPES and _TYPES.get(length, "f")[0] != "f"
            ):
                elements[-1].properties.append(Property(name, _TYPES[kind], _TYPES[length]))
            case ["format" | "element" | "property", *_]:
                raise ValueError(f"its header line {line.strip()!r} is not valid PLY")
            case ["comment" | "obj_info", *_]:
                comments.append(line.strip())
    if order is None:
        raise ValueError("its header has no format line")
    return order, elements, Header(tuple(comments))
