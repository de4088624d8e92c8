"""Arrays kept in memory, or in a temporary file, which has no name and so outlives no process."""

import os
import tempfile
import weakref
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ..kernels import Array


class _OnDisk(NamedTuple):
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


type Stored = Array | _OnDisk


class Store:
    """Arrays are added and never changed. A copy shares the file, and a pickle holds its bytes.

    The first ``in_memory`` bytes need no file. ``size`` counts those in the file.
    """

    def __init__(self, folder: Path | None = None, in_memory: float = 0, data: bytes = b"") -> None:
        self._folder, self._room = folder, in_memory
        self._file: IO[bytes] | None = None
        self.size = 0
        self.add(np.frombuffer(data, np.uint8))

    def _append(self, data: Array) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        while len(data):
            written = os.pwrite(self._file.fileno(), data[: 2**30].data, self.size)
            self.size += written
            data = data[written:]

    def add(self, values: Array) -> Stored:
        if values.nbytes <= self._room:
            self._room -= values.nbytes
            return values
        stored = _OnDisk(self.size, values.dtype, values.shape)
        try:
            self._append(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
        except OSError as error:
            where = self._folder or f"{tempfile.gettempdir()}; free some room, or set TMPDIR"
            cause = f"{error.strerror}: cannot keep the scans' points in {where}"
            raise OSError(error.errno, cause) from None
        return stored

    def __getitem__(self, stored: Stored) -> Array:
        """The array, or a view of the file. The pages that a view touches are let go with it."""
        if isinstance(stored, np.ndarray):
            return stored
        assert self._file
        return np.asarray(np.memmap(self._file, stored.dtype, "r", stored.offset, stored.shape))

    def __deepcopy__(self, _: Any) -> "Store":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        whole = _OnDisk(0, np.dtype("u1"), (self.size,))
        return Store, (None, 0, self[whole].tobytes() if self.size else b"")
