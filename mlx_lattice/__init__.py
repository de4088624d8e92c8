"""Sparse tensors, joins, sparse convolution and event-driven products for MLX."""

from importlib.metadata import version

from . import artifact, core, events, interop, io, models, nn, ops, validation
from .core import (
    QuantizedWeight,
    SparseTensor,
    SparseTensorComponents,
    dequantize_weight,
    quantize_weight,
)
from .kernels import backend_info, set_num_threads, use_backend
from .validation import summary

__version__ = version("mlx-lattice")

__all__ = [
    "QuantizedWeight",
    "SparseTensor",
    "SparseTensorComponents",
    "__version__",
    "artifact",
    "backend_info",
    "core",
    "dequantize_weight",
    "events",
    "interop",
    "io",
    "models",
    "nn",
    "ops",
    "quantize_weight",
    "set_num_threads",
    "summary",
    "use_backend",
    "validation",
]
