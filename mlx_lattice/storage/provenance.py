"""Tells whether an output is ours, and whether it was made from the same source in the same way.

A hidden record beside each output holds the checksums of its recipe and of its bytes.
"""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from .files import remove_partial_files
from .records import file_checksum, read_json, write_json


class _Record(msgspec.Struct):
    recipe: str
    output: str | None  # until it is written, that of the file to be replaced
    is_written: bool


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


def _record_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.predicted")


class Provenance:
    """The records of outputs that are made in one ``way``. ``files_of`` lists a path's files."""

    def __init__(self, way: Any, files_of: Callable[[Path], list[Path]]) -> None:
        self._way, self._files_of = _digest(way), files_of
        self._recipes: dict[Path, str] = {}

    def _checksum(self, path: Path) -> str:
        return _digest([file_checksum(file) for file in self._files_of(path)])

    def recipe(self, source: Path) -> str:
        """Ask before the source is read, so that a change in between shows later."""
        if source not in self._recipes:
            self._recipes[source] = _digest([self._way, self._checksum(source)])
        return self._recipes[source]

    def is_finished(self, source: Path, output: Path) -> bool:
        """An output that something else wrote or changed is a FileExistsError."""
        if not output.exists():
            return False
        path = _record_path(output)
        record = read_json(path, _Record)[0] if path.exists() else None
        checksum = self._checksum(output)
        if record is None or (record.is_written and record.output != checksum):
            raise FileExistsError(
                f"{output} exists, and is not as predict left it; `overwrite=True` replaces it"
            )
        if record.recipe != self.recipe(source):
            return False
        if not record.is_written and record.output != checksum:  # killed just after it came
            self.write(source, output, is_written=True)
            return True
        return record.is_written

    def write(self, source: Path, output: Path, is_written: bool) -> None:
        """Before the output is written, to claim it, and again afterwards."""
        remove_partial_files(output.parent, _record_path(output).name)
        checksum = self._checksum(output) if output.exists() else None
        record = _Record(self.recipe(source), checksum, is_written)
        write_json(_record_path(output), msgspec.structs.asdict(record))
