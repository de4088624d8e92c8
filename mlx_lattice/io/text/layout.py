"""Which lines of a text file are titles, comments, the header and points."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from ..options import ReadOptions
from .lines import QUOTED

type Line = tuple[int, str]
"""A line's number in the file, and its text."""

type Delimiter = str | None
"""None is any run of white space."""

NUMBER = r"[-+]?(nan|inf|infinity|(\d[\d.,' ]*|[.,]\d+)(e[-+]?\d+)?)"
MISSING = ("", "na", "n/a", "#n/a", "null", "none")

GUARDED = rf"(?i)'*([-=+@\s]|({NUMBER}|{'|'.join(MISSING)})$)"
"""Starts the text that a spreadsheet, or we, would take for something else unless ' came first."""

is_number = re.compile(f"(?i){NUMBER}").fullmatch

type Tried = tuple[Delimiter, ...]

_POINT_DELIMITERS: Tried = (";", "\t", "|", None, ",")
_HEADER_DELIMITERS: Tried = (";", "\t", "|", ",", None)
_SEARCHED_LINES = 1000
_NEVER = 2**62
AXES = {
    "x": "x_(m|ft)|east(ing)?|points[:_]0",
    "y": "y_(m|ft)|north(ing)?|points[:_]1",
    "z": "z_(m|ft)|up|elevation|height|points[:_]2",
}
# Not a spreadsheet's error, such as #DIV/0! or #N/A, which stands in a point's first cell.
_is_comment = re.compile(r"\s*(#(?![A-Z/0]+[!?]|N/A|N/?V|##+[,;\t])|//|%)").match


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def _is_blank(line: str) -> bool:
    return not line.strip(' \t,;|"')


def split(line: str, delimiter: Delimiter) -> list[str]:
    if delimiter is None and '"' not in line:
        return line.split()
    line = line if delimiter else line.strip().replace("\t", " ")
    quoted = csv.reader([line], delimiter=delimiter or " ", skipinitialspace=True)
    return [cell.strip() for cell in next(quoted)]


@dataclass(frozen=True)
class Layout:
    """How the points stand in a file.

    Attributes:
        start: The number of the first line that may hold one.
        delimiter: What separates their cells.
        names: The header's, if there is one.
        heading: The lines of the header and the units, which come again where files were joined.
        counts: Whether a number alone on its line counts the points, as in PTS.
        has_titles: Whether titles or comments stand before the points.
    """

    start: int
    delimiter: Delimiter
    names: list[str] | None = None
    heading: tuple[str, ...] = ()
    counts: bool = False
    has_titles: bool = False

    def is_row(self, line: str) -> bool:
        if _is_comment(line):  # unless the mark starts a point's name, as in #1
            named = self.names and self.names[0] not in "xyz"
            return bool(named and re.match(r"#\w", line) and _as_point(line)[0])
        return line not in self.heading and not _is_blank(line)


def _is_several(cell: str) -> bool:
    """Whether a cell has spaces that cannot be those between thousands."""
    return " " in cell and not re.fullmatch(r"[-+]?[1-9]\d{0,2}( \d{3})+([.,]\d*)?", cell)


def _as_point(line: str, tried: Tried = _POINT_DELIMITERS) -> tuple[bool, Delimiter]:
    """Whether the line is a point, and what separates its cells if so."""
    line = QUOTED.sub(lambda cell: cell[0] if is_number(cell[0][1:-1]) else '"text"', line)
    for delimiter in tried:
        cells = split(line, delimiter)
        has_three = sum(bool(is_number(cell)) for cell in cells) >= 3
        if len(tried) == 1:
            return has_three, delimiter
        if delimiter == "\t" and all(map(is_number, line.split())) and any(map(_is_several, cells)):
            continue  # tabs and spaces mixed
        if delimiter is None and any(cell[:1] == "," or cell[-1:] == "," for cell in cells):
            continue  # spaces that only pad commas
        if has_three and (delimiter or is_number(cells[0]) or "," not in line):
            return True, delimiter
    return False, None


def _as_headers(line: str, tried: Tried = _HEADER_DELIMITERS) -> list[tuple[list[str], Delimiter]]:
    """The ways to read the line as names with x, y and z, less comment marks and units."""
    bare, found = re.sub(r" *[(\[][^)\]]*[)\]]", "", line.lstrip("#/% ")), []
    for delimiter in tried:
        names = [re.sub(r"\s+", "_", cell.lower()) for cell in split(bare, delimiter)]
        for axis, others in AXES.items():
            candidates = [name for name in names if re.fullmatch(others, name)]
            if axis not in names and len(candidates) == 1:
                names[names.index(candidates[0])] = axis
        if set(AXES) <= set(names):
            found.append((names, delimiter))
    return found


def _heads(line: str, below: list[Line], given: Tried) -> tuple[list[str], Delimiter] | None:
    """The names and the points' delimiter, if the line is a header and not a title or a note."""
    if not (readings := _as_headers(line, given or _HEADER_DELIMITERS)):
        return None
    rows = (text for _, text in below if not _is_comment(text))
    following, second = next(rows, ""), next(rows, "")
    if _as_point(second)[0] and not _as_headers(following) and _is_units(following, *readings[0]):
        following = second
    is_point, own = _as_point(following, given or _POINT_DELIMITERS)
    for names, delimiter in readings:
        fits_by_spaces = delimiter is None and len(following.split()) == len(names)
        if own == "\t" and fits_by_spaces and len(split(following, own)) != len(names):
            return names, None  # tabs and spaces mixed
        if is_point:
            if not _is_comment(line) or len(split(following, own)) == len(names):
                return names, delimiter if delimiter and delimiter in following else own
        elif not (_is_comment(line) or _as_headers(following)) and (
            delimiter or len(following.split()) in (0, len(names))
        ):
            return names, delimiter  # its first point is damaged, or it has none
    return None


def _is_units(line: str, names: list[str], delimiter: Delimiter) -> bool:
    """Whether the line under the header names units, or describes the columns in other words."""
    cells = split(line, delimiter)
    under = [cell for name, cell in zip(names, cells) if name in AXES]
    if len(cells) < len(names) and not delimiter:  # a column without a unit leaves no cell
        under = cells
    return (
        not _as_point(line)[0]
        and not all(map(is_missing, under))
        and not any(is_number(cell) or cell.startswith("#") for cell in under)
    )


def _named(header: Line, below: list[Line], names: list[str], delimiter: Delimiter) -> Layout:
    names = names[: max(i for i, name in enumerate(names, 1) if name)]
    rows = [row for row in below if not _is_comment(row[1])]
    units = rows[:1] if rows and _is_units(rows[0][1], names, delimiter) else []
    following = below[below.index(units[0]) + 1 :] if units else below
    start = following[0][0] if following else _NEVER
    return Layout(start, delimiter, names, tuple(line for _, line in [header, *units]))


def _numbered(cells: list[str]) -> bool:
    """Whether these are the names that pandas gives to columns that have none."""
    return cells == [str(i) for i in range(len(cells))]


def _is_damaged_point(cells: list[str], width: int) -> bool:
    if len(cells) != width:
        return len(cells) > 1 and all(map(is_number, cells))
    numbered = cells[0] == "" and _numbered(cells[1:])
    return not numbered and (any(map(is_number, cells)) or all(map(is_missing, cells)))


def _unnamed(lines: list[Line], first: int, delimiter: Delimiter) -> Layout:
    """Points without a header, of which line ``first`` is the first sound one."""
    cells = split(lines[first][1], delimiter)
    while first and not _is_comment(lines[first - 1][1]):
        above = split(lines[first - 1][1], delimiter)
        if not _is_damaged_point(above, len(cells)):
            if len(above) == len(cells) and (delimiter or len(above) > 3):
                raise ValueError(
                    f"none of its columns ({', '.join(above)}) is named x, y and z; name them "
                    "as in `columns='_,x,y,z'`"
                )
            break
        first -= 1
    rows = [row for row in lines[first:] if not _is_comment(row[1])]
    second = split(rows[1][1], delimiter)[:3] if len(rows) > 1 else [""]
    if _numbered(cells) and all("." in cell for cell in second):
        raise ValueError(
            f"it is ambiguous whether line {rows[0][0]} is a point or numbers the columns; "
            "name them x, y and z"
        )
    return Layout(rows[0][0], delimiter)


def _told(lines: list[Line], names: list[str], tried: Tried) -> Layout | None:
    """Where the caller names the columns, whatever stands above the first point is passed over."""

    def is_point(line: str, delimiter: Delimiter, sound: bool) -> bool:
        cells = [cell for name, cell in zip(names, split(line, delimiter)) if name in AXES]
        if sound:
            return len(cells) == 3 and all(map(is_number, cells))
        return len(cells) == 3 and (any(map(is_number, cells)) or all(map(is_missing, cells)))

    lines = [row for row in lines if not _is_comment(row[1])]
    for first, (_, line) in enumerate(lines):
        looks, delimiter = _as_point(line, tried)
        if looks and is_point(line, delimiter, sound=True):
            width = len(split(line, delimiter))
            while first and len(split(lines[first - 1][1], delimiter)) == width:
                if not is_point(lines[first - 1][1], delimiter, sound=False):
                    break
                first -= 1
            heading = tuple(text for _, text in lines[:first])
            return Layout(lines[first][0], delimiter, names, heading)
    return None


def _records(texts: Iterator[str]) -> Iterator[Line]:
    """The lines that are not blank. A line break inside quotes ends none."""
    number = 1
    for text in texts:
        joined = QUOTED.sub(lambda cell: cell[0].replace("\n", "\r"), text)
        for line in joined.split("\n")[:-1]:
            if not _is_blank(line):
                yield number, line.replace("\r", " ")
            number += 1 + line.count("\r")


def _search(lines: list[Line], options: ReadOptions) -> Layout | None:
    given = () if options.delimiter is None else (options.delimiter.strip(" ") or None,)
    if options.names:
        return _told(lines, options.names, given or _POINT_DELIMITERS)
    for i, (_, line) in enumerate(lines[:_SEARCHED_LINES]):
        if header := _heads(line, lines[i + 1 :], given):
            return _named(lines[i], lines[i + 1 :], *header)
        is_point, delimiter = _as_point(line, given or _POINT_DELIMITERS)
        if is_point and not _is_comment(line) and is_number(split(line, delimiter)[0]):
            return _unnamed(lines, i, delimiter)
    return None


def find_layout(texts: Iterator[str], suffix: str, options: ReadOptions) -> Layout:
    """From a file's first lines. What comes before the header or the first point is a title."""
    lines, counts = list(islice(_records(texts), 2 * _SEARCHED_LINES)), suffix != ".csv"
    rest = [row for row in lines if not (counts and row[1].strip().isdecimal())]
    if not (layout := Layout(_NEVER, None) if lines and not rest else _search(rest, options)):
        raise ValueError("no line holds a point: expected x, y and z as numbers")
    has_titles = any(number < layout.start and line not in layout.heading for number, line in rest)
    return replace(layout, counts=counts, has_titles=has_titles)


def is_other_table(texts: Iterator[str]) -> bool:
    """Whether these are rows of words or of bounding boxes under a header, as in a tile index."""
    lines = [line for _, line in islice(_records(texts), _SEARCHED_LINES)]
    for delimiter in _HEADER_DELIMITERS[:-1] if len(lines) > 1 else ():
        names = split(lines[0], delimiter)
        if len(names) > 1 and all(names[1:]) and not any(map(is_number, names)):
            boxes = sum(bool(re.search("(?i)min|max", name)) for name in names) >= 4
            return all(
                not _as_headers(line)
                and len(split(line, delimiter)) == len(names)
                and (boxes or not _as_point(line)[0])
                for line in lines
            )
    return False


def has_a_point(text: str) -> bool:
    """Whether any line holds three numbers, or names the axes."""
    return any(_as_point(line)[0] or _as_headers(line) for _, line in _records(iter([text])))
