"""The three back ends. Each is a module with the functions of ``Backend``, and no derivatives."""

from typing import Protocol

import mlx.core as mx

from ..groups import AttentionGroups
from ..operands import AdamLaw, AttentionOptions, Epilogue, Filters, Running, Update
from ..tables import RandomStreams, RowMap, Segments, Table
from .norm import Normalized, ThreeArrays

FLOATS = (mx.float32, mx.float16, mx.bfloat16)

# The position of an op is its code in the native and Metal kernels.
JOIN_OPS = ("add", "sub", "mul", "div", "maximum", "minimum", "gate", "cat")

type JoinMaps = tuple[RowMap | None, RowMap | None]
type Side = tuple[Segments, mx.array, mx.array | None]
"""A matrix in one direction: its edges, its weights, and their order if it is another."""

type Weighted = Side | None


class Backend(Protocol):
    """The kernel set. ``portable`` states in plain MLX what each kernel computes."""

    def gather_rows(self, x: mx.array, rows: RowMap, fill: float) -> mx.array: ...

    def join_rows(
        self, lhs: mx.array, rhs: mx.array, op: str, rows: JoinMaps, fills: tuple[float, float]
    ) -> mx.array: ...

    def concatenate(self, *arrays: mx.array) -> mx.array:
        """The elements of arrays of one type, end to end, as a vector."""

    def segment_sum(
        self, x: mx.array, segments: Segments, weights: mx.array | None, mean: bool
    ) -> mx.array: ...

    def segment_max(self, x: mx.array, segments: Segments) -> tuple[mx.array, mx.array]: ...

    def segment_route(self, x: mx.array, winners: mx.array, segments: Segments) -> mx.array: ...

    def sampled_dot(self, a: mx.array, b: mx.array, segments: Segments) -> mx.array: ...

    def gather_gemm(
        self,
        x: mx.array,
        weight: Filters,
        table: Table,
        groups: int,
        epilogue: Epilogue,
        transposed: bool,
    ) -> mx.array:
        """With ``transposed``, the input gradient, from the forward pass's weight and table."""

    def finish(self, x: mx.array, epilogue: Epilogue) -> mx.array: ...

    def gather_outer(self, x: mx.array, grad: mx.array, table: Table, groups: int) -> mx.array: ...

    def affine(
        self, x: mx.array, coefficients: mx.array, residual: mx.array | None, relu: bool
    ) -> mx.array: ...

    def channel_sums(self, a: mx.array, b: mx.array, centres: mx.array) -> mx.array: ...

    def normalize(
        self,
        x: mx.array,
        scale: mx.array,
        shift: mx.array,
        residual: mx.array | None,
        running: Running,
        eps: float,
        relu: bool,
    ) -> Normalized: ...

    def normalize_gradient(
        self,
        x: mx.array,
        scale: mx.array,
        moments: mx.array,
        grad: mx.array,
        gate: mx.array | None,
        eps: float,
    ) -> ThreeArrays:
        """``grad`` counts only where ``gate``, a ReLU's result, is positive."""

    def attention(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        groups: AttentionGroups,
        options: AttentionOptions,
    ) -> tuple[mx.array, mx.array]:
        """Also, for each row and head, the largest score over log(2) and 1 / the softmax's sum."""

    def attention_gradient(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        out: mx.array,
        softmax: mx.array,
        grad: mx.array,
        groups: AttentionGroups,
        options: AttentionOptions,
        /,
    ) -> tuple[mx.array, ...]:
        """By q, by each edge of the keys for k and for v, and by the bias table."""

    def event_product(
        self,
        x: mx.array,
        binary: bool,
        batch_major: bool,
        by_source: Weighted,
        by_target: Weighted,
        targets: int,
    ) -> mx.array: ...

    def random_product(
        self, x: mx.array, streams: RandomStreams, push: bool, levels: mx.array | None
    ) -> mx.array: ...

    def event_update(
        self, weights: mx.array, spikes: mx.array, trace: mx.array, how: Update
    ) -> mx.array: ...

    def adam_step(
        self,
        values: mx.array,
        grad: mx.array,
        mean: mx.array,
        square: mx.array,
        rates: mx.array,
        law: AdamLaw,
    ) -> ThreeArrays:
        """The values and both means after a step; ``portable.adam_step`` explains ``rates``."""


KERNELS = tuple(name for name in vars(Backend) if not name.startswith("_"))


def turned(weight: mx.array, table: Table, groups: int) -> tuple[mx.array, Table]:
    """The weight, as a view, and the table of the convolution that is the input gradient."""
    outputs, taps, inputs = weight.shape
    if groups == 1:
        weight = weight.transpose(2, 1, 0)
    else:
        weight = weight.reshape(groups, outputs // groups, taps, inputs).transpose(0, 3, 2, 1)
        weight = weight.reshape(groups * inputs, taps, outputs // groups)
    return (weight[:, ::-1], table) if table.symmetric else (weight, table.inverse)
