"""Reads the vertices of a PLY file; those of a binary one, a chunk at a time."""

import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np

from ...clouds.cloud import PointCloud
from ...clouds.description import Description, in_comments, with_notes
from ...kernels import Array
from ..chunks import POINTS
from ..columns import from_columns
from ..encoding import decode
from ..options import ReadOptions
from ..problems import check_size
from ..records import Type, typed_rows
from .header import Element, header_end, parse_header

_BLOCK = 2**22  # bytes; also the most that a header may take


def _layout(element: Element, order: str) -> Type:
    singles = [p for p in element.properties if not p.length]
    return np.dtype([(f"f{i}", order + single.type) for i, single in enumerate(singles)])


def _without_lists(file: BinaryIO, element: Element, order: str, count: int, size: int) -> bytes:
    """The single values of the next ``count`` records."""
    steps, tail = [], 0  # the bytes before each list, of its length, and of an item
    for _, kind, counter in element.properties:
        if counter:
            steps.append((tail, int(counter[1]), int(kind[1])))
        tail = 0 if counter else tail + int(kind[1])
    if not steps:
        return file.read(count * tail)
    kept, at = bytearray(), file.tell()
    endian: Literal["big", "little"] = "big" if order == ">" else "little"
    for _ in range(count):
        for before, length, item in steps:
            data = file.read(before + length)
            kept += data[:before]
            if (at := at + before + length + item * int.from_bytes(data[before:], endian)) > size:
                check_size(at, size, f"the {element.name} records")
            file.seek(at)
        kept += file.read(tail)
        at += tail
    check_size(at, size, f"the {element.name} records")
    return bytes(kept)


def _binary(file: BinaryIO, elements: list[Element], order: str, points: int) -> Iterator[Array]:
    """The records of the last of these elements."""
    start, size = file.tell(), file.seek(0, 2)
    file.seek(start)
    for element in elements:
        least = sum(int((p.length or p.type)[1]) for p in element.properties)
        what = f"{element.count} {element.name} records"
        check_size(element.count * least, size - file.tell(), what)
        for begin in range(0, max(element.count, 1), points) if least else ():
            data = _without_lists(file, element, order, min(points, element.count - begin), size)
            if element is elements[-1]:
                yield np.frombuffer(data, _layout(element, order))


def _single_cells(line: str, element: Element) -> str:
    cells, kept, at = line.split(), [], 0
    for _, _, length in element.properties:
        if at >= len(cells) or (length and not cells[at].isdecimal()):
            break
        kept += [] if length else [cells[at]]
        at += 1 + (int(cells[at]) if length else 0)
    else:
        if at == len(cells):
            return " ".join(kept)
    raise ValueError(f"the vertex {line.strip()!r} does not have the values that its header lists")


def _ascii(text: str, elements: list[Element], vertices: Element) -> Array:
    lines = [line for line in text.splitlines() if line.strip()]
    elements = [element for element in elements if element.properties]
    if len(lines) != (promised := sum(element.count for element in elements)):
        raise ValueError(
            f"it is truncated, or its header is wrong: {len(lines)} rows, not {promised}"
        )
    start = sum(element.count for element in elements[: elements.index(vertices)])
    lines = lines[start : start + vertices.count]
    if any(p.length for p in vertices.properties):
        lines = [_single_cells(line, vertices) for line in lines]
    return typed_rows(lines, _layout(vertices, ""))


def read(path: Path, options: ReadOptions, points: int | None) -> Iterator[PointCloud]:
    with open(path, "rb") as stored:
        file: BinaryIO = stored
        head, encoding = file.read(_BLOCK), options.encoding
        if b"\0" in head[:4]:  # UTF-16, so all of it is text
            head, encoding = decode(head + file.read(), encoding).encode(), "utf-8"
            file = io.BytesIO(head)
        start = file.seek(header_end(head))
        order, elements, header = parse_header(decode(head[:start], encoding))
        placed = [e for e in elements if {p.name for p in e.properties} >= set("xyz")]
        found = [e for e in elements if e.name == "vertex"][:1] or placed
        if len(found) != 1:
            raise ValueError("it has no vertex element")
        (vertices,) = found
        unread = [f"element {e.name!r}" for e in elements if e is not vertices and e.count]
        unread += [f"list {p.name!r}" for p in vertices.properties if p.length]
        described = with_notes(Description(unread=tuple(unread)), in_comments(header.comments))
        if not (names := [p.name for p in vertices.properties if not p.length]):
            raise ValueError("its vertices have no x, y and z")
        if order:
            parts = _binary(file, elements[: elements.index(vertices) + 1], order, points or POINTS)
        else:
            parts = iter([_ascii(decode(file.read(), encoding), elements, vertices)])
        for records in parts:
            columns = ((name, records[f"f{i}"]) for i, name in enumerate(names))
            yield replace(from_columns(columns), header=header, description=described)
