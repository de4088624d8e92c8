"""The Metal back end behind a first-use check, because Apple's compiler may disagree with ours.

Each kernel is compiled and compared with the CPU on a tiny case, once per process and type. The
case is made of constants, which MLX evaluates even inside ``mx.grad`` and ``mx.compile``.
"""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import mlx.core as mx
import numpy as np

from . import Backend, metal, native, portable
from .probes import probes

_TOLERANCE = {mx.float32: 1e-4, mx.float16: 4e-3, mx.bfloat16: 3e-2}

_lock = threading.RLock()
_passed: set[tuple[str, mx.Dtype]] = set()
_failed: dict[str, str] = {}
_warned: set[str] = set()


def failures() -> dict[str, str]:
    """The kernels that failed their check, with the cause."""
    return dict(_failed)


def _compare(kernel: str, dtype: mx.Dtype) -> None:
    for arguments in probes(kernel, dtype):
        results = (getattr(backend, kernel)(*arguments) for backend in (metal, native))
        for pair in zip(*(r if isinstance(r, tuple) else (r,) for r in results), strict=True):
            mx.eval(*pair)  # here a compiler error is an exception
            got, want = (np.array(side.astype(mx.float32)) for side in pair)
            error = np.abs(got - want) / (1 + np.abs(want))
            if not (error <= _TOLERANCE[dtype]).all():
                raise ArithmeticError(f"it differs from the CPU by {error.max():.3g}")


def _check(kernel: str, dtype: mx.Dtype) -> None:
    with _lock:
        if kernel in _failed or (kernel, dtype) in _passed:
            return
        try:
            _compare(kernel, dtype)
        except Exception as error:  # whatever went wrong, the kernel is not to be trusted
            _failed[kernel] = f"with {dtype}: {type(error).__name__}: {error}"
        else:
            _passed.add((kernel, dtype))


def _variant(kernel: str, arguments: tuple[Any, ...]) -> mx.Dtype:
    """The type that the kernel's template is given."""
    if kernel == "event_product":
        return cast(mx.Dtype, (arguments[3] or arguments[4])[1].dtype)
    return mx.float32 if kernel == "random_product" else cast(mx.Dtype, arguments[0].dtype)


def _run(strict: bool, kernel: str, *arguments: Any) -> Any:
    dtype = _variant(kernel, arguments)
    if (kernel, dtype) not in _passed:
        _check(kernel, dtype)
    if kernel not in _failed:
        return getattr(metal, kernel)(*arguments)
    message = f"the Metal kernel {kernel!r} failed its self-check {_failed[kernel]}"
    if strict:
        raise RuntimeError(message)
    if kernel not in _warned:
        _warned.add(kernel)
        advice = "The slower portable path takes over. Please report `mlx-lattice doctor --json`."
        warnings.warn(f"{message}. {advice}", RuntimeWarning, stacklevel=2)
    return getattr(portable, kernel)(*arguments)


class _Checked:
    def __init__(self, strict: bool) -> None:
        self._strict = strict

    def __getattr__(self, kernel: str) -> Callable[..., Any]:
        return partial(_run, self._strict, kernel)


STRICT, FORGIVING = cast(Backend, _Checked(True)), cast(Backend, _Checked(False))
