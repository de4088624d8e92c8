"""An import path of the first release."""

from .compat.manager import CoordinateMapKey
from .coordinates import Coordinates as Sites

__all__ = ["CoordinateMapKey", "Sites"]
