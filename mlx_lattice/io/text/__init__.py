"""Points as text (xyz, pts, csv), read as people and spreadsheets really save it."""

import csv
import io
import re
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..kernels import Array
from .cloud import PointCloud, conventional_names, from_columns
from .text_cells import Line, parse_columns
from .text_layout import find_layout

_TIDY = str.maketrans(
    {
        "\N{NO-BREAK SPACE}": " ",
        "\N{NARROW NO-BREAK SPACE}": " ",
        "\N{MINUS SIGN}": "-",
        "\ufeff": None,
        "\x1a": None,
    }
)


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


def _whole_if_possible(values: Array) -> Array:
    whole = (
        values.dtype.kind == "f" and ((values == np.floor(values)) & (np.abs(values) < 2**53)).all()
    )
    return values.astype(np.int64) if whole else values


def _lines(path: Path) -> list[Line]:
    """Those that hold anything."""
    text = decode(path.read_bytes())
    text = text if text.isascii() and "\x1a" not in text else text.translate(_TIDY)
    return [(i, line) for i, line in enumerate(text.splitlines(), 1) if line.strip(' \t,;|"')]


def _split_decimals(rows: list[Line]) -> bool:
    """Whether six whole numbers a line could as well be three with decimal commas."""
    return all(re.fullmatch(r"(-?\d+,\d+,?){3}", line.strip()) for _, line in rows[:1000])


def read(path: Path) -> PointCloud:
    lines, suffix, promised = _lines(path), path.suffix.lower(), None
    # PTS puts a count before each scan.
    if suffix != ".csv" and (counts := [int(s) for _, s in lines if s.strip().isdecimal()]):
        lines, promised = [pair for pair in lines if not pair[1].strip().isdecimal()], sum(counts)
    if not lines and promised == 0:
        return PointCloud(np.zeros((0, 3)))
    layout = find_layout(lines)
    rows, delimiter, names = layout.rows, layout.delimiter, layout.names
    if promised not in (None, len(rows)):
        raise ValueError(
            f"it is truncated, or its count is wrong: {len(rows)} points, not {promised}"
        )
    columns = parse_columns(rows, delimiter, names) if rows else [np.zeros(0)] * len(names or "xyz")
    if names is None and delimiter == "," and len(columns) == 6 and _split_decimals(rows):
        raise ValueError(
            "it is ambiguous whether its commas separate columns or mark decimals; add a header"
        )
    named = enumerate(zip(names or conventional_names(columns, suffix), columns), 1)
    return from_columns(
        (name or f"column_{i}", values if name in ("x", "y", "z") else _whole_if_possible(values))
        for i, (name, values) in named
    )


def _writable(name: str, values: Array) -> Array:
    if values.dtype.kind in "iuf":
        return values
    words = values.astype(str)
    if any(word.splitlines() not in ([], [word]) for word in words.tolist()):
        raise ValueError(f"a text file cannot hold the line breaks in field {name!r}; use .npz")
    return words


def write(file: BinaryIO, cloud: PointCloud, suffix: str) -> None:
    """Shortest digits that read back exactly, under a header unless the names go without saying."""
    columns = {name: _writable(name, values) for name, values in cloud.columns().items()}
    numeric = all(values.dtype.kind in "iuf" for values in columns.values())
    text = io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.writer(
        text,
        delimiter={".csv": ",", ".tsv": "\t"}.get(suffix, " "),
        lineterminator="\n",
        quoting=csv.QUOTE_MINIMAL if numeric else csv.QUOTE_NONNUMERIC,  # so that "" is a cell
    )
    if suffix == ".pts":
        writer.writerow([len(cloud)])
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
