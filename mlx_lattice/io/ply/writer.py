"""Writes binary PLY, a chunk at a time."""

from typing import BinaryIO

import numpy as np

from ...clouds.description import as_comments, in_comments, notes_for
from ...clouds.roles import TYPED_RANGES, fields_in_role
from ..chunks import Chunks
from ..columns import whole_within
from ..records import Type, as_records, exact_type
from .header import NAMES, Header

_SIGNATURE = "comment Written by mlx-lattice"


def _types(chunks: Chunks) -> dict[str, Type]:
    """Viewers tell a colour's depth by its type."""
    types = {name: values.dtype for name, values in chunks.first.columns().items()}
    names, limits = fields_in_role(chunks.first.fields, "colour"), chunks.range_of("colour")
    for kind in (kind for kind, own in TYPED_RANGES.items() if own == limits):
        parts = (chunk[name] for chunk in chunks.ahead() for name in names)
        if all(types[name].kind in "iu" for name in names) or whole_within(parts, 65535):
            types |= dict.fromkeys(names, np.dtype(kind))
    for name in [name for name, kind in types.items() if kind.str[1:] not in NAMES]:
        parts = (chunk.columns()[name] for chunk in chunks.ahead())
        types[name] = exact_type(name, parts, ("i4", "u4", "f4", "f8"))
    return types


def write(file: BinaryIO, chunks: Chunks) -> None:
    first, types = chunks.first, _types(chunks)
    kept = first.header.comments if isinstance(first.header, Header) else ()
    comments = [line for line in kept if line != _SIGNATURE and not in_comments([line])]
    notes = notes_for(first.frame, first.description.model)
    comments += [f"comment {line}" for line in as_comments(notes)]
    names = {name: name.replace(" ", "_") for name in types}

    def header(count: int) -> bytes:
        lines = ["ply", "format binary_little_endian 1.0", *comments]
        # The padding keeps the header's length the same for any count.
        lines += [_SIGNATURE + " " * (20 - len(str(count))), f"element vertex {count}"]
        lines += [f"property {NAMES[kind.str[1:]]} {names[name]}" for name, kind in types.items()]
        return "\n".join([*lines, "end_header\n"]).encode("ascii", "backslashreplace")

    count = 0
    file.write(header(count))
    for chunk in chunks:
        file.write(as_records(chunk.columns(), types).data)
        count += len(chunk)
    file.seek(0)
    file.write(header(count))
