"""The three back ends. Each is a module with the functions of ``Backend``, and no derivatives."""

from typing import Protocol

import mlx.core as mx

from ..tables import RandomStreams, RowMap, Segments, Table
from .norm import Triple

FLOATS = (mx.float32, mx.float16, mx.bfloat16)

# The position of an op is its code in the native and Metal kernels.
JOIN_OPS = ("add", "sub", "mul", "div", "maximum", "minimum", "gate", "cat")

type JoinMaps = tuple[RowMap | None, RowMap | None]
type Weighted = tuple[Segments, mx.array] | None


class Backend(Protocol):
    """The kernel set. ``portable`` states in plain MLX what each kernel computes."""

    def gather_rows(self, x: mx.array, rows: RowMap, fill: float) -> mx.array: ...

    def join_rows(
        self, lhs: mx.array, rhs: mx.array, op: str, rows: JoinMaps, fills: tuple[float, float]
    ) -> mx.array: ...

    def segment_sum(
        self, x: mx.array, segments: Segments, weights: mx.array | None, mean: bool
    ) -> mx.array: ...

    def segment_max(self, x: mx.array, segments: Segments) -> tuple[mx.array, mx.array]: ...

    def segment_route(self, x: mx.array, winners: mx.array, segments: Segments) -> mx.array: ...

    def sampled_dot(self, a: mx.array, b: mx.array, segments: Segments) -> mx.array: ...

    def gather_gemm(
        self, x: mx.array, weight: mx.array, bias: mx.array | None, table: Table, groups: int
    ) -> mx.array: ...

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
        eps: float,
        relu: bool,
    ) -> Triple: ...

    def normalize_gradient(
        self,
        x: mx.array,
        scale: mx.array,
        mean: mx.array,
        var: mx.array,
        grad: mx.array,
        by_mean: mx.array,
        by_var: mx.array,
        eps: float,
    ) -> Triple: ...

    def event_product(
        self,
        x: mx.array,
        binary: bool,
        batch_major: bool,
        by_source: Weighted,
        by_target: Weighted,
        targets: int,
    ) -> mx.array: ...

    def random_product(self, x: mx.array, streams: RandomStreams, push: bool) -> mx.array: ...
