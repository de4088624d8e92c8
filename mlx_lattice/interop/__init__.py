"""Weights from PyTorch and its sparse libraries, without a dependency on any of them."""

from .checkpoints import read_checkpoint
from .layouts import convert_kernel
from .loading import LoadReport, convert_state_dict, load_state_dict

__all__ = [
    "LoadReport",
    "convert_kernel",
    "convert_state_dict",
    "load_state_dict",
    "read_checkpoint",
]
