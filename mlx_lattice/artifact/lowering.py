"""The registry that gives each dialect op its meaning, with our own lowerings in it."""

from .. import lowering as _ours  # type: ignore[attr-defined]  # noqa: F401
from .registry import artifact_lowering, lattice_lowering, lowerings

__all__ = ["artifact_lowering", "lattice_lowering", "lowerings"]
