"""Runs our own cases on the first release, which is installed in an environment of its own."""

import sys
from typing import Any

from .timing import ROOT, serve, timer


class Release:
    def prepare(self, source: str, case: str, *arguments: Any) -> None:
        from . import cases

        self._work = getattr(cases, case)(cases.Scan.named(source), *arguments)[0]
        self._work()

    def time(self, threads: int) -> float:
        import mlx_lattice

        mlx_lattice.set_num_threads(threads)
        return timer(self._work)()


if __name__ == "__main__":
    sys.path.remove(str(ROOT))  # where the present source lies
    serve(Release())
