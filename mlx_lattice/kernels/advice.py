"""The one kind of warning that this package gives."""

import os
import warnings
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


class LatticeWarning(UserWarning):
    """Tells of lost speed, or gives advice. The result is right all the same.

    ``warnings.simplefilter("ignore", mlx_lattice.LatticeWarning)`` silences every one.
    """


def warn(message: str) -> None:
    """Give a warning that points at the caller's own line."""
    warnings.warn(message, LatticeWarning, skip_file_prefixes=(_PACKAGE,))
