from . import artifact, core, events, extend, interop, io, models, nn, ops, validation
from .core import (
    Coordinates,
    PointTensor,
    QuantizedWeight,
    SparseTensor,
    SparseTensorComponents,
    dequantize_weight,
    quantize_weight,
)
from .kernels import LatticeWarning, backend_info, set_num_threads, use_backend

# Not in __all__, or a star import would hide Python's own.
from .transforms import compile as compile
from .transforms import eval as eval
from .validation import summary

__version__: str

__all__ = [
    "Coordinates",
    "LatticeWarning",
    "PointTensor",
    "QuantizedWeight",
    "SparseTensor",
    "SparseTensorComponents",
    "__version__",
    "artifact",
    "backend_info",
    "core",
    "dequantize_weight",
    "events",
    "extend",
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
from . import torch as torch
