"""Variable-length records, which come back byte for byte unless they were changed."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ...clouds.description import MARK
from ...kernels import warn
from ..problems import check_size

WAVEFORMS = ("LASF_Spec", 65535)
EXTRA_BYTES = ("LASF_Spec", 4)
NOTES = (MARK, 1)

_HEADS = {False: struct.Struct("<2s16sHH32s"), True: struct.Struct("<2s16sHQ32s")}
_LARGE = 2**24  # bytes


def kind_of(record: Any) -> tuple[str, int]:
    return record.user_id, record.record_id


def as_bytes(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode()


def _identity(path: Path) -> tuple[int, ...]:
    status = os.stat(path) if path.exists() else None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else ()


class LeftInFile:
    """A large extended record that stays in its file, so that streaming needs no room for it."""

    def __init__(self, record: Any, path: Path, start: int, length: int) -> None:
        self.user_id, self.record_id = kind_of(record)
        self.description, self.length = record.description, length
        self._path, self._start, self._identity = path.resolve(), start, _identity(path)

    def is_lost(self) -> bool:
        return _identity(self._path) != self._identity

    def blocks(self) -> Iterator[bytes]:
        with open(self._path, "rb") as file:
            file.seek(self._start)
            for done in range(0, self.length, _LARGE):
                yield file.read(min(_LARGE, self.length - done))

    def record_data_bytes(self) -> bytes:
        return b"".join(self.blocks())


def read_record(file: BinaryIO, end: int, extended: bool, leave_in: Path | None = None) -> Any:
    """The record at the file's position, which must lie before ``end``."""
    from laspy.vlrs.known import vlr_factory
    from laspy.vlrs.vlr import VLR

    head, what = _HEADS[extended], "the extended records" if extended else "the header's records"
    check_size(file.tell() + head.size, end, what)
    reserved, user, number, length, text = head.unpack(file.read(head.size))
    check_size(file.tell() + length, end, what)
    user, text = user.split(b"\0")[0], text.split(b"\0")[0]
    record = VLR(user.decode("latin-1"), number, text.decode() if text.isascii() else text)
    if leave_in and length > _LARGE:
        return LeftInFile(record, leave_in, file.seek(length, 1) - length, length)
    data = record.record_data = file.read(length)
    known = vlr_factory(record)
    try:
        known.as_read = reserved, known.record_data_bytes(), data
    except NotImplementedError:  # COPC's, which are not written again
        pass
    except (ValueError, struct.error):  # laspy could not write it again
        return record
    return known


def write_record(file: BinaryIO, record: Any, extended: bool) -> bool:
    """Whether it could be written."""
    reserved, parsed, original = getattr(record, "as_read", (b"", b"", b""))
    if not isinstance(record, LeftInFile):
        data = record.record_data_bytes()
        data = original if data == parsed else data
        length, blocks = len(data), iter([data])
    elif record.is_lost():
        warn(f"the record {kind_of(record)} is left out, because the file that held it has changed")
        return False
    else:
        length, blocks = record.length, record.blocks()
    if not extended and length > 65535:
        raise ValueError(f"the record {kind_of(record)} is over 65,535 bytes; move it to evlrs")
    user, text = record.user_id.encode("latin-1"), as_bytes(record.description)
    file.write(_HEADS[extended].pack(reserved, user, record.record_id, length, text))
    file.writelines(blocks)
    return True
