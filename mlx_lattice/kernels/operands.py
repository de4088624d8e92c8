"""The kernels' operands that are more than one array."""

from typing import NamedTuple

import mlx.core as mx

from .tables import RowMap, Segments, int32


class Epilogue(NamedTuple):
    """What follows a product, in float32, before it is rounded to the features' type.

    ``relu((sum + bias - mean) * scale / sqrt(var + eps) + shift + residual)``. The bias, the
    norm's four vectors together, and the residual may each be None. The vectors are float32, and
    the residual is shaped and typed like the result.
    """

    bias: mx.array | None = None
    mean: mx.array | None = None
    var: mx.array | None = None
    scale: mx.array | None = None
    shift: mx.array | None = None
    residual: mx.array | None = None
    eps: float = 0.0
    relu: bool = False

    @property
    def arrays(self) -> tuple[mx.array | None, ...]:
        return self[:6]

    @property
    def only_bias(self) -> bool:
        return self.mean is None and self.residual is None and not self.relu


NO_EPILOGUE = Epilogue()


class Running(NamedTuple):
    """A batch norm's float32 running statistics, and how far each batch moves them."""

    mean: mx.array
    var: mx.array
    momentum: float


class Dropping(NamedTuple):
    """Dropout by hashing: a value whose draw is below the threshold is dropped."""

    seed: mx.array  # two uint32
    threshold: int
    gain: float

    @classmethod
    def drawn(cls, chance: float, number: int | None = None) -> "Dropping":
        """With a seed that a number fixes, or else a new one from MLX's random state."""
        key = None if number is None else mx.random.key(number)
        seed = mx.random.randint(0, 2**24, (2,), mx.uint32, key=key)
        return cls(seed, int(chance * 2**32), 1 / (1 - float(chance)))


class PositionBias(NamedTuple):
    """A float32 ``(heads, axes * bins)`` table, and each row's int32 cell, from 0 up."""

    table: mx.array
    query_cells: mx.array
    key_cells: mx.array

    @property
    def bins(self) -> int:
        return self.table.shape[1] // self.query_cells.shape[1]


class AttentionOptions(NamedTuple):
    scale: float
    bias: PositionBias | None = None
    dropping: Dropping | None = None


# The position of an activation is its code in the native kernel.
ACTIVATIONS = (
    "sigmoid",
    "silu",
    "gelu",
    "gelu_tanh",
    "leaky_relu",
    "tanh",
    "softplus",
    "elu",
    "step",
)


class Activation(NamedTuple):
    """One of ``ACTIVATIONS``. ``backends/formulas.py`` says what each does with the parameters."""

    kind: str
    first: float = 1.0
    second: float = 1.0


class PackedWeight(NamedTuple):
    """An ``(O, K, I)`` weight as ``code * scale + bias``, laid out as in ``QuantizedWeight``."""

    words: mx.array
    scales: mx.array
    biases: mx.array
    group_size: int
    bits: int
    shape: tuple[int, int, int]

    def by_output(self) -> list[mx.array]:
        """The words, and the float32 scales and biases, each with the outputs last."""
        stored = self.words, self.scales.astype(mx.float32), self.biases.astype(mx.float32)
        return [array.swapaxes(1, 2) if self.shape[1] == 1 else array for array in stored]

    def unpacked(self) -> mx.array:
        """The float32 weight."""
        (outputs, taps, inputs), size = self.shape, self.group_size
        words, scales, biases = self.by_output()
        groups = scales.shape[1]
        shifts = mx.arange(0, 32, self.bits, dtype=mx.uint32)[:, None]
        codes = (mx.stop_gradient(words)[:, :, None] >> shifts) & (2**self.bits - 1)
        codes = codes.reshape(taps, -1, outputs)[:, : groups * size].astype(mx.float32)
        values = codes.reshape(taps, groups, -1, outputs) * scales[:, :, None] + biases[:, :, None]
        return mx.transpose(values.reshape(taps, -1, outputs)[:, :inputs], (2, 0, 1))


type Filters = mx.array | PackedWeight


def dense(weight: Filters, dtype: mx.Dtype) -> mx.array:
    return (weight.unpacked() if isinstance(weight, PackedWeight) else weight).astype(dtype)


class Update(NamedTuple):
    """Which weights a spike changes: its segment's, or else those of the edges that name it."""

    segments: Segments
    by_segment: bool
    low: float
    high: float

    @property
    def ends(self) -> tuple[RowMap, RowMap]:
        """For each edge, the row of its spike and the row of its trace."""
        edges = self.segments
        if "ends" not in edges.plans:
            owners = RowMap.trusted(int32(edges.owners()), edges.count)
            edges.plans["ends"] = owners, RowMap.trusted(edges.indices, edges.sources)
        owners, named = edges.plans["ends"]
        return (owners, named) if self.by_segment else (named, owners)


class AdamLaw(NamedTuple):
    """What each of Adam's two running means keeps of itself, and the floor of the divisor."""

    first_decay: float
    second_decay: float
    eps: float
