"""Interleaved timing, and peers that live in another Python environment."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parents[1]

Timer = Callable[[], float]
# The work, its times in seconds, and its ratios.
Row = tuple[str, dict[str, float], dict[str, float]]


def timer(work: Callable[[], Any], least: float = 0.1) -> Timer:
    """The median of as many calls as fit in ``least`` seconds, and at least one."""

    def measure() -> float:
        samples: list[float] = []
        while sum(samples) < least:
            start = time.perf_counter()
            work()
            samples.append(time.perf_counter() - start)
        return statistics.median(samples)

    return measure


def interleave(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    """Each contender's median over rounds in which they take turns."""
    samples = [{name: measure() for name, measure in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in timers}


def geometric_mean(values: Iterable[float]) -> float:
    return statistics.geometric_mean(values)


def check_agreement(what: str, ours: Any, theirs: Any, tolerance: float = 1e-3) -> None:
    ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    if (
        ours.shape != theirs.shape
        or not np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max()
    ):
        raise SystemExit(f"{what}: the outputs disagree, so their times mean nothing")


class Peer:
    """A module that runs ``serve`` in another interpreter."""

    def __init__(self, python: Path, module: str) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            [python, "-m", module], stdin=pipe, stdout=pipe, text=True, cwd=ROOT
        )

    def __call__(self, method: str, *arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise SystemExit("the peer stopped; its error is above")
        return json.loads(reply)


def serve(target: object) -> None:
    """Answer a ``Peer`` by calling the methods of ``target``."""
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(target, method)(*arguments)), file=replies, flush=True)
