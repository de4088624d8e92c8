"""From cells to numbers, whatever the decimal mark. Arrow parses them."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...kernels import Array
from .cells import Cells
from .layout import MISSING, NUMBER

_OTHER_MARK = {".": ",", ",": "."}
_MISSING_IN_ANY_CASE = pa.array(
    sorted({"".join(c) for word in MISSING for c in product(*zip(word, word.upper()))})
)


def _matching(cells: Cells, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(cells, f"(?i)^(?:{pattern})$"))


def looks_numeric(cells: Cells) -> Array:
    return _matching(cells, NUMBER)


def _written_with(cells: Cells, mark: str) -> Array:
    """Which cells are a number with this decimal mark, with or without separated thousands."""
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}' ]\d{{3}})+)"
    number = rf"({whole}(\{mark}\d*)?|\{mark}\d+)(e[-+]?\d+)?"
    return _matching(cells, f"[-+]?(nan|inf|infinity|{number})")


def _cast(cells: Cells, mark: str) -> Array:
    with_points = pc.replace_substring(cells, ",", ".") if mark == "," else cells
    return np.asarray(pc.cast(with_points, "f8"))


def _has(cells: Cells, mark: str) -> Array:
    return np.asarray(pc.match_substring(cells, mark))


def parse(cells: Cells, mark: str) -> tuple[Array, int, Array]:
    """The values, how many cells are filled, and the rows that are no number. The rest are NaN."""
    values = np.full(len(cells), np.nan)
    rows = np.flatnonzero(~np.asarray(pc.is_in(cells, _MISSING_IN_ANY_CASE)))
    cells = cells if len(rows) == len(cells) else cells.take(rows)
    if mark == "." or not _has(cells, ".").any():
        with suppress(pa.ArrowInvalid):
            values[rows] = _cast(cells, mark)
            return values, len(rows), rows[:0]
    fit = _written_with(cells, mark)
    plain = pc.replace_substring_regex(cells.filter(fit), f"[{_OTHER_MARK[mark]}' +]", "")
    values[rows[fit]] = _cast(plain, mark)
    return values, len(rows), rows[~fit]


def exact_integers(cells: Cells) -> Array | None:
    for kind in ("i8", "u8"):
        with suppress(pa.ArrowInvalid):
            return np.array(pc.cast(cells, pa.from_numpy_dtype(kind)))
    return None


def _proven(cells: Cells, shown: bool) -> str | None:
    """The mark of the first cell that is a number with one mark only; if ``shown``, that has it."""
    for begin in range(0, len(cells), 4096):
        part = cells[begin : begin + 4096]
        with_point, with_comma = _written_with(part, "."), _written_with(part, ",")
        telling = with_point != with_comma
        if shown:
            telling &= np.where(with_point, _has(part, "."), _has(part, ","))
        if telling.any():
            return "." if with_point[telling.argmax()] else ","
    return None


def decimal_mark(blocks: Iterable[tuple[list[Cells], list[Cells]]], delimiter: str | None) -> str:
    """The mark that the numbers prove; failing that, the one that they use.

    Each block has the position columns and the others. Those may hold tags, versions or addresses,
    so they never turn 1.500 into 1500.
    """
    used: set[str] = set()
    proven, comma, point = None, None, False
    for positions, others in blocks:
        for is_position, cells in [*((True, c) for c in positions), *((False, c) for c in others)]:
            marks = {mark: _has(cells, mark) for mark in _OTHER_MARK}
            marked = cells.filter(marks["."] | marks[","])
            if not is_position:
                proven = proven or _proven(marked, shown=True)
            elif mark := _proven(marked, shown=False):
                return mark
            else:
                used |= {mark for mark, rows in marks.items() if rows.any()}
            if comma is None and (found := looks_numeric(some := cells.filter(marks[","]))).any():
                comma = some[int(found.argmax())].as_py()
            point = point or bool(looks_numeric(cells.filter(marks["."])).any())
    if used == {"."} and delimiter == ",":
        return "."
    if proven and used <= {proven}:
        return proven
    if comma and (delimiter == "," or point):
        raise ValueError(
            f"it is ambiguous whether the comma in {comma!r} marks decimals or thousands; "
            "name the decimal mark with `decimal`"
        )
    return "," if comma else "."
