"""An import path of the first release."""

from .compat.manager import CoordinateManager

__all__ = ["CoordinateManager"]
