"""PLY, ASCII and binary. Only the vertices are kept."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..kernels import Array
from .cloud import PointCloud, as_records, check_size, from_columns
from .text import decode
from .text_cells import typed_rows

_NAMES = {
    "i1": "char",
    "u1": "uchar",
    "i2": "short",
    "u2": "ushort",
    "i4": "int",
    "u4": "uint",
    "f4": "float",
    "f8": "double",
}
_TYPES = {name: code for code, name in _NAMES.items()} | {
    np.dtype(code).name: code for code in [*_NAMES, "i8", "u8"]
}
_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}


@dataclass
class _Element:
    name: str
    count: int
    # name, type, and the type of its length if it is a list
    properties: list[tuple[str, str, str | None]] = field(default_factory=list)


def _header(lines: list[str]) -> tuple[str, list[_Element]]:
    order, elements = None, []
    for line in lines:
        match [word.lower() for word in line.split()]:
            case ["format", name, _] if name in _ORDERS:
                order = _ORDERS[name]
            case ["element", name, count] if count.isdecimal():
                elements.append(_Element(name, int(count)))
            case ["property", kind, name] if elements and kind in _TYPES:
                elements[-1].properties.append((name, _TYPES[kind], None))
            case ["property", "list", length, kind, name] if elements and {length, kind} <= set(
                _TYPES
            ):
                elements[-1].properties.append((name, _TYPES[kind], _TYPES[length]))
            case ["format" | "element" | "property", *_]:
                raise ValueError(f"its header line {line.strip()!r} is not valid PLY")
    if order is None:
        raise ValueError("its header has no format line")
    return order, elements


def _binary(data: bytes, at: int, element: _Element, order: str) -> tuple[Array | None, int]:
    """An element's records if it has no lists, and where the next element starts."""
    sizes = [
        (int(kind[1]), int(length[1]) if length else 0) for _, kind, length in element.properties
    ]
    least = sum(length or item for item, length in sizes)
    check_size(element.count * least, len(data) - at, f"{element.count} {element.name} records")
    if not any(length for _, length in sizes):
        layout = np.dtype([(name, order + kind) for name, kind, _ in element.properties])
        return np.frombuffer(
            data, layout, element.count, at
        ) if least else None, at + element.count * least
    for _ in range(element.count):
        for item, length in sizes:
            items = int.from_bytes(data[at : at + length], "big" if order == ">" else "little")
            at += length + item * items if length else item
        check_size(at, len(data), f"the {element.name} records")
    return None, at


def read(path: Path) -> PointCloud:
    data = path.read_bytes()
    if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
        data = decode(data).encode()
    data = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    # The header's own line end decides where binary data starts: it may well begin with \n.
    start = re.match(rb"(?i)ply[ \t]*(\r\n|\r|\n)", data)
    ending = start and (rb"\r" if start[1] == b"\r" else rb"\r?\n")
    end = ending and re.search(rb"(?i)[\r\n][ \t]*end_header[ \t]*(?:" + ending + rb"|\Z)", data)
    if not end:
        raise ValueError("it is truncated, or has no PLY header from 'ply' to 'end_header'")
    order, elements = _header(decode(data[: end.start()]).splitlines())
    at = end.end()
    lines = [] if order else [s for s in decode(data[end.end() :]).splitlines() if s.strip()]
    if not order and len(lines) != (promised := sum(e.count for e in elements)):
        raise ValueError(
            f"it is truncated, or its header is wrong: {len(lines)} rows, not {promised}"
        )
    for element in elements:
        if element.name == "vertex":
            if not element.properties or any(length for _, _, length in element.properties):
                raise ValueError(
                    "its vertices have no properties, or have lists, which are not supported"
                )
            layout = [(name, kind) for name, kind, _ in element.properties]
            records = (
                _binary(data, at, element, order)[0]
                if order
                else typed_rows(lines[: element.count], np.dtype(layout))
            )
            assert records is not None
            return from_columns((name, records[name]) for name, _ in layout)
        if order:
            at = _binary(data, at, element, order)[1]
        lines = lines[element.count :]
    raise ValueError("it has no vertex element")


def write(file: BinaryIO, cloud: PointCloud) -> None:
    records = as_records(cloud.columns(), ("i4", "u4", "f4", "f8", "i1", "u1", "i2", "u2"))
    lines = ["ply", "format binary_little_endian 1.0", f"element vertex {len(cloud)}"]
    lines += [
        f"property {_NAMES[records.dtype[name].str[1:]]} {name}"
        for name in records.dtype.names or ()
    ]
    file.write("\n".join([*lines, "end_header\n"]).encode())
    file.write(records.data)
