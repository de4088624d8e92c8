"""Convolution, stored batch norm, residual and ReLU as one kernel, for blocks and for programs."""

from .. import kernels
from ..core.tensor import SparseTensor
from ..extend import values_of
from .conv import Operator
from .norm import StoredNorm, rides_along
from .targets import Target, link_of, tensors_among


def convolve_and_normalize(
    x: SparseTensor,
    operator: Operator,
    target: Target | None,
    norm: StoredNorm,
    residual: SparseTensor | None,
    relu: bool,
) -> SparseTensor:
    """``relu(norm(operator(x, target)) + residual)``, in as few passes as it can be."""
    out, table = link_of(x, operator.form, target)
    filters, bias = operator.operands(x.channels)
    channels = filters.shape[0]
    if operator.eps is not None or not rides_along(residual, out, channels, x.dtype):
        return norm(operator(x, target), residual, relu)
    epilogue = norm.epilogue(channels, residual, relu)._replace(bias=bias)
    result = kernels.gather_gemm(values_of(x), filters, table, operator.groups, epilogue)
    return x.moved_to(out, result, *tensors_among(target, residual))
