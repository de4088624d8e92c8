"""Puts a scan's name on the errors and the warnings about it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ...io.storage import PathLike
from ...kernels import warn

_SCAN = ContextVar[PathLike | None]("scan", default=None)


@contextmanager
def about_scan(path: PathLike) -> Iterator[None]:
    """Name the file in a ValueError from the block, and in ``warn_of_scan``."""
    token = _SCAN.set(path)
    try:
        yield
    except ValueError as error:
        raise ValueError(error if str(path) in str(error) else f"{path}: {error}") from None
    finally:
        _SCAN.reset(token)


def warn_of_scan(message: str) -> None:
    warn(f"{path}: {message}" if (path := _SCAN.get()) else message)
