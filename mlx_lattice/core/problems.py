"""Warnings that point at the caller's own line."""

import os
import warnings
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


def warn(message: str) -> None:
    warnings.warn(message, skip_file_prefixes=(_PACKAGE,))
