"""Times lazy MLX work by a clock that a test can replace."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import mlx.core as mx

type Work = Callable[[], Any]
"""Builds a tree of arrays, which the stopwatch evaluates."""

_MOST_REPEATS = 20


@dataclass(frozen=True)
class Stopwatch:
    """``clock`` gives seconds. Each timing lasts about ``sample`` seconds, or one run if longer."""

    clock: Callable[[], float] = perf_counter
    sample: float = 0.02
    rounds: int = 3

    def _seconds(self, work: Work, repeats: int) -> float:
        """Several runs share one evaluation, so that waiting for the GPU is paid for once."""
        start = self.clock()
        mx.eval([work() for _ in range(repeats)])
        return max(self.clock() - start, 1e-9) / repeats

    def race[K](self, works: Mapping[K, Work]) -> dict[K, float]:
        """Each work's median seconds, over rounds in which they take turns."""
        repeats = {}
        for name, work in works.items():
            mx.eval(work())  # compiles it
            repeats[name] = max(1, min(int(self.sample / self._seconds(work, 1)), _MOST_REPEATS))
        samples = [
            {name: self._seconds(work, repeats[name]) for name, work in works.items()}
            for _ in range(self.rounds)
        ]
        return {name: statistics.median(sample[name] for sample in samples) for name in works}
