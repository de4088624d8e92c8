"""A random matrix that is regenerated for every product and never stored."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

import mlx.core as mx

from ..core.types import INT32_MAX, as_array, integer
from ..kernels import RandomStreams, alias, random_product
from .compressed import CSC, CSR, Compressed, Data, check_dense_size
from .matrix import Matrix
from .structure import checked_shape


class JITCScalar(Matrix):
    """Each entry is ``weight`` with chance ``prob``, and ``seed`` decides which.

    With ``corder`` each row has a random stream of its own; otherwise each column has. A product
    whose events are on the streams' side (``BinaryArray(x) @ matrix`` with ``corder``) generates
    only the active streams; the other direction generates them all.
    """

    prob: float
    seed: int
    corder: bool
    _streams: RandomStreams

    def __init__(
        self, weight: Data, prob: float, seed: int, *, shape: Sequence[int], corder: bool = True
    ) -> None:
        self._weight = alias(as_array(weight, "weight"))
        if self._weight.size != 1:
            raise ValueError(f"weight must be one value, got shape {self._weight.shape}")
        if not isinstance(prob, numbers.Real) or not 0 <= float(prob) <= 1:
            raise ValueError(f"prob must be from 0 to 1, got {prob!r}")
        self.prob, self.seed = float(prob), integer(seed, "seed", -(2**63), 2**64 - 1)
        self.shape, self.corder = checked_shape(shape), bool(corder)
        count, length = self.shape if corder else self.shape[::-1]
        self._streams = RandomStreams(count, length, self.prob, self.seed)

    @property
    def weight(self) -> mx.array:
        weight = alias(self._weight)
        return weight

    @property
    def dtype(self) -> mx.Dtype:
        return self._weight.dtype

    def __repr__(self) -> str:
        law = f"prob={self.prob}, seed={self.seed}, corder={self.corder}"
        return f"JITCScalar(shape={self.shape}, {law})"

    def with_data(self, weight: Data) -> JITCScalar:
        """The same connections with another weight."""
        return JITCScalar(weight, self.prob, self.seed, shape=self.shape, corder=self.corder)

    def transpose(self) -> JITCScalar:
        return JITCScalar(
            self._weight, self.prob, self.seed, shape=self.shape[::-1], corder=not self.corder
        )

    def _stored(self) -> Compressed:
        if self.shape[0] * self.shape[1] * self.prob > INT32_MAX:
            raise ValueError(f"{self!r} has more than the 2^31 - 1 entries that can be stored")
        return (CSR if self.corder else CSC)._of(self._weight, self._streams.stored())

    def tocsr(self) -> CSR:
        """The same matrix stored, with sorted columns and one shared weight."""
        return self._stored().tocsr()

    def tocsc(self) -> CSC:
        return self._stored().tocsc()

    def todense(self) -> mx.array:
        check_dense_size(self.shape)
        return self._stored().todense()

    def _multiply(self, x: mx.array, binary: bool, on_left: bool) -> mx.array:
        counts = random_product(
            x.T if on_left else x, self._streams, on_left == self.corder, binary
        )
        weight = self._weight.astype(mx.float32).reshape(())
        # Where nothing arrives the result is 0 even for an infinite weight, as for a stored matrix.
        y = counts * mx.where(mx.isfinite(weight) | mx.not_equal(counts, 0), weight, 0)
        return y.T if on_left else y


def jits_to_csr(
    weight: Data, prob: float, seed: int, *, shape: Sequence[int], corder: bool = True
) -> CSR:
    """``JITCScalar(...).tocsr()``."""
    return JITCScalar(weight, prob, seed, shape=shape, corder=corder).tocsr()
