"""The rows of a text file as cells. Arrow splits them, or ``csv`` where they are quoted."""

import csv
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...kernels import Array
from .layout import Layout

type Cells = Any
"""An Arrow array of strings."""


class Block(NamedTuple):
    """Some rows: each one's line number and its list of cells. ``counted`` sums the count lines."""

    lines: Array
    rows: Any
    counted: list[int]

    @property
    def widths(self) -> Array:
        return np.asarray(pc.list_value_length(self.rows))

    def column(self, index: int) -> Cells:
        return pc.utf8_trim_whitespace(pc.list_element(self.rows, index))


def _suspects(lines: Cells, layout: Layout) -> Array:
    """The lines that may be something other than a point, which are few."""
    odd = np.asarray(pc.match_substring_regex(lines, r"^\s*(?:[#/%]|[\d\s]*$|[\s,;|]*$)"))
    return np.flatnonzero(odd | np.asarray(pc.is_in(lines, pa.array(layout.heading, "string"))))


def _unquoted(text: str, first: int, layout: Layout) -> Block:
    lines = pc.split_pattern(pa.array([text[:-1]]), "\n").flatten()
    kept, counted = np.arange(first, first + len(lines)) >= layout.start, []
    suspects = _suspects(lines, layout)
    for i, line in zip(suspects.tolist(), lines.take(suspects).to_pylist()):
        if layout.counts and line.strip().isdecimal():
            kept[i] = False
            counted.append(int(line))
        elif not layout.is_row(line):
            kept[i] = False
    lines = lines if kept.all() else lines.filter(kept)
    if layout.delimiter:
        rows = pc.split_pattern(lines, layout.delimiter)
    else:
        rows = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
    return Block(first + np.flatnonzero(kept), rows, counted)


def _quoted(text: str, more: Iterator[str], first: int, layout: Layout) -> tuple[Block, int]:
    """Also gives the number of lines used, since a cell may run on into the next block."""
    lines, used = text.split("\n")[:-1], 0

    def supply() -> Iterator[str]:
        nonlocal used
        while True:
            if used == len(lines):
                lines.extend(next(more, "").split("\n")[:-1])
            if used == len(lines):
                raise csv.Error
            line, used = lines[used], used + 1
            if not layout.delimiter and "\t" in line:
                line = re.sub(r'("(?:[^"]|"")*")|\t', lambda found: found[1] or " ", line)
            yield (line if layout.delimiter else line.strip(" ")) + "\n"

    reader = csv.reader(supply(), delimiter=layout.delimiter or " ", skipinitialspace=True)
    numbers, rows, counted = [], [], []
    while used < len(lines):
        line, number = lines[used], first + used
        if layout.counts and line.strip().isdecimal():
            counted.append(int(line))
        elif number >= layout.start and (layout.is_row(line) or line.strip() == '"'):
            try:
                rows.append(next(reader))
            except csv.Error:
                raise ValueError(f"line {number} opens a quote that is never closed") from None
            numbers.append(number)
            continue
        used += 1
    return Block(np.array(numbers, int), pa.array(rows, pa.list_(pa.string())), counted), used


def split_blocks(texts: Iterator[str], layout: Layout) -> Iterator[Block]:
    first = 1
    for text in texts:
        # Quotes in the titles and the header, which are passed over anyway, do not count.
        body = text.split("\n", max(layout.start - first, 0))[-1]
        if '"' in body:
            block, used = _quoted(text, texts, first, layout)
        else:
            block, used = _unquoted(text, first, layout), text.count("\n")
        first += used
        yield block


def check_widths(block: Block, width: int, delimiter: str | None) -> None:
    """Every row must have ``width`` cells, and then only empty ones."""
    widths = block.widths
    wrong = widths < width
    if (widths > width).any():
        extra = pc.list_slice(block.rows, width)
        filled = pc.not_equal(pc.utf8_trim_whitespace(pc.list_flatten(extra)), "")
        wrong[np.asarray(pc.list_parent_indices(extra).filter(filled))] = True
    if wrong.any():
        row = int(wrong.argmax())
        cause = f"line {block.lines[row]} has {widths[row]} values where {width} are expected"
        if delimiter == "," and widths[row] > width:
            cause += "; if commas also mark decimals, save it with semicolons"
        raise ValueError(cause)
