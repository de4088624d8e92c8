"""Parquet and Feather, through Arrow. A table has a column for each field."""

from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..clouds.cloud import PointCloud
from ..clouds.description import MARK, Description, notes_for, with_notes
from .chunks import Chunks
from .columns import from_columns
from .options import ReadOptions
from .records import as_text


def read(path: Path, options: ReadOptions) -> PointCloud:
    import pyarrow as pa
    from pyarrow import parquet

    is_parquet, columns, unread = path.suffix.lower() == ".parquet", [], []
    with pa.OSFile(str(path)) as file:
        reader = parquet.ParquetFile(file).read if is_parquet else pa.ipc.open_file(file).read_all
        table = reader()
    table.validate(full=True)
    if options.width not in (None, table.num_columns):
        raise ValueError(f"it has {table.num_columns} columns, not the {options.width} given")
    for name, column in zip(options.names or table.column_names, table.columns):
        kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        has_gaps = pa.types.is_integer(kind) and column.null_count  # so it would become floats
        is_code = has_gaps and (np.abs(column.cast(kind).to_numpy()) >= 2**53).any()
        if is_code or kind in (pa.string(), pa.large_string(), pa.string_view()):
            columns.append((name, as_text(column.cast(pa.large_string()).fill_null("").to_numpy())))
        elif pa.types.is_fixed_size_list(kind) and not column.null_count:
            values = column.combine_chunks().flatten().to_numpy(zero_copy_only=False)
            columns.append((name, values.reshape(len(column), kind.list_size)))
        elif (values := column.cast(kind).to_numpy()).dtype.hasobject:
            unread.append(f"column {name!r}")
        else:
            columns.append((name, values))
    notes = (table.schema.metadata or {}).get(MARK.encode())
    described = with_notes(Description(unread=tuple(unread)), notes)
    return replace(from_columns(columns), description=described)


def write(file: BinaryIO, chunks: Chunks) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    cloud = chunks.whole()
    notes = notes_for(cloud.frame, cloud.description.model)
    columns = {
        name: pa.array(np.asarray(values, "T").tolist(), "string")
        if values.dtype.kind in "SUT"
        else values
        for name, values in cloud.columns().items()
    }
    table = pa.table(columns, metadata={MARK: notes} if notes else None)
    if chunks.path.suffix.lower() == ".parquet":
        parquet.write_table(table, file)
    else:
        with pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)
