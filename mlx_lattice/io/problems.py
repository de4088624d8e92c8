"""How readers and writers complain."""

from collections.abc import Iterator
from contextlib import contextmanager


def check_size(promised: int, available: int, what: str) -> None:
    if promised > available:
        raise ValueError(
            f"it is truncated, or its header is wrong: {what} need {promised} bytes, "
            f"but {max(available, 0)} remain"
        )


@contextmanager
def explained(prefix: str, foreign: str) -> Iterator[None]:
    """Turn whatever a library raises into a ValueError, which starts with ``prefix``."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, GeneratorExit, MemoryError, ImportError, Warning):
        raise
    except BaseException as error:  # each library has its own, and a Rust panic is no Exception
        if isinstance(error, OSError) and error.errno not in (None, 22):  # 22: a wild seek
            raise
        cause = " ".join(str(error).split())
        if type(error) is not ValueError:
            cause = f"{foreign} ({type(error).__name__}: {cause})"
        raise ValueError(cause if cause.startswith("cannot ") else f"{prefix}: {cause}") from error
