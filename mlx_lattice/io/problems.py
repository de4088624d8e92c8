"""How readers and writers complain."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


class FileError(ValueError):
    """An error whose message names its file already."""


class Loss(FileError):
    """A write would go without something. The ``cause`` says what, and may be some ``fields``."""

    def __init__(self, path: Path, what: str, fields: Sequence[str] = ()) -> None:
        super().__init__(path, what, fields)  # all three, so that it can be pickled
        self.cause, self.fields = f"{path} would be written without {what}", fields

    def __str__(self) -> str:
        return f"{self.cause}; write another file or format, or pass `lossy=True`"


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
    except FileError:
        raise
    except (KeyboardInterrupt, SystemExit, GeneratorExit, MemoryError, ImportError, Warning):
        raise
    except BaseException as error:  # each library has its own, and a Rust panic is no Exception
        if isinstance(error, OSError) and error.errno not in (None, 22):  # 22: a wild seek
            raise
        cause = " ".join(str(error).split())
        if type(error) is not ValueError:
            cause = f"{foreign} ({type(error).__name__}: {cause})"
        raise FileError(f"{prefix}: {cause}") from error


@contextmanager
def naming(path: Path | None) -> Iterator[None]:
    """Put the scan's name on a ValueError from the block."""
    try:
        yield
    except ValueError as error:
        if path is None or isinstance(error, FileError):
            raise
        raise FileError(f"{path}: {error}") from None
