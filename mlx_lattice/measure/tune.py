"""Finds the fastest Metal variant of each convolution in some networks."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from mlx import nn

from ..core.tensor import SparseTensor
from ..kernels import Call, candidates, passes, runner, tuning, use_backend, watching
from ..storage.files import write_bytes
from .timing import Stopwatch
from .workloads import gradients

LEAST_GAIN = 1.05  # below this, a difference may be noise, and the fixed rule stands


class Result(NamedTuple):
    """A problem, the fixed rule's variant, the one chosen, and each variant's seconds."""

    problem: str
    default: str
    winner: str
    seconds: dict[str, float]


def _calls(model: nn.Module, x: SparseTensor) -> list[Call]:
    calls: list[Call] = []
    with use_backend("metal"), watching(calls.append):
        gradients(model, x)
    return calls


def _race(call: Call, stopwatch: Stopwatch) -> Result:
    operands = call.operands
    sound = filter(passes, candidates(call.variant.kernel, *operands))
    seconds = stopwatch.race({v.name: partial(runner(v), *operands) for v in sound})
    default, fastest = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
    winner = fastest if seconds[default] > LEAST_GAIN * seconds[fastest] else default
    return Result(str(call.problem), default, winner, seconds)


def tune(work: Iterable[tuple[nn.Module, SparseTensor]], stopwatch: Stopwatch) -> Iterator[Result]:
    """Time each distinct problem of these models on these inputs, then store the winners.

    Earlier winners of other problems are kept. Only variants that pass their check take part.
    """
    path, timed = tuning.path(), {}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(
        path, tuning.encode(tuning.winners())
    )  # an unwritable file is found before the work
    for model, x in work:
        for call in _calls(model, x):
            if call.problem and str(call.problem) not in timed:
                result = _race(call, stopwatch)
                timed[result.problem] = result.winner
                yield result
    write_bytes(path, tuning.encode(tuning.winners() | timed))
    tuning.winners.cache_clear()
