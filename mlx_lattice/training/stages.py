"""Threads and queues, by which the stages of some work overlap."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import copy_context
from itertools import cycle, repeat
from typing import Any

import mlx.core as mx

from ..core.types import integer

WAITING = "waiting"
"""The name in ``Stages.seconds`` of the time for which the calling thread waited for input."""

_END: Any = object()


@contextmanager
def _worker() -> Iterator[ThreadPoolExecutor]:
    with ThreadPoolExecutor(1) as worker:
        try:
            yield worker
        finally:
            # Evaluating gives a thread a stream on the default device, which would outlive it.
            with suppress(RuntimeError):  # the interpreter is ending
                worker.submit(mx.clear_streams)


def prefetch[K, T](
    make: Callable[[K], T], keys: Iterable[K], ahead: int = 2, threads: int = 1
) -> Generator[T]:
    """``make(key)`` for each key in order, worked out up to ``ahead`` early on other threads.

    Args:
        make: Makes one item.
        keys: One key for each item.
        ahead: The number of items that may be waiting, for each thread.
        threads: The number of threads, which take the keys in turn.
    """
    pending: deque[Future[T]] = deque()
    with ExitStack() as stack:
        workers = [stack.enter_context(_worker()) for _ in range(integer(threads, "threads", 1))]
        try:
            for key, worker in zip(keys, cycle(workers)):
                pending.append(worker.submit(copy_context().run, make, key))
                if len(pending) > ahead * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for unwanted in pending:
                unwanted.cancel()


class Stages(ExitStack):
    """Gives each stage of a pipeline a thread. Leaving the ``with`` block stops them all.

    Attributes:
        seconds: The time for which each stage was busy, without its waits for other stages.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seconds = defaultdict[str, float](float)
        self._is_stopped = False
        self._running = threading.local()
        self._workers: dict[str, ThreadPoolExecutor] = {}
        self._latest: dict[str, Future[None]] = {}

    def __exit__(self, *error: Any) -> bool | None:
        self._is_stopped = True
        return super().__exit__(*error)

    def while_running[T](self, items: Iterable[T]) -> Iterator[T]:
        """The items, for a long loop that must end soon after the pipeline has."""
        for item in items:
            if self._is_stopped:
                raise CancelledError
            yield item

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Count the block's time for this stage."""
        self._running.name = name
        start = time.perf_counter()
        try:
            yield
        finally:
            self._running.name = None
            self.seconds[name] += time.perf_counter() - start

    def ahead[T](self, name: str, items: Iterator[T]) -> Iterator[T]:
        """The items, each made on the stage's thread while the one before it is in use."""

        def make(_: None) -> T:
            with self.timing(name):
                return _END if self._is_stopped else next(items, _END)

        made = self.enter_context(closing(prefetch(make, repeat(None), 1)))

        def take() -> T:
            start = time.perf_counter()
            item = next(made, _END)
            waited = time.perf_counter() - start
            if taker := getattr(self._running, "name", None):
                self.seconds[taker] -= waited
            else:
                self.seconds[WAITING] += waited
            return item

        return iter(take, _END)

    def behind(self, name: str, work: Callable[[], None]) -> None:
        """Start work on the stage's thread, once its earlier work is done."""

        def run() -> None:
            with self.timing(name):
                work()

        self.finish(name)
        if name not in self._workers:
            self._workers[name] = self.enter_context(_worker())
        self._latest[name] = self._workers[name].submit(copy_context().run, run)

    def finish(self, name: str) -> None:
        """Wait for the work that ``behind`` started, and raise its error."""
        if name in self._latest:
            self._latest.pop(name).result()
