"""Convolution, stored batch norm, residual and ReLU as one kernel, for blocks and for programs."""

import mlx.core as mx

from .. import kernels
from ..core.records import current_listener
from ..core.tensor import SparseTensor
from ..extend import values_of
from .conv import Operator
from .norm import StoredNorm, rides_along
from .targets import Target, link_of, tensors_among

FEW_ROWS = 4096  # below this, a call costs more in Python and in packing than in its kernel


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


class PreparedBlock:
    """A block's checked operands, for the CPU and few rows, where checks and packing would rule.

    It holds a second copy of the weight, in the order in which the kernel reads it.
    """

    def __init__(
        self,
        operator: Operator,
        norm: StoredNorm,
        relu: bool,
        channels: int,
        arrays: list[mx.array],
    ) -> None:
        self._arrays, self.form = list(map(kernels.alias, arrays)), operator.form
        filters, bias = operator.operands(channels)
        assert isinstance(filters, mx.array)
        self._filters = mx.contiguous(filters.transpose(1, 2, 0)).transpose(2, 0, 1)
        self._groups, self.channels = operator.groups, (channels, filters.shape[0])
        self._epilogue = norm.epilogue(filters.shape[0], None, relu)._replace(bias=bias)
        mx.eval(self._filters, self._epilogue.arrays)

    def was_made_from(self, arrays: list[mx.array]) -> bool:
        return len(arrays) == len(self._arrays) and all(
            map(kernels.known_same, arrays, self._arrays)
        )

    def __call__(
        self, x: SparseTensor, target: Target | None, residual: SparseTensor | None
    ) -> SparseTensor | None:
        out, table = link_of(x, self.form, target)
        if x.channels != self.channels[0] or not rides_along(
            residual, out, self.channels[1], x.dtype
        ):
            return None
        epilogue = (
            self._epilogue
            if residual is None
            else self._epilogue._replace(residual=residual.values)
        )
        result = kernels.gather_gemm(x.values, self._filters, table, self._groups, epilogue)
        return x.moved_to(out, result, *tensors_among(target, residual))


def two_readers(x: SparseTensor) -> tuple[SparseTensor, SparseTensor]:
    """``x`` twice, for a skip connection. See ``kernels.forked``."""
    if not kernels.may_be_in_transform() or current_listener() or len(x.coordinates) < FEW_ROWS:
        return x, x
    first, second = kernels.forked(x.values)
    return x.with_values(first), x.with_values(second)
