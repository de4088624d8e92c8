"""The points that a writer is given: in pieces, which it may have to look through first."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import IO, Any

from ..clouds.cloud import PointCloud, joined, range_of
from ..clouds.description import Range
from ..kernels import warn
from .problems import Loss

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
        name: ("text" if v.dtype.kind in "SUT" else v.dtype.name, *v.shape[1:])
        for name, v in cloud.fields.items()
    }


def _checked(chunk: PointCloud) -> PointCloud:
    if not isinstance(chunk, PointCloud):
        raise ValueError(f"expected a PointCloud, got {type(chunk).__name__}")
    return replace(chunk)  # anew, since its fields may have been changed


class Chunks:
    """Clouds with the same fields, on their way to ``path``. ``first`` stands for all of them."""

    def __init__(self, source: Iterable[PointCloud], path: Path, lossy: bool) -> None:
        self._source, self.path, self._lossy = source, path, lossy
        self._spool: IO[bytes] | None = None
        self._steps: list[Callable[[PointCloud], PointCloud]] = []
        self._losses: dict[str, None] = {}
        rest = iter(source)
        self._once = rest is source
        if (first := next(rest, None)) is None:
            raise ValueError("expected at least one chunk, which may be empty")
        self.first = self._given = _checked(first)
        self._begun: Iterator[PointCloud] | None = chain([first], rest)

    def apply(self, step: Callable[[PointCloud], PointCloud]) -> None:
        """From now on, every chunk goes through this step too."""
        self._steps.append(step)
        self.first = step(self.first)

    def lose(self, what: str, fields: Sequence[str] = ()) -> None:
        """Refuse to go without something, unless the caller allows that."""
        if not self._lossy:
            raise Loss(self.path, what, fields)
        self._losses[what] = None

    def _as_given(self) -> Iterator[PointCloud]:
        begun, self._begun = self._begun, None
        for chunk in map(_checked, self._replayed() if self._spool else begun or self._source):
            if odd := _kinds(chunk).items() ^ _kinds(self._given).items():
                raise ValueError(f"the chunks differ in their field {min(odd)[0]!r}")
            yield chunk

    def __iter__(self) -> Iterator[PointCloud]:
        for chunk in self._as_given():
            yield reduce(lambda cloud, step: step(cloud), self._steps, chunk)

    def _replayed(self) -> Iterator[PointCloud]:
        assert self._spool
        self._spool.seek(0)
        while part := pickle.load(self._spool):
            yield replace(self._given, xyz=part[0], fields=part[1])

    def ahead(self) -> Iterator[PointCloud]:
        """A pass that leaves another possible. What can be read only once is kept on the disk."""
        if self._once and self._begun:
            spool = tempfile.TemporaryFile(dir=self.path.parent)  # noqa: SIM115
            for chunk in self._as_given():
                pickle.dump((chunk.xyz, chunk.fields), spool)
            pickle.dump(None, spool)
            self._spool = spool
        yield from self

    def range_of(self, role: str) -> Range | None:
        return range_of(role, self.first, self.ahead())

    def whole(self) -> PointCloud:
        return joined(self)

    def report(self) -> None:
        for loss in self._losses:
            warn(f"{self.path.name} is written without {loss}")

    def close(self) -> None:
        if self._spool:
            self._spool.close()
