"""Arrays kept in a temporary file, which has no name and so outlives no process."""

import os
import tempfile
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...kernels import Array


class Place(NamedTuple):
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Store:
    """Arrays are added and never changed. A copy shares the file, and a pickle holds its bytes."""

    def __init__(self, folder: Path | None = None, data: bytes = b"") -> None:
        self._folder = folder or tempfile.gettempdir()
        self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        self._size = 0
        weakref.finalize(self, self._file.close)
        self.add(np.frombuffer(data, np.uint8))

    def add(self, values: Array) -> Place:
        place = Place(self._size, values.dtype, values.shape)
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        try:
            while (done := self._size - place.offset) < len(data):
                self._size += os.pwrite(
                    self._file.fileno(), data[done : done + 2**30].data, self._size
                )
        except OSError as error:
            cause = f"{error.strerror}: cannot keep the scans' points in {self._folder}"
            hint = "; free some room, or set TMPDIR" * (self._folder == tempfile.gettempdir())
            raise OSError(error.errno, cause + hint) from None
        return place

    def __getitem__(self, place: Place) -> Array:
        """A view of the file. The pages that it touches are let go with it."""
        if not np.prod(place.shape):
            return np.zeros(place.shape, place.dtype)
        return np.asarray(np.memmap(self._file, place.dtype, "r", place.offset, place.shape))

    def __deepcopy__(self, _: Any) -> "Store":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (None, self[Place(0, np.dtype("u1"), (self._size,))].tobytes())
