"""Writes points as text, in the shortest digits that read back exactly."""

import csv
import io
from pathlib import Path
from typing import BinaryIO

from ..chunks import Chunks
from ..columns import conventional_names


def write(file: BinaryIO, chunks: Chunks, path: Path) -> None:
    """With a header, unless the names go without saying."""
    cloud, suffix = chunks.whole(), path.suffix.lower()
    columns = {n: v if v.dtype.kind in "iuf" else v.astype(str) for n, v in cloud.columns().items()}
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
