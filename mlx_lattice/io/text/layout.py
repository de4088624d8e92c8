"""Which lines of a text file are titles, comments, the header and points."""

import re
from dataclasses import dataclass

from .text_cells import Delimiter, Line, is_missing, is_number, split

_SEARCHED_LINES = 1000
_AXES = {
    "x": "x_(m|ft)|east(ing)?",
    "y": "y_(m|ft)|north(ing)?",
    "z": "z_(m|ft)|up|elevation|height",
}
# Not a spreadsheet's error, such as #DIV/0! or #N/A, which stands in a point's first cell.
_is_comment = re.compile(r"\s*(#(?![A-Z/0]+[!?]|N/A|N/?V|##+[,;\t])|//|%)").match


@dataclass(frozen=True)
class Layout:
    """The lines that hold points, what separates their cells, and the header's names if any."""

    rows: list[Line]
    delimiter: Delimiter
    names: list[str] | None = None


def _is_several(cell: str) -> bool:
    """Whether a cell has spaces that cannot be those between thousands."""
    return " " in cell and not re.fullmatch(r"[-+]?[1-9]\d{0,2}( \d{3})+([.,]\d*)?", cell)


def _as_point(line: str) -> tuple[bool, Delimiter]:
    """Whether the line is a point, and what separates its cells if so."""
    for delimiter in (";", "\t", "|", None, ","):
        cells = split(line, delimiter)
        if delimiter == "\t" and all(map(is_number, line.split())) and any(map(_is_several, cells)):
            continue  # tabs and spaces mixed
        if delimiter is None and any(cell[:1] == "," or cell[-1:] == "," for cell in cells):
            continue  # spaces that only pad commas
        if sum(bool(is_number(cell)) for cell in cells) >= 3 and (
            delimiter or is_number(cells[0]) or "," not in line
        ):
            return True, delimiter
    return False, None


def _as_headers(line: str) -> list[tuple[list[str], Delimiter]]:
    """The ways to read the line as names with x, y and z, less comment marks and units."""
    bare, found = re.sub(r" *[(\[][^)\]]*[)\]]", "", line.lstrip("#/% ")), []
    for delimiter in (";", "\t", "|", ",", None):
        names = [re.sub(r"\s+", "_", cell.lower()) for cell in split(bare, delimiter)]
        for axis, others in _AXES.items():
            candidates = [name for name in names if re.fullmatch(others, name)]
            if axis not in names and len(candidates) == 1:
                names[names.index(candidates[0])] = axis
        if set(_AXES) <= set(names):
            found.append((names, delimiter))
    return found


def _heads(line: str, below: list[Line]) -> tuple[list[str], Delimiter] | None:
    """The names and the points' delimiter, if the line is a header and not a title or a note."""
    if not (readings := _as_headers(line)):
        return None
    following = next((text for _, text in below if not _is_comment(text)), "")
    is_point, own = _as_point(following)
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


def _named(header: str, below: list[Line], names: list[str], delimiter: Delimiter) -> Layout:
    def is_row(line: str) -> bool:
        if _is_comment(line):  # unless the mark starts a point's name, as in #1
            return bool(names[0] not in "xyz" and re.match(r"#\w", line) and _as_point(line)[0])
        return line != header  # it comes again where files were joined

    width = max(i for i, name in enumerate(names, 1) if name)
    return Layout([row for row in below if is_row(row[1])], delimiter, names[:width])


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
                raise ValueError(f"none of its columns ({', '.join(above)}) is named x, y and z")
            break
        first -= 1
    rows = [row for row in lines[first:] if not _is_comment(row[1])]
    for number, line in rows if delimiter == "\t" else ():
        if " " in line and re.search(r"\d \d", line):
            raise ValueError(
                f"it is ambiguous whether the spaces in line {number} separate columns or "
                "thousands; add a header"
            )
    if (
        _numbered(cells)
        and len(rows) > 1
        and all("." in c for c in split(rows[1][1], delimiter)[:3])
    ):
        raise ValueError(
            f"it is ambiguous whether line {rows[0][0]} is a point or numbers the columns; "
            "name them x, y and z"
        )
    return Layout(rows, delimiter)


def find_layout(lines: list[Line]) -> Layout:
    """Of lines that are not blank. What comes before the header or the first point is a title."""
    for i, (_, line) in enumerate(lines[:_SEARCHED_LINES]):
        if header := _heads(line, lines[i + 1 : i + 1 + _SEARCHED_LINES]):
            return _named(line, lines[i + 1 :], *header)
        is_point, delimiter = _as_point(line)
        if is_point and not _is_comment(line) and is_number(split(line, delimiter)[0]):
            return _unnamed(lines, i, delimiter)
    raise ValueError("no line holds a point: expected x, y and z as numbers")
