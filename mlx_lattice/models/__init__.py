"""Ready networks."""

from .unet import MinkUNet

__all__ = ["MinkUNet"]
