"""For each kind of record, what its op costs."""

import math
from functools import singledispatch
from typing import Any, NamedTuple

import mlx.core as mx

from ..core import records
from ..core.quantized import filters_of
from ..kernels import Identity


class Cost(NamedTuple):
    """As a GEMM the op has ``pairs`` rows of ``in_channels``; None is the result's channels."""

    parameters: int = 0
    pairs: int = 0
    in_channels: int | None = None


def _sizes(*arrays: Any) -> int:
    return sum(array.size for array in arrays if isinstance(array, mx.array))


@singledispatch
def cost_of(record: records.Record, parameters: set[Identity]) -> Cost:
    """``parameters`` holds the identities of the model's parameters."""
    return Cost()


@cost_of.register
def _opaque(record: records.Opaque, parameters: set[Identity]) -> Cost:
    own = (array for array in record.arrays if Identity(array) in parameters)
    return Cost(_sizes(*own), record.pairs, record.in_channels)


@cost_of.register
def _convolution(record: records.Convolution, parameters: set[Identity]) -> Cost:
    shape = filters_of(record.weight, record.form.spec.dimension).shape
    return Cost(math.prod(shape) + _sizes(record.bias), record.table.pair_count(), shape[2])


@cost_of.register
def _linear(record: records.Linear, parameters: set[Identity]) -> Cost:
    return Cost(
        math.prod(filters_of(record.weight).shape) + _sizes(record.bias), *record.source.shape
    )


@cost_of.register
def _normalization(record: records.Normalization, parameters: set[Identity]) -> Cost:
    return Cost(_sizes(record.scale, record.bias))


@cost_of.register
def _embedding(record: records.Embedding, parameters: set[Identity]) -> Cost:
    return Cost(_sizes(record.weight))
