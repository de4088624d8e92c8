"""What a run is asked to do, its network and its folder."""

from .run import RUN_FILES, is_bundle, is_run
from .settings import named_classes, pairs

__all__ = ["RUN_FILES", "is_bundle", "is_run", "named_classes", "pairs"]
