"""Random matrices that are regenerated for every product and never stored."""

from __future__ import annotations

import copy
import numbers
import operator
import statistics
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import mlx.core as mx
import numpy as np

from ..core.types import INT32_MAX, as_array, integer
from ..kernels import (
    FLOATS,
    RandomStreams,
    alias,
    cached_constant,
    drawn_levels,
    gather_rows,
    may_be_in_transform,
    random_product,
)
from .compressed import CSC, CSR, Compressed, Data, check_dense_size
from .matrix import Matrix
from .structure import checked_shape
from .units import attach, in_unit, split, times

_LEVELS = 2**16


class _Random(Matrix):
    _names: ClassVar[tuple[str, ...]]

    prob: float
    seed: int
    corder: bool
    _streams: RandomStreams

    def _start(
        self, values: Sequence[Data], prob: float, seed: int, shape: Sequence[int], corder: bool
    ) -> None:
        self.unit = next((unit for _, unit in map(split, values) if unit is not None), None)
        self._take(values)
        if not isinstance(prob, numbers.Real) or not 0 <= float(prob) <= 1:
            raise ValueError(f"prob must be from 0 to 1, got {prob!r}")
        self.prob, self.seed = float(prob), integer(seed, "seed", -(2**63), 2**64 - 1)
        self.shape, self.corder = checked_shape(shape), bool(corder)
        count, length = self.shape if corder else self.shape[::-1]
        self._streams = RandomStreams(count, length, self.prob, self.seed)

    def _take(self, values: Sequence[Data]) -> None:
        if len(values) != len(self._names):
            raise ValueError(f"{type(self).__name__} takes {' and '.join(self._names)}")
        self._values: list[mx.array] = []
        for name, value in zip(self._names, values):
            magnitude, self.unit = in_unit(value, self.unit)
            self._values.append(alias(as_array(magnitude, name)))
            if self._values[-1].size != 1:
                raise ValueError(f"{name} must be one value, got shape {self._values[-1].shape}")

    def _arguments(self) -> dict[str, Any]:
        law = {"prob": self.prob, "seed": self.seed, "shape": self.shape, "corder": self.corder}
        return self.parameters() | law

    def _shown(self, index: int) -> Any:
        return attach(alias(self._values[index]), self.unit)

    def parameters(self) -> dict[str, mx.array]:
        """The one or two numbers that set the weights, by name and without their unit."""
        return dict(zip(self._names, map(alias, self._values)))

    @property
    def dtype(self) -> mx.Dtype:
        """That of the weights."""
        return self._values[0].dtype

    def __repr__(self) -> str:
        law = f"prob={self.prob}, seed={self.seed}, corder={self.corder}"
        return f"{type(self).__name__}(shape={self.shape}, {law})"

    def _with(self, *values: Data) -> Self:
        (matrix := copy.copy(self))._take(values)
        return matrix

    def transpose(self) -> Self:
        """The transposed matrix, on the same streams."""
        matrix = copy.copy(self)
        matrix.shape, matrix.corder = self.shape[::-1], not self.corder
        return matrix

    @abstractmethod
    def _entries(self, stored: Any) -> mx.array: ...

    def _stored(self) -> Compressed:
        if self.shape[0] * self.shape[1] * self.prob > INT32_MAX:
            raise ValueError(f"{self!r} has more than the 2^31 - 1 entries that can be stored")
        stored = self._streams.stored()
        return (CSR if self.corder else CSC)._of(self._entries(stored), stored, self.unit)

    def tocsr(self) -> CSR:
        """The same matrix stored by rows, with sorted columns."""
        return self._stored().tocsr()

    def tocsc(self) -> CSC:
        """The same matrix stored by columns."""
        return self._stored().tocsc()

    def todense(self) -> Any:
        """The dense matrix."""
        check_dense_size(self.shape)
        return self._stored().todense()

    def _walk(
        self, x: mx.array, binary: bool, on_left: bool, levels: mx.array | None = None
    ) -> mx.array:
        y = random_product(
            x.T if on_left else x, self._streams, on_left == self.corder, binary, levels
        )
        return y.T if on_left else y

    def _scaled(self, op: Callable[[Any, Any], Any], other: Any) -> Self:
        factor, unit = split(other)
        if not isinstance(factor, numbers.Real | mx.array) or getattr(factor, "size", 1) != 1:
            raise ValueError("a random matrix can only be scaled by one number; call tocsr first")
        matrix = copy.copy(self)
        matrix.unit = times(self.unit, unit if unit is None or op is operator.mul else unit**-1)
        matrix._take([op(value, factor) for value in self._values])
        return matrix

    def __mul__(self, other: Any) -> Self:
        return self._scaled(operator.mul, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Self:
        return self._scaled(operator.truediv, other)

    def __neg__(self) -> Self:
        return self * -1


class JITCScalar(_Random):
    """A matrix that is never stored. Each entry is ``weight`` with chance ``prob``, and else 0.

    Args:
        weight: One number, which may have a unit.
        prob: The chance of a connection.
        seed: Decides which there are. It names one matrix on every back end.
        shape: The rows and the columns.
        corder: Whether each row has a random stream of its own; otherwise each column has. A
            product whose events are on the streams' side (``BinaryArray(x) @ matrix`` with
            ``corder``) generates only the active streams. The other direction generates them all.
    """

    _names = ("weight",)

    def __init__(
        self, weight: Data, prob: float, seed: int, *, shape: Sequence[int], corder: bool = True
    ) -> None:
        self._start([weight], prob, seed, shape, corder)

    @property
    def weight(self) -> Any:
        """That of every connection."""
        return self._shown(0)

    def with_data(self, weight: Data) -> JITCScalar:
        """The same connections with another ``weight``."""
        return self._with(weight)

    def _entries(self, stored: Any) -> mx.array:
        return self._values[0]

    def _multiply(self, x: mx.array, binary: bool, on_left: bool) -> mx.array:
        counts, weight = (
            self._walk(x, binary, on_left),
            self._values[0].astype(mx.float32).reshape(()),
        )
        # Where nothing arrives the result is 0 even for an infinite weight, as for a stored matrix.
        return counts * mx.where(mx.isfinite(weight) | mx.not_equal(counts, 0), weight, 0)


@cached_constant
def _quantiles(normal: bool) -> mx.array:
    middles = (np.arange(_LEVELS) + 0.5) / _LEVELS
    found = list(map(statistics.NormalDist().inv_cdf, middles.tolist())) if normal else middles
    return mx.array(np.array(found, np.float32))


class _Drawn(_Random):
    """Each connection weighs ``shift + spread * q``, for one of 2^16 quantiles ``q``."""

    _normal: ClassVar[bool]

    def _take(self, values: Sequence[Data]) -> None:
        super()._take(values)
        self._kept_levels: list[mx.array] = []

    def _law(self) -> tuple[mx.array, mx.array]:
        first, second = (value.astype(mx.float32).reshape(()) for value in self._values)
        return first, second if self._normal else second - first

    @property
    def dtype(self) -> mx.Dtype:
        """That of the weights."""
        first, second = (value.dtype for value in self._values)
        return first if first == second and first in FLOATS else mx.float32

    def _levels(self) -> mx.array:
        shift, spread = self._law()
        return shift + spread * _quantiles(self._normal)

    def _entries(self, stored: Any) -> mx.array:
        shift, spread = self._law()
        drawn = gather_rows(_quantiles(self._normal)[:, None], drawn_levels(self._streams, stored))
        return (shift + spread * drawn[:, 0]).astype(self.dtype)

    def _multiply(self, x: mx.array, binary: bool, on_left: bool) -> mx.array:
        if may_be_in_transform():  # two walks, which leave the parameters to MLX's own rules
            (shift, spread), quantiles = self._law(), _quantiles(self._normal)
            return shift * self._walk(x, binary, on_left) + spread * self._walk(
                x, binary, on_left, quantiles
            )
        if not self._kept_levels:
            levels = self._levels()
            mx.eval(levels)
            self._kept_levels.append(levels)
        return self._walk(x, binary, on_left, self._kept_levels[0])


class JITCNormal(_Drawn):
    """A matrix that is never stored, whose connections have normally distributed weights.

    It has the connections of the ``JITCScalar`` of the same seed, and is differentiable in ``loc``
    and ``scale``. A weight is one of 2^16 equally likely values, all within 4.33 deviations.

    Args:
        loc: The weights' mean, which may have a unit.
        scale: Their standard deviation.
        prob: As for ``JITCScalar``, and so are ``seed``, ``shape`` and ``corder``.
    """

    _names, _normal = ("loc", "scale"), True

    def __init__(
        self,
        loc: Data,
        scale: Data,
        prob: float,
        seed: int,
        *,
        shape: Sequence[int],
        corder: bool = True,
    ) -> None:
        self._start([loc, scale], prob, seed, shape, corder)

    @property
    def loc(self) -> Any:
        """The weights' mean."""
        return self._shown(0)

    @property
    def scale(self) -> Any:
        """The weights' standard deviation."""
        return self._shown(1)

    def with_data(self, loc: Data, scale: Data) -> JITCNormal:
        """The same draws with another ``loc`` and ``scale``."""
        return self._with(loc, scale)


class JITCUniform(_Drawn):
    """A matrix that is never stored, whose connections have uniformly distributed weights.

    It has the connections of the ``JITCScalar`` of the same seed, and is differentiable in ``low``
    and ``high``. A weight is one of 2^16 evenly spaced values.

    Args:
        low: One end of the weights' range, which may have a unit.
        high: The other end.
        prob: As for ``JITCScalar``, and so are ``seed``, ``shape`` and ``corder``.
    """

    _names, _normal = ("low", "high"), False

    def __init__(
        self,
        low: Data,
        high: Data,
        prob: float,
        seed: int,
        *,
        shape: Sequence[int],
        corder: bool = True,
    ) -> None:
        self._start([low, high], prob, seed, shape, corder)

    @property
    def low(self) -> Any:
        """One end of the weights' range."""
        return self._shown(0)

    @property
    def high(self) -> Any:
        """The other end of the weights' range."""
        return self._shown(1)

    def with_data(self, low: Data, high: Data) -> JITCUniform:
        """The same draws between another ``low`` and ``high``."""
        return self._with(low, high)


def jits_to_csr(
    weight: Data, prob: float, seed: int, *, shape: Sequence[int], corder: bool = True
) -> CSR:
    """The matrix of a ``JITCScalar``, stored by rows.

    Args:
        weight: That of every connection.
        prob: The chance of a connection.
        seed: Decides which there are.
        shape: The matrix's rows and columns.
        corder: Whether the random streams are rows, or else columns.
    """
    return JITCScalar(weight, prob, seed, shape=shape, corder=corder).tocsr()
