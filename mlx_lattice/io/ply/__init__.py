"""PLY, ASCII and binary. The single values of the vertices are kept."""

from .reader import read
from .writer import write

__all__ = ["read", "write"]
