"""What a run is asked to do, its network and its folder."""

from .run import BUILTIN, is_bundle, is_run
from .settings import named_classes, pairs

__all__ = ["BUILTIN", "is_bundle", "is_run", "named_classes", "pairs"]
