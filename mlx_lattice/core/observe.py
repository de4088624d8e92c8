"""Lets export and ``summary`` watch the ops that a model calls."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

type Observer = Callable[[str, dict[str, Any], Any], None]
"""Receives an op's name, its arguments by name with defaults filled in, and its result."""

_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def is_observed() -> bool:
    return _observer.get() is not None


@contextmanager
def observing(observer: Observer | None) -> Iterator[None]:
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def observed[**P, R](op: Callable[P, R]) -> Callable[P, R]:
    """Report calls of ``op``, but not of the ops that it calls in turn."""

    @functools.wraps(op)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        observer = _observer.get()
        if observer is None:
            return op(*args, **kwargs)
        with observing(None):
            result = op(*args, **kwargs)
            bound = inspect.signature(op).bind(*args, **kwargs)
            bound.apply_defaults()
            observer(op.__name__, bound.arguments, result)
        return result

    return wrapper
