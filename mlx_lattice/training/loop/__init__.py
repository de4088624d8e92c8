"""The training loop, which knows nothing of scans."""

from .ranks import launched_group

__all__ = ["launched_group"]
