"""Bounds the work that waits behind tensors, which ``mx.eval`` cannot see into."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from .extension import native
from .values import start_evaluating

MOST_BYTES = 2**25
_BYTES_OF_A_NODE = 2**13  # so that a chain of tiny tensors is bounded too


class _Backlog(threading.local):
    def __init__(self) -> None:
        self.arrays: list[weakref.ref[mx.array]] = []
        self.bytes = 0
        self.paused = False
        self.is_main = threading.current_thread() is threading.main_thread()


_backlog = _Backlog()


def _start(array: mx.array) -> None:
    try:
        start_evaluating(array)
    except RuntimeError as error:
        if "in current thread" not in str(error):  # that one is another thread's to evaluate
            raise


def note_pending(array: mx.array) -> None:
    """Note the values of a new tensor. After ``MOST_BYTES`` of them, those still held are begun.

    The newest stays lazy, so that it may still overwrite its input.
    """
    backlog = _backlog
    if backlog.paused or (native is not None and native.in_transform()):
        return
    if not backlog.is_main:
        _start(array)  # MLX ties a lazy array to its thread, so a loader's could not be used
        return
    if backlog.bytes > MOST_BYTES:
        earlier, backlog.arrays, backlog.bytes = backlog.arrays, [], 0
        for reference in earlier:
            if (held := reference()) is not None:
                _start(held)
    backlog.arrays.append(weakref.ref(array))
    backlog.bytes += array.nbytes + _BYTES_OF_A_NODE


def start_newest() -> None:
    """Begin the newest tensor's work, so that the device is busy while the host builds a table."""
    if _backlog.arrays and not _backlog.paused and (held := _backlog.arrays[-1]()) is not None:
        _start(held)


@contextmanager
def staying_lazy() -> Iterator[None]:
    """Inside the block, no tensor of this thread begins to evaluate by itself."""
    before, _backlog.paused = _backlog.paused, True
    try:
        yield
    finally:
        _backlog.paused = before
