"""What a cloud's numbers mean, whichever format they came in."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from .crs import Frame, frame_in_text

type Range = tuple[float, float]

MARK = "mlx-lattice"
"""Starts our notes in a file, or is their key."""

_LINE = 200  # characters; some readers of PLY take no long comment


class Model(msgspec.Struct, frozen=True):
    """The model that labelled a scan: its ``name``, its ``checksum``, and its ``classes``.

    It filled ``label_field``, and ``confidence_field`` if that is not empty. In the classes
    ``copied``, the scan's own marks of noise stand among its labels.
    """

    name: str
    checksum: str
    classes: tuple[int, ...]
    label_field: str = ""
    confidence_field: str = ""
    copied: tuple[int, ...] = ()


class Role(NamedTuple):
    """The ``fields`` that play a role, and the ``range`` of their values, or None."""

    fields: tuple[str, ...]
    range: Range | None = None


@dataclass(frozen=True)
class Description:
    """What a file declares of its points. Readers fill it in, and writers keep to it.

    Args:
        frame: What the positions mean, unless it is None and a LAS header says that.
        ranges: For ``'colour'`` and ``'intensity'``: the type of the values, and their range or
            None if only the values tell it. It stops counting once the fields have another type.
        model: The model that labelled the points.
        source: The file that was read.
        unread: What that file holds besides, such as faces.
        version: The version of its format, in words.
        extent: The lowest corner, the highest corner and the number of points that it promises.
        step: The coarsest step in which it stores positions, or 0.
    """

    frame: Frame | None = None
    ranges: Mapping[str, tuple[Any, Range | None]] = field(default_factory=dict)
    model: Model | None = None
    source: Path | None = None
    unread: tuple[str, ...] = ()
    version: str = ""
    extent: tuple[Any, Any, int] | None = None
    step: float = 0.0


class _Notes(msgspec.Struct, omit_defaults=True):
    version: int
    crs: str = ""
    model: Model | None = None


def notes_for(frame: Frame | None, model: Model | None) -> str:
    """JSON for a format that has room for text; empty if there is nothing to note."""
    notes = _Notes(1, frame.wkt() if frame and any(frame) else "", model)
    return msgspec.json.encode(notes).decode() if notes.crs or model else ""


def with_notes(description: Description, text: str | bytes | None) -> Description:
    notes = msgspec.json.decode(text, type=_Notes) if text else _Notes(1)
    if notes.version != 1:
        raise ValueError(f"its notes have version {notes.version}; upgrade mlx-lattice")
    frame = frame_in_text(notes.crs) if notes.crs else description.frame
    return replace(description, frame=frame, model=notes.model)


def as_comments(notes: str) -> list[str]:
    """Short lines of ASCII, in which no reader finds a word of its own header."""
    escaped = notes.encode("unicode_escape").decode().replace(" ", r"\x20")
    return [f"{MARK} {escaped[begin : begin + _LINE]}" for begin in range(0, len(escaped), _LINE)]


def in_comments(lines: Iterable[str]) -> str:
    parts = (words[2] for words in map(str.split, lines) if len(words) == 3 and words[1] == MARK)
    return "".join(parts).encode().decode("unicode_escape")
