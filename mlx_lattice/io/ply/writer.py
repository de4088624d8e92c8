"""Writes binary PLY, a chunk at a time."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from ...kernels import warn
from ..chunks import Chunks
from ..colour import RGB
from ..records import Type, as_records, exact_type, one_word_names
from .header import NAMES, Header

_SIGNATURE = "comment Written by mlx-lattice"


def _types(chunks: Chunks) -> dict[str, Type]:
    """Viewers tell a colour's depth by its type."""
    types = {name: values.dtype for name, values in chunks.first.columns().items()}
    if (white := chunks.white()) in (255, 65535):
        names = (str(chunks.first.field_name(colour)) for colour in RGB)
        types |= dict.fromkeys(names, np.dtype("u1" if white == 255 else "u2"))
    for name in [name for name, kind in types.items() if kind.str[1:] not in NAMES]:
        parts = (chunk.columns()[name] for chunk in chunks.ahead())
        types[name] = exact_type(name, parts, ("i4", "u4", "f4", "f8"))
    return types


def write(file: BinaryIO, chunks: Chunks, path: Path) -> None:
    kept = chunks.first.header if isinstance(chunks.first.header, Header) else Header()
    if kept.omitted:
        warn(f"{path.name} gets the points alone, without the {', '.join(kept.omitted)}")
    types = _types(chunks)
    names = one_word_names(types)

    def header(count: int) -> bytes:
        lines = ["ply", "format binary_little_endian 1.0"]
        lines += [line for line in kept.comments if line != _SIGNATURE]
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
