"""The reference kernels by name."""

from collections.abc import Callable
from enum import Enum
from typing import Any

from . import reference


class ScaleSimTopologyType(Enum):
    """The two kinds of layer that SCALE-Sim models."""

    GEMM = "gemm"
    CONV = "conv"


class KernelType(Enum):
    """A dense reference kernel."""

    MATRIX_MULTIPLY = "matrix_multiply"
    DOT_PRODUCT = "dot_product"
    CONVOLVE = "convolve"
    CONVOLVE2D = "convolve2d"
    CONVOLVE_SCALESIM = "convolve_scalesim"
    VECTOR_ADD = "vector_add"
    VECTOR_SUB = "vector_sub"
    VECTOR_MUL = "vector_mul"
    VECTOR_DIV = "vector_div"
    VECTOR_AND = "vector_and"
    VECTOR_OR = "vector_or"
    VECTOR_SHL = "vector_shl"
    VECTOR_SHR = "vector_shr"
    RELU = "relu"
    SIGMOID = "sigmoid"
    TANH = "tanh"
    LEAKY_RELU = "leaky_relu"
    ELU = "elu"
    SELU = "selu"
    PARAMETRIC_RELU = "parametric_relu"
    BINARY_STEP = "binary_step"
    LINEAR = "linear"
    BATCH_NORM = "batch_norm"
    BATCH_NORM_SIMPLE_TRAINING = "batch_norm_simple_training"
    BATCH_NORM_SIMPLE_INFERENCE = "batch_norm_simple_inference"
    LAYER_NORM = "layer_norm"
    LAYER_NORM_SIMPLE = "layer_norm_simple"
    RMS_NORM = "rms_norm"
    RMS_NORM_SIMPLE = "rms_norm_simple"
    INSTANCE_NORM = "instance_norm"
    MAX_POOLING = "max_pooling"
    AVG_POOLING = "avg_pooling"
    BROADCAST_TO_DIM = "broadcast_to_dim"

    def get_kernel(self) -> Callable[..., Any]:
        """Its function on MLX arrays."""
        kernel: Callable[..., Any] = getattr(reference, self.value)
        return kernel

    def get_scale_sim_topology_type(self) -> ScaleSimTopologyType:
        """GEMM for the two products and CONV for the three convolutions; otherwise a ValueError."""
        if self in (KernelType.MATRIX_MULTIPLY, KernelType.DOT_PRODUCT):
            return ScaleSimTopologyType.GEMM
        if self in (KernelType.CONVOLVE, KernelType.CONVOLVE2D, KernelType.CONVOLVE_SCALESIM):
            return ScaleSimTopologyType.CONV
        raise ValueError(f"SCALE-Sim has no topology for {self.value}")
