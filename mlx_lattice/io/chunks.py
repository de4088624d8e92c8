"""The points that a writer is given: in pieces, which it may have to look through first."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO, Any

from .cloud import PointCloud, joined
from .colour import brightest, has_colour, white_by_type, white_by_values

POINTS = 500_000
"""In a chunk, unless the caller says otherwise."""


class Repeatable[T]:
    """An iterable that calls ``start`` for every pass."""

    def __init__(self, start: Callable[[], Iterator[T]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[T]:
        return self._start()


def pieces(cloud: PointCloud, points: int = POINTS) -> Iterator[PointCloud]:
    """At least one, even of an empty cloud."""
    for begin in range(0, max(len(cloud), 1), points):
        yield cloud.select(slice(begin, begin + points))


def _kinds(cloud: PointCloud) -> dict[str, Any]:
    return {
        name: ("text" if v.dtype.kind in "SU" else v.dtype.name, *v.shape[1:])
        for name, v in cloud.fields.items()
    }


class Chunks:
    """Clouds with the same fields. ``first`` stands for all in its header and its types."""

    def __init__(
        self, source: Iterable[PointCloud], folder: Path, fit: Callable[[PointCloud], PointCloud]
    ) -> None:
        self._source, self._folder, self._fit = source, folder, fit
        self._spool: IO[bytes] | None = None
        rest = iter(source)
        self._once = rest is source
        if (first := next(rest, None)) is None:
            raise ValueError("expected at least one chunk, which may be empty")
        self.first = self._fitted(first)
        self._begun: Iterator[PointCloud] | None = chain([first], rest)

    def _fitted(self, chunk: PointCloud) -> PointCloud:
        if not isinstance(chunk, PointCloud):
            raise ValueError(f"expected a PointCloud, got {type(chunk).__name__}")
        return self._fit(replace(chunk))  # checked anew, since its fields may have been changed

    def __iter__(self) -> Iterator[PointCloud]:
        begun, self._begun = self._begun, None
        for chunk in map(self._fitted, self._replayed() if self._spool else begun or self._source):
            if odd := _kinds(chunk).items() ^ _kinds(self.first).items():
                raise ValueError(f"the chunks differ in their field {min(odd)[0]!r}")
            yield chunk

    def _replayed(self) -> Iterator[PointCloud]:
        assert self._spool
        self._spool.seek(0)
        while part := pickle.load(self._spool):
            yield replace(self.first, xyz=part[0], fields=part[1])

    def ahead(self) -> Iterator[PointCloud]:
        """A pass that leaves another possible. What can be read only once is kept on the disk."""
        if self._once and self._begun:
            spool = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            for chunk in self:
                pickle.dump((chunk.xyz, chunk.fields), spool)
            pickle.dump(None, spool)
            self._spool = spool
        return iter(self)

    def white(self) -> int | None:
        """The value of white in the colours, or None if there are none that we can tell."""
        if not has_colour(self.first):
            return None
        if hasattr(self.first.header, "point_format") and white_by_type(self.first) == 65535:
            # Many LAS files hold 8 bits in their 16.
            dim = brightest(self.first) <= 255 and 0 < max(map(brightest, self.ahead())) <= 255
            return 255 if dim else 65535
        return white_by_type(self.first) or white_by_values(self.ahead())

    def whole(self) -> PointCloud:
        return joined(self)

    def close(self) -> None:
        if self._spool:
            self._spool.close()
