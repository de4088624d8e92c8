"""Packages that only some features need."""

from importlib import import_module
from typing import Any


def from_extra(module: str, extra: str, purpose: str) -> Any:
    """Import a module that the ``extra`` of this name installs."""
    try:
        return import_module(module)
    except ImportError:
        raise ImportError(
            f"{purpose} needs {module.split('.')[0]}: install mlx-lattice with its extra [{extra}]"
        ) from None
