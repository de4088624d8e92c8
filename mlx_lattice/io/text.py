"""Points as text (xyz, pts, csv), read as people and spreadsheets really save it."""

import csv
import io
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..kernels import Array
from .cloud import PointCloud, from_columns

_MISSING = {"", "na", "n/a", "#n/a", "null", "none"}
_NUMBER = re.compile(r"(?i)[-+]?(nan|inf|infinity|(\d[\d.,' ]*|[.,]\d+)(e[-+]?\d+)?)")
# A number with each decimal mark, with or without separated thousands.
_WRITTEN = {
    mark: re.compile(
        r"(?i)[-+]?(nan|inf|infinity|"
        rf"(\d*|[1-9]\d{{0,2}}([{group}' ]\d{{3}})+)(\{mark}\d*)?(e[-+]?\d+)?)"
    )
    for mark, group in ((".", ","), (",", "."))
}
_TIDY = str.maketrans(
    {
        "\N{NO-BREAK SPACE}": " ",
        "\N{NARROW NO-BREAK SPACE}": " ",
        "\N{MINUS SIGN}": "-",
        "\ufeff": None,
        "\x1a": None,
    }
)
# Not a spreadsheet's error, such as #DIV/0! or #N/A, which stands in a point's first cell.
_is_comment = re.compile(r"\s*(#(?![A-Z/0]+[!?]|N/A|N/?V|##+[,;\t])|//|%)").match

_AXES = {
    "x": "x_(m|ft)|east(ing)?",
    "y": "y_(m|ft)|north(ing)?",
    "z": "z_(m|ft)|up|elevation|height",
}

type Line = tuple[int, str]


def decode(data: bytes) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark, else Windows' Western encoding."""
    if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
        return data.decode("utf-16")
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def typed_rows(lines: list[str], layout: np.dtype[Any]) -> Array:
    """The rows of an ASCII PLY or PCD body, where a comma can only be a decimal mark."""
    if not lines:
        return np.empty(0, layout)
    return np.loadtxt((line.replace(",", ".") for line in lines), layout, ndmin=1)


def conventional_names(columns: list[Array], suffix: str) -> list[str]:
    """Names for columns that have none: x, y, z, then what the count and the values suggest."""

    def colours(part: list[Array]) -> bool:
        return all(((c == np.floor(c)) & (c >= 0) & (c <= 65535)).all() for c in part)

    rest, rgb = columns[3:], ["red", "green", "blue"]
    names = [f"column_{i}" for i in range(4, len(columns) + 1)]
    if len(rest) == 1:
        names = ["intensity"]
    elif len(rest) == 3 and colours(rest):
        names = rgb
    elif (
        len(rest) == 3
        and all((np.abs(c) <= 1.001).all() for c in rest)
        and min(c.min() for c in rest) < 0
    ):
        names = ["nx", "ny", "nz"]
    elif len(rest) == 4 and suffix == ".pts":
        names = ["intensity", *rgb]
    elif len(rest) == 4 and colours(rest) and (rest[3] == 255).all():
        names = [*rgb, "alpha"]
    return ["x", "y", "z", *names]


def _split(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None and '"' not in line:
        return line.split()
    quoted = csv.reader(
        [line if delimiter else line.strip()], delimiter=delimiter or " ", skipinitialspace=True
    )
    return [cell.strip() for cell in next(quoted)]


def _delimiter(line: str) -> tuple[bool, str | None]:
    """Whether the line is a point, and what separates its cells if so."""
    for delimiter in (";", "\t", "|", None, ","):
        if delimiter == "\t" and re.search(r"\d +[-+\d]\S*\.", line) and line.count("\t") < 2:
            continue
        cells = _split(line, delimiter)
        if delimiter is None and any(cell[:1] == "," or cell[-1:] == "," for cell in cells):
            continue
        if sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= 3 and (
            delimiter or _NUMBER.fullmatch(cells[0]) or "," not in line
        ):
            return True, delimiter
    return False, None


def _names(line: str, delimiter: str | None) -> list[str]:
    """Column names, without comment marks or units."""
    cells = _split(re.sub(r" *[(\[][^)\]]*[)\]]", "", line.lstrip("#/% ")), delimiter)
    names = [re.sub(r"\s+", "_", cell.lower()) for cell in cells]
    for axis, others in _AXES.items():
        candidates = [name for name in names if re.fullmatch(others, name)]
        if axis not in names and len(candidates) == 1:
            names[names.index(candidates[0])] = axis
    return names


def _layout(lines: list[Line]) -> tuple[list[str] | None, str | None, int]:
    """The column names if there are any, the delimiter, and where the points start."""
    for i, (_, line) in enumerate(lines[:1000]):
        for delimiter in (";", "\t", "|", ",", None):
            if {"x", "y", "z"} <= set(names := _names(line, delimiter)):
                following = next((s for _, s in lines[i + 1 :] if not _is_comment(s)), "")
                is_point, own = _delimiter(following)
                if is_point and (
                    len(_split(following, own)) == len(names) or not _is_comment(line)
                ):
                    return names, delimiter if delimiter and delimiter in following else own, i + 1
                if (
                    not is_point
                    and not _is_comment(line)
                    and (delimiter or len(names) == len(following.split()) or not following)
                ):
                    later = any(
                        {"x", "y", "z"} <= set(_names(following, d))
                        for d in (";", "\t", "|", ",", None)
                    )
                    if not later:
                        return names, delimiter, i + 1
        is_point, delimiter = _delimiter(line)
        if is_point and not _is_comment(line) and _NUMBER.fullmatch(_split(line, delimiter)[0]):
            above = _split(lines[i - 1][1], delimiter) if i else []
            if len(above) == len(_split(line, delimiter)) and not _is_comment(lines[i - 1][1]):
                numbered = above == ["", *map(str, range(len(above) - 1))]  # by pandas
                if not numbered and any(_NUMBER.fullmatch(cell) for cell in above):
                    return None, delimiter, i - 1  # a damaged point, not a title
                if delimiter or len(above) > 3:
                    raise ValueError(
                        f"none of its columns ({', '.join(above)}) is named x, y and z"
                    )
            return None, delimiter, i
    raise ValueError("no line holds a point: expected x, y and z as numbers")


def _column(cells: list[str], numbers: list[int], mark: str, may_be_text: bool) -> Array:
    filled = [cell for cell in cells if cell.lower() not in _MISSING]
    if may_be_text and filled and not any(_WRITTEN[mark].fullmatch(cell) for cell in filled):
        return np.array(cells)
    if all(re.fullmatch(r"-?\d{1,19}", cell) and abs(int(cell)) < 2**63 for cell in cells):
        return np.array([int(cell) for cell in cells], np.int64)
    values, plain = (
        np.full(len(cells), np.nan),
        str.maketrans(mark, ".", ("," if mark == "." else ".") + "' "),
    )
    for i, cell in enumerate(cells):
        if cell.lower() not in _MISSING:
            try:
                values[i] = float(cell.translate(plain) if _WRITTEN[mark].fullmatch(cell) else "?")
            except ValueError:
                raise ValueError(
                    f"line {numbers[i]}: {cell!r} is not a number with {mark!r} as its decimal mark"
                ) from None
    return values


def _decimal_mark(cells: list[str], delimiter: str | None) -> str:
    """The mark that the numbers themselves prove; failing that, the one that they use."""
    numeric = [cell for cell in cells if _NUMBER.fullmatch(cell)]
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


def _columns(rows: list[Line], delimiter: str | None, names: list[str] | None) -> list[Array]:
    try:
        table = np.loadtxt((line for _, line in rows), delimiter=delimiter, ndmin=2, comments=None)
        exact = not ((np.abs(table) >= 2**53) & (np.abs(table) < 2**63)).any()
        if exact and (names is None or table.shape[1] == len(names)):
            return list(table.T)
    except ValueError:
        pass  # the slow way reads more, and names the line that it cannot
    cells = [_split(line, delimiter) for _, line in rows]
    width = len(names or cells[0])
    while names is None and not any(row[width - 1 : width] not in ([], [""]) for row in cells):
        width -= 1
    for (number, _), row in zip(rows, cells):
        if len(row) < width or any(row[width:]):
            hint = (
                "; if commas also mark decimals, save it with semicolons"
                if delimiter == "," and len(row) > width
                else ""
            )
            raise ValueError(
                f"line {number} has {len(row)} values where {width} are expected{hint}"
            )
    mark = _decimal_mark([cell for row in cells for cell in row], delimiter)
    numbers = [number for number, _ in rows]
    return [
        _column(
            [row[i] for row in cells],
            numbers,
            mark,
            names is not None and names[i] not in ("x", "y", "z"),
        )
        for i in range(width)
    ]


def _whole_if_possible(values: Array) -> Array:
    whole = (
        values.dtype.kind == "f" and ((values == np.floor(values)) & (np.abs(values) < 2**53)).all()
    )
    return values.astype(np.int64) if whole else values


def read(path: Path) -> PointCloud:
    text = decode(path.read_bytes())
    text = text if text.isascii() and "\x1a" not in text else text.translate(_TIDY)
    lines = [(i, line) for i, line in enumerate(text.splitlines(), 1) if line.strip(' \t,;|"')]
    del text
    suffix, promised = path.suffix.lower(), None
    if suffix != ".csv" and (
        counts := [line.strip() for _, line in lines if line.strip().isdecimal()]
    ):
        # PTS puts a count before each scan.
        promised, lines = (
            sum(map(int, counts)),
            [pair for pair in lines if not pair[1].strip().isdecimal()],
        )
    if not lines and promised == 0:
        return PointCloud(np.zeros((0, 3)))
    names, delimiter, start = _layout(lines)
    heading = lines[start - 1][1] if names else None  # it comes again where files were joined

    def is_row(line: str) -> bool:
        if _is_comment(line):  # unless the mark starts a point's name, as in #1
            named = names and names[0] not in "xyz" and re.match(r"#\w", line)
            return bool(named and _delimiter(line)[0])
        return line != heading

    rows = [row for row in lines[start:] if is_row(row[1])]
    if promised not in (None, len(rows)):
        raise ValueError(
            f"it is truncated, or its count is wrong: {len(rows)} points, not {promised}"
        )
    while names and not names[-1]:
        names.pop()
    columns = _columns(rows, delimiter, names) if rows else [np.zeros(0)] * len(names or "xyz")
    if names is None and delimiter == "," and len(columns) == 6 and _split_decimals(rows):
        raise ValueError(
            "it is ambiguous whether its commas separate columns or mark decimals; add a header"
        )
    names = [
        name or f"column_{i}"
        for i, name in enumerate(names or conventional_names(columns, suffix), 1)
    ]
    return from_columns(
        (name, v if name in ("x", "y", "z") else _whole_if_possible(v))
        for name, v in zip(names, columns)
    )


def _split_decimals(rows: list[Line]) -> bool:
    """Whether six whole numbers a line could as well be three with decimal commas."""
    return all(re.fullmatch(r"(-?\d+,\d+,?){3}", line.strip()) for _, line in rows[:1000])


def write(file: BinaryIO, cloud: PointCloud, suffix: str) -> None:
    """Shortest digits that read back exactly, under a header unless the names go without saying."""
    columns, text = cloud.columns(), io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.writer(
        text, delimiter={".csv": ",", ".tsv": "\t"}.get(suffix, " "), lineterminator="\n"
    )
    if suffix == ".pts":
        writer.writerow([len(cloud)])
    numeric = all(values.dtype.kind in "iuf" for values in columns.values())
    if (
        suffix in (".csv", ".tsv")
        or not (len(cloud) and numeric)
        or conventional_names(list(columns.values()), suffix) != list(columns)
    ):
        writer.writerow(columns)
    for begin in range(0, len(cloud), 65536):
        writer.writerows(
            zip(*(values[begin : begin + 65536].tolist() for values in columns.values()))
        )
    text.detach()
