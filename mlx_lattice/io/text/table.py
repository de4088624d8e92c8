"""Reads a text file in blocks, and keeps only their numbers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...clouds.cloud import PointCloud
from ...clouds.description import Description
from ...clouds.roles import SPELLINGS, plain
from ...kernels import Array, warn
from ..columns import conventional_names, from_columns, from_unnamed
from ..encoding import encoding_of
from ..options import ReadOptions
from ..records import as_text
from .cells import Block, Cells, check_widths, split_blocks
from .layout import GUARDED, find_layout
from .lines import blocks
from .numbers import decimal_mark, exact_integers, looks_numeric, parse
from .units import frame_of

type Cell = tuple[int, str]
"""A line's number, and what stands there."""

_NAME_THE_COLUMNS = "; a column may hold words once it has a name, from `columns`"


@dataclass
class _Column:
    parts: list[Array] = field(default_factory=list)
    filled: int = 0
    unfit: int = 0
    first_unfit: Cell | None = None
    first_word: Cell | None = None
    has_codes: bool = False
    is_guarded: bool = False

    def add(self, cells: Cells, lines: Array, mark: str) -> None:
        values, filled, unfit = parse(cells, mark)
        self.parts.append(values)
        if pc.any(pc.starts_with(cells, "0")).as_py():
            self.has_codes |= pc.any(pc.match_substring_regex(cells, r"^0\d+$")).as_py()
        self.is_guarded |= bool(pc.any(pc.starts_with(cells.take(unfit), "'")).as_py())
        self.filled, self.unfit = self.filled + filled, self.unfit + len(unfit)
        if len(unfit) and not self.first_unfit:
            self.first_unfit = lines[unfit[0]], cells[unfit[0]].as_py()
        if not self.first_word and len(words := unfit[~looks_numeric(cells.take(unfit))]):
            self.first_word = lines[words[0]], cells[words[0]].as_py()

    def is_text(self, name: str) -> bool:
        """007 is a code. A number with the wrong mark, among numbers, is a mistake and no word."""
        has_role = any(plain(name) in names for role in SPELLINGS.values() for names in role)
        if self.is_guarded or (self.has_codes and not has_role):
            return True
        if 2 * self.unfit >= self.filled:
            line, cell = self.first_unfit or (0, "")
            if not self.first_word and re.fullmatch(r"[-+]?\d+\.\d+", cell):
                warn(f"column {name!r} is read as text: {cell!r} in line {line} has no comma")
            return bool(self.filled)
        if self.first_word:
            line, word = self.first_word
            warn(f"column {name!r} is read as text, because line {line} has {word!r}")
        return bool(self.first_word)

    def numbers(self, mark: str, if_words: str) -> Array:
        if self.first_unfit:
            line, cell = self.first_unfit
            raise ValueError(
                f"line {line}: {cell!r} is not a number with {mark!r} as its decimal mark"
                + (if_words if self.first_word else "")
            )
        parts, self.parts = self.parts, []
        return np.concatenate([np.zeros(0), *parts])


def _unguarded(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and re.match(GUARDED, cell[1:]) else cell


def _whole_if_possible(values: Array) -> Array:
    is_whole = ((values == np.floor(values)) & (np.abs(values) < 2**53)).all()
    return values.astype(np.int64) if values.dtype.kind == "f" and is_whole else values


class _Table:
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self.options = path, options
        self.encoding = options.encoding or encoding_of(path.read_bytes())
        self.layout = find_layout(blocks(path, self.encoding), path.suffix.lower(), options)
        self.names = options.names or self.layout.names
        self.width = len(self.names or ()) or options.width or self._filled_width()
        self.counted: list[int] = []

    def _split(self) -> Iterator[Block]:
        return split_blocks(blocks(self.path, self.encoding), self.layout)

    def _filled_width(self) -> int:
        """The first row's width, less the empty cells of a delimiter that ends every line."""
        width = filled = 0
        for block in (block for block in self._split() if len(block.lines)):
            width = width or int(block.widths[0])
            for index in range(filled, width):
                column = pc.list_slice(block.rows, index, index + 1).flatten()
                cells = pc.utf8_trim_whitespace(column)
                filled = index + 1 if pc.any(pc.not_equal(cells, "")).as_py() else filled
            if filled == width:
                break
        return max(filled, min(width or 3, 3))

    def _blocks(self) -> Iterator[Block]:
        self.counted = []
        for block in self._split():
            check_widths(block, self.width, self.layout.delimiter)
            self.counted += block.counted
            if len(block.lines):
                yield block

    def _cells(self, index: int) -> Cells:
        return pa.chunked_array([block.column(index) for block in self._blocks()])

    def _mark(self, axes: list[int]) -> str:
        others = [i for i in range(self.width) if i not in axes]
        parts = (
            ([block.column(i) for i in axes], [block.column(i) for i in others])
            for block in self._blocks()
        )
        return self.options.decimal or decimal_mark(parts, self.layout.delimiter)

    def _refuse_spaces(self, block: Block) -> None:
        for index in range(self.width):
            if (found := np.asarray(pc.match_substring_regex(block.column(index), r"\d \d"))).any():
                raise ValueError(
                    f"it is ambiguous whether the spaces in line {block.lines[found.argmax()]} "
                    "separate columns or thousands; add a header, or name the delimiter"
                )

    def columns(self) -> list[Array]:
        """A named column, other than x, y and z, may hold text."""
        axes = [self.names.index(axis) for axis in "xyz"] if self.names else [0, 1, 2]
        mark, columns, rows = self._mark(axes), [_Column() for _ in range(self.width)], 0
        for block in self._blocks():
            if self.layout.delimiter == "\t" and not (self.names or self.options.delimiter):
                self._refuse_spaces(block)
            rows += len(block.lines)
            for index, column in enumerate(columns):
                column.add(block.column(index), block.lines, mark)
        if self.counted and sum(self.counted) != rows:
            raise ValueError(
                f"it is truncated, or its count is wrong: {rows} points, not {sum(self.counted)}"
            )
        found = []
        for index, column in enumerate(columns):
            if self.names and index not in axes and column.is_text(self.names[index]):
                words = pc.dictionary_encode(self._cells(index)).combine_chunks()
                cells = np.array(list(map(_unguarded, words.dictionary.to_pylist())), "T")
                found.append(as_text(cells[np.asarray(words.indices)]))
                continue
            values = column.numbers(mark, "" if self.names or index in axes else _NAME_THE_COLUMNS)
            large = np.abs(values[np.abs(values) >= 2**53])
            exact = exact_integers(self._cells(index)) if (large <= 2**64).any() else None
            values = values if exact is None else exact
            found.append(values if index in axes else _whole_if_possible(values))
        return found

    def may_have_decimal_commas(self) -> bool:
        """Whether six whole numbers a line could as well be three with decimal commas."""
        told = self.options.delimiter or self.options.decimal or self.options.width
        if self.names or told or (self.layout.delimiter, self.width) != (",", 6):
            return False
        rows = next(self._blocks()).rows[:1000].to_pylist()
        return all(re.fullmatch(r"(-?\d+,\d+,?){3}", ",".join(row).strip()) for row in rows)


def read(path: Path, options: ReadOptions) -> PointCloud:
    table = _Table(path, options)
    columns = table.columns()
    pa.default_memory_pool().release_unused()
    if table.may_have_decimal_commas():
        raise ValueError(
            "it is ambiguous whether its commas separate columns or mark decimals; add a header, "
            "or name the delimiter"
        )
    unread = ("titles and comments",) if table.layout.has_titles else ()
    if table.names and not options.names:
        names = [_unguarded(name) or f"column_{i}" for i, name in enumerate(table.names, 1)]
        cloud, frame = from_columns(zip(names, columns)), frame_of(table.layout)
    else:
        names = table.names or conventional_names(columns, path.suffix.lower())
        cloud, frame = from_unnamed(columns, names, options), None
    return replace(cloud, description=Description(frame, unread=unread))
