"""From the cells of a text file to columns of numbers, whatever the decimal mark."""

import csv
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..kernels import Array

type Line = tuple[int, str]
"""A line's number in the file, and its text."""

type Delimiter = str | None
"""None is any run of white space."""

is_number = re.compile(r"(?i)[-+]?(nan|inf|infinity|(\d[\d.,' ]*|[.,]\d+)(e[-+]?\d+)?)").fullmatch

_MISSING = {"", "na", "n/a", "#n/a", "null", "none"}
_OTHER_MARK = {".": ",", ",": "."}
# A number with each decimal mark, with or without separated thousands.
_WRITTEN = {
    mark: re.compile(
        r"(?i)[-+]?(nan|inf|infinity|"
        rf"(?=\{mark}?\d)(\d*|[1-9]\d{{0,2}}([{group}' ]\d{{3}})+)(\{mark}\d*)?(e[-+]?\d+)?)"
    )
    for mark, group in _OTHER_MARK.items()
}


def split(line: str, delimiter: Delimiter) -> list[str]:
    if delimiter is None and '"' not in line:
        return line.split()
    quoted = csv.reader(
        [line if delimiter else line.strip()], delimiter=delimiter or " ", skipinitialspace=True
    )
    return [cell.strip() for cell in next(quoted)]


def typed_rows(lines: list[str], layout: np.dtype[Any]) -> Array:
    """The rows of an ASCII PLY or PCD body, where a comma can only be a decimal mark."""
    if not lines:
        return np.empty(0, layout)
    return np.loadtxt((line.replace(",", ".") for line in lines), layout, ndmin=1)


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def _is_text(name: str, cells: list[str], numbers: list[int], mark: str) -> bool:
    """Whether a column holds words. A number with the wrong mark, among numbers, is a mistake."""
    filled = [(number, cell) for number, cell in zip(numbers, cells) if not is_missing(cell)]
    unfit = [(number, cell) for number, cell in filled if not _WRITTEN[mark].fullmatch(cell)]
    if 2 * len(unfit) >= len(filled):
        return bool(filled)
    if word := next((pair for pair in unfit if not is_number(pair[1])), None):
        cause = f"column {name!r} is read as text, because line {word[0]} has {word[1]!r}"
        warnings.warn(cause, stacklevel=1)
    return bool(word)


def _numbers(cells: list[str], numbers: list[int], mark: str) -> Array:
    if all(re.fullmatch(r"-?\d{1,20}", cell) for cell in cells):
        whole = [int(cell) for cell in cells]
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= min(whole) and max(whole) <= np.iinfo(dtype).max:
                return np.array(whole, dtype)
    values = np.full(len(cells), np.nan)
    plain = str.maketrans(mark, ".", _OTHER_MARK[mark] + "' ")
    for i, cell in enumerate(cells):
        if _WRITTEN[mark].fullmatch(cell):
            values[i] = float(cell.translate(plain))
        elif not is_missing(cell):
            raise ValueError(
                f"line {numbers[i]}: {cell!r} is not a number with {mark!r} as its decimal mark"
            )
    return values


def _only_marks(cells: list[str]) -> Iterator[tuple[str, str]]:
    """The cells that are a number with one decimal mark and not with the other, and that mark."""
    for cell in cells:
        if len(fitting := [mark for mark, form in _WRITTEN.items() if form.fullmatch(cell)]) == 1:
            yield cell, fitting[0]


def _decimal_mark(positions: list[str], others: list[str], delimiter: Delimiter) -> str:
    """The mark that the numbers themselves prove; failing that, the one that they use.

    Other columns may hold tags, versions or addresses, so they never turn 1.500 into 1500.
    """
    for _, mark in _only_marks(positions):
        return mark
    used = {mark for mark in _WRITTEN if any(mark in cell for cell in positions)}
    if used == {"."} and delimiter == ",":
        return "."
    proven = next((mark for cell, mark in _only_marks(others) if mark in cell), None)
    if proven and used <= {proven}:
        return proven
    numeric = [cell for cell in positions + others if is_number(cell)]
    commas = next((cell for cell in numeric if "," in cell), None)
    if commas and (delimiter == "," or any("." in cell for cell in numeric)):
        raise ValueError(
            f"it is ambiguous whether the comma in {commas!r} marks decimals or thousands; "
            "save it with decimal points"
        )
    return "," if commas else "."


def _plain_columns(rows: list[Line], delimiter: Delimiter) -> list[Array] | None:
    """The quick way: columns of plain numbers that float64 holds exactly, if that is all."""
    try:
        table = np.loadtxt((line for _, line in rows), delimiter=delimiter, ndmin=2, comments=None)
    except ValueError:
        return None
    return None if ((np.abs(table) >= 2**53) & (np.abs(table) <= 2**64)).any() else list(table.T)


def parse_columns(rows: list[Line], delimiter: Delimiter, names: list[str] | None) -> list[Array]:
    """The columns of at least one row. A named one, other than x, y and z, may hold text."""
    plain = _plain_columns(rows, delimiter)
    if plain and (names is None or len(plain) == len(names)):
        return plain
    numbers, cells = [number for number, _ in rows], [split(line, delimiter) for _, line in rows]
    width = len(names or cells[0])
    while names is None and not any(any(row[width - 1 : width]) for row in cells):
        width -= 1  # a delimiter ends every line
    for number, row in zip(numbers, cells):
        if len(row) < width or any(row[width:]):
            cause = f"line {number} has {len(row)} values where {width} are expected"
            if delimiter == "," and len(row) > width:
                cause += "; if commas also mark decimals, save it with semicolons"
            raise ValueError(cause)
    columns = [[row[i] for row in cells] for i in range(width)]
    axes = [names.index(axis) for axis in "xyz"] if names else range(3)
    positions = [cell for i, column in enumerate(columns) if i in axes for cell in column]
    others = [cell for i, column in enumerate(columns) if i not in axes for cell in column]
    mark = _decimal_mark(positions, others, delimiter)
    return [
        np.array(column)
        if names and i not in axes and _is_text(names[i], column, numbers, mark)
        else _numbers(column, numbers, mark)
        for i, column in enumerate(columns)
    ]
