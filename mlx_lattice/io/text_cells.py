"""From the cells of a text file to columns of numbers, whatever the decimal mark."""

import csv
import re
from typing import Any

import numpy as np

from ..kernels import Array

type Line = tuple[int, str]
"""A line's number in the file, and its text."""

type Delimiter = str | None
"""None is any run of white space."""

is_number = re.compile(r"(?i)[-+]?(nan|inf|infinity|(\d[\d.,' ]*|[.,]\d+)(e[-+]?\d+)?)").fullmatch

_MISSING = {"", "na", "n/a", "#n/a", "null", "none"}
# A number with each decimal mark, with or without separated thousands.
_WRITTEN = {
    mark: re.compile(
        r"(?i)[-+]?(nan|inf|infinity|"
        rf"(\d*|[1-9]\d{{0,2}}([{group}' ]\d{{3}})+)(\{mark}\d*)?(e[-+]?\d+)?)"
    )
    for mark, group in ((".", ","), (",", "."))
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


def _column(cells: list[str], numbers: list[int], mark: str, may_be_text: bool) -> Array:
    filled = [cell for cell in cells if cell.lower() not in _MISSING]
    if may_be_text and filled and not any(_WRITTEN[mark].fullmatch(cell) for cell in filled):
        return np.array(cells)
    if all(re.fullmatch(r"-?\d{1,19}", cell) and abs(int(cell)) < 2**63 for cell in cells):
        return np.array([int(cell) for cell in cells], np.int64)
    values = np.full(len(cells), np.nan)
    plain = str.maketrans(mark, ".", ("," if mark == "." else ".") + "' ")
    for i, cell in enumerate(cells):
        if cell.lower() not in _MISSING:
            try:
                values[i] = float(cell.translate(plain) if _WRITTEN[mark].fullmatch(cell) else "?")
            except ValueError:
                raise ValueError(
                    f"line {numbers[i]}: {cell!r} is not a number with {mark!r} as its decimal mark"
                ) from None
    return values


def _decimal_mark(cells: list[str], delimiter: Delimiter) -> str:
    """The mark that the numbers themselves prove; failing that, the one that they use."""
    numeric = [cell for cell in cells if is_number(cell)]
    for cell in numeric:
        if len(fitting := [mark for mark, form in _WRITTEN.items() if form.fullmatch(cell)]) == 1:
            return fitting[0]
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
    return None if ((np.abs(table) >= 2**53) & (np.abs(table) < 2**63)).any() else list(table.T)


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
    mark = _decimal_mark([cell for row in cells for cell in row], delimiter)
    texts = [name not in ("x", "y", "z") for name in names] if names else [False] * width
    return [_column([row[i] for row in cells], numbers, mark, text) for i, text in enumerate(texts)]
