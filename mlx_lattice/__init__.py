"""Sparse tensors, joins, sparse convolution and event-driven products for MLX."""

from importlib.metadata import version

from . import core, models, nn, ops
from .core import (
    QuantizedWeight,
    SparseTensor,
    SparseTensorComponents,
    dequantize_weight,
    quantize_weight,
)
from .kernels import backend_info, set_num_threads, use_backend

__version__ = version("mlx-lattice")

__all__ = [
    "QuantizedWeight",
    "SparseTensor",
    "SparseTensorComponents",
    "__version__",
    "backend_info",
    "core",
    "dequantize_weight",
    "models",
    "nn",
    "ops",
    "quantize_weight",
    "set_num_threads",
    "use_backend",
]
