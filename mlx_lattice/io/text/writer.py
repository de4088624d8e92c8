"""Writes points as text, in the shortest digits that read back exactly."""

import re
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ...kernels import Array
from ..chunks import Chunks
from ..columns import conventional_names, numbers_its_points
from .layout import GUARDED

_CHANGED = r"[\x00\r\f\x10\x1a\x{feff}\x{a0}\x{202f}\x{2212}]|[\s\pZ\v\x1c-\x1f\x{85}]$|^[\pZ\v]"
"""Text that reading would tidy."""


def _guarded(cell: str) -> str:
    return f"'{cell}" if re.match(GUARDED, cell) else cell


def _cells(chunks: Chunks, name: str, values: Array) -> Any:
    if values.dtype.kind in "iuf":
        return values.astype(np.float64) if values.dtype.kind == "f" else values
    words = pa.array(np.asarray(values, "T").tolist(), "string").dictionary_encode()
    distinct = words.dictionary.to_pylist()
    cells = [_guarded(cell) if cell or distinct == [""] else "" for cell in distinct]
    if pc.any(pc.match_substring_regex(pa.array(cells, "string"), _CHANGED)).as_py():
        chunks.lose(f"the odd spaces and signs in the text of {name!r}", [name])
    return pa.array(cells, "string").take(words.indices)


def write(file: BinaryIO, chunks: Chunks) -> None:
    """With a header, unless the names go without saying."""
    cloud, suffix = chunks.whole(), chunks.path.suffix.lower()
    columns, delimiter = cloud.columns(), {".csv": ",", ".tsv": "\t"}.get(suffix, " ")
    values = list(columns.values())
    if suffix == ".pts":
        file.write(f"{len(cloud)}\n".encode())
    if (
        suffix in (".csv", ".tsv")
        or not (len(cloud) and all(own.dtype.kind in "iuf" for own in values))
        or conventional_names(values, suffix) != list(columns)
        or numbers_its_points(values)
    ):
        names = (_guarded(name.replace(" ", "_") if delimiter == " " else name) for name in columns)
        file.write(f"{delimiter.join(names)}\n".encode())
    table = pa.table({name: _cells(chunks, name, own) for name, own in columns.items()})
    csv.write_csv(table, file, csv.WriteOptions(include_header=False, delimiter=delimiter))
