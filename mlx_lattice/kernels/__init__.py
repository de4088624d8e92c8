"""The few lazy, differentiable kernels that every op is made of. Internal."""

from .backends import FLOATS
from .channel import affine, moments, normalize, relu
from .dispatch import backend_info, set_num_threads, use_backend
from .event import Product, ReversedWeights, event_product, random_product
from .extension import native
from .gather import gather_rows, join_rows
from .gemm import gather_gemm
from .segment import segment_max, segment_mean, segment_sum
from .tables import Array, RandomStreams, RowMap, Segments, Table, int32

__all__ = [
    "FLOATS",
    "Array",
    "Product",
    "RandomStreams",
    "ReversedWeights",
    "RowMap",
    "Segments",
    "Table",
    "affine",
    "backend_info",
    "event_product",
    "gather_gemm",
    "gather_rows",
    "int32",
    "join_rows",
    "moments",
    "native",
    "normalize",
    "random_product",
    "relu",
    "segment_max",
    "segment_mean",
    "segment_sum",
    "set_num_threads",
    "use_backend",
]
