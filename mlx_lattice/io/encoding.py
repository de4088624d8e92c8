"""Bytes as text."""

from pathlib import Path
from typing import TextIO

# Other code pages cannot be told apart by the few words of a scan, and differ only in those words.
_USUAL = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def encoding_of(data: bytes) -> str:
    import chardet

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_USUAL)
    return found["encoding"] or "utf-8"


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    return open(path, encoding=encoding or encoding_of(path.read_bytes()), errors="replace")


def decode(data: bytes, encoding: str | None = None) -> str:
    return data.decode(encoding or encoding_of(data), "replace").removeprefix("\ufeff")
