"""Ready networks."""

from .files import load_model, save_model
from .point_transformer import PointTransformerSegmenter, PointTransformerV3
from .registry import build_model, model_config, model_names, register_model
from .resnet import SparseResNet
from .second import SECONDBackbone
from .spvcnn import SPVCNN
from .unet import MinkUNet

__all__ = [
    "SPVCNN",
    "MinkUNet",
    "PointTransformerSegmenter",
    "PointTransformerV3",
    "SECONDBackbone",
    "SparseResNet",
    "build_model",
    "load_model",
    "model_config",
    "model_names",
    "register_model",
    "save_model",
]
