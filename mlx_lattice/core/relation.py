"""An import path of the first release."""

from .compat.relations import KernelRelation
from .links import Link, link_down, link_up

__all__ = ["KernelRelation", "Link", "link_down", "link_up"]
