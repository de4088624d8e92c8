"""The Metal back end behind a first-use check, because Apple's compiler may disagree with ours.

Each variant is compiled and compared with the CPU on a tiny case, once per process. The case is
made of constants, which MLX evaluates even inside ``mx.grad`` and ``mx.compile``.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, cast

import mlx.core as mx
import numpy as np

from ...advice import warn
from .. import KERNELS, Backend, cpu, portable
from . import tuning
from .probes import probes
from .variants import Problem, Variant, candidates, problem_of, runner

_TOLERANCE = {mx.float32: 1e-4, mx.float16: 4e-3, mx.bfloat16: 3e-2}
_OF_MLX = "matmul", "gather_mm", "segmented_mm"


class Call(NamedTuple):
    """A convolution kernel that ran. Its ``problem`` is None if there is nothing to tune."""

    problem: Problem | None
    variant: Variant
    operands: tuple[Any, ...]


_lock = threading.RLock()
_passed: set[Variant] = set()
_failed: dict[Variant, str] = {}
_warned: set[Variant] = set()
_watcher: ContextVar[Callable[[Call], None] | None] = ContextVar("watcher", default=None)
_unchecked: ContextVar[set[Variant] | None] = ContextVar("unchecked", default=None)


def failures() -> dict[str, str]:
    """The variants that failed their check, with the cause."""
    return {str(variant): cause for variant, cause in _failed.items()}


@contextmanager
def watching(watcher: Callable[[Call], None]) -> Iterator[None]:
    """Report each convolution kernel that this thread runs on Metal inside the block."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def _tolerance(variant: Variant) -> float:
    # On an M5, MLX's own float32 products keep 10 bits of each operand unless that is turned off.
    if variant.name in _OF_MLX and os.environ.get("MLX_ENABLE_TF32") != "0":
        return max(_TOLERANCE[variant.dtype], _TOLERANCE[mx.float16])
    return _TOLERANCE[variant.dtype]


def _on_cpu(kernel: str, operands: tuple[Any, ...]) -> Any:
    # The default device is the whole process's, so it is changed only where that is needed.
    with mx.stream(mx.Device(mx.cpu)) if cpu.available is portable else nullcontext():
        return getattr(cpu.available, kernel)(*operands)


type _Pairs = list[tuple[mx.array, mx.array]]


def _tried(variant: Variant) -> _Pairs:
    """The variant's results on its tiny cases, beside the CPU's. They are not yet evaluated."""
    pairs = []
    for operands in probes(variant):
        results = runner(variant)(*operands), _on_cpu(variant.kernel, operands)
        for got, want in zip(*(r if isinstance(r, tuple) else (r,) for r in results), strict=True):
            pairs.append((got.astype(mx.float32), want.astype(mx.float32)))
    return pairs


def compare(*variants: Variant) -> None:
    """Raise whatever the variants do on their tiny cases, or ArithmeticError for a wrong result."""
    tried = list(map(_tried, variants))
    mx.eval(tried)  # here a compiler error is an exception
    for variant, pairs in zip(variants, tried):
        for got, want in (map(np.array, pair) for pair in pairs):
            error = np.abs(got - want) / (1 + np.abs(want))
            if got.shape != want.shape or not (error <= _tolerance(variant)).all():
                raise ArithmeticError(f"it differs from the CPU by {error.max():.3g}")


def _fault_of(*variants: Variant) -> Exception | None:
    mx.synchronize()  # an error of earlier work is the caller's, and not a variant's
    try:
        compare(*variants)
    except Exception as error:  # whatever went wrong, they are not to be trusted
        return error
    _passed.update(variants)
    return None


def passes(variant: Variant) -> bool:
    with _lock:
        if variant not in _passed and variant not in _failed and (error := _fault_of(variant)):
            _failed[variant] = f"with {variant.dtype}: {type(error).__name__}: {error}"
        return variant in _passed


def _all_pass(variants: set[Variant]) -> bool:
    with _lock:
        return not variants or _fault_of(*variants) is None


def checked_together[T](build: Callable[[], T], undo: Callable[[T], None] | None = None) -> T:
    """``build()``, with the variants that it is the first to use checked at its end, in one wait.

    If one fails, the result is given to ``undo``, and built again with each checked as it comes.
    """
    unchecked: set[Variant] = set()
    token = _unchecked.set(unchecked)
    try:
        result = build()
    except Exception:
        if _all_pass(unchecked):
            raise
    else:
        if _all_pass(unchecked):
            return result
        if undo:
            undo(result)
    finally:
        _unchecked.reset(token)
    return build()


def _first_sound(variants: tuple[Variant, ...], strict: bool) -> Variant | None:
    """The first variant that passes. Each failure before it is reported once."""
    sound = next(filter(passes, variants), None)
    failed = variants[: variants.index(sound)] if sound else variants
    if not failed:
        return sound
    message = f"the Metal kernel {str(failed[0])!r} failed its self-check {_failed[failed[0]]}"
    if strict and not sound:
        raise RuntimeError(message)
    if not _warned.issuperset(failed):
        _warned.update(failed)
        heir = f"The variant {sound.name!r}" if sound else "The slower portable path"
        advice = f"{heir} takes over. Please report `mlx-lattice doctor --json`."
        warn(f"{message}. {advice}")
    return sound


def _run(strict: bool, kernel: str, *operands: Any) -> Any:
    variants, problem, watcher = candidates(kernel, *operands), None, None
    if not variants:
        return getattr(portable, kernel)(*operands)
    if variants[0].name and ((watcher := _watcher.get()) or tuning.winners()):
        problem = problem_of(kernel, *operands)
        if problem and (winner := tuning.winners().get(str(problem))):
            variants = tuple(sorted(variants, key=lambda variant: variant.name != winner))
    variant: Variant | None = variants[0]
    if variants[0] not in _passed:
        unchecked = _unchecked.get()
        if unchecked is None or variants[0] in _failed:
            variant = _first_sound(variants, strict)
        else:
            unchecked.add(variants[0])
    if variant is None:
        return getattr(portable, kernel)(*operands)
    if watcher:
        watcher(Call(problem, variant, operands))
    return runner(variant)(*operands)


class _Checked:
    def __init__(self, strict: bool) -> None:
        for kernel in KERNELS:
            setattr(self, kernel, partial(_run, strict, kernel))


STRICT, FORGIVING = cast(Backend, _Checked(True)), cast(Backend, _Checked(False))
