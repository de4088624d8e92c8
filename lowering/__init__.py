"""One small function per dialect op, by family. Importing a module registers its functions."""

from . import conv, dense, points, pool, structure

__all__ = ["conv", "dense", "points", "pool", "structure"]
