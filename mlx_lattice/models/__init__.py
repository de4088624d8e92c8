"""Ready networks."""

from .point_transformer import PointTransformerSegmenter, PointTransformerV3
from .unet import MinkUNet

__all__ = ["MinkUNet", "PointTransformerSegmenter", "PointTransformerV3"]
