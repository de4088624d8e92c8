"""What a primitive op says of itself, so that export and ``summary`` need not know its name.

An op that is made of other ops says nothing, and its parts are seen instead.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import mlx.core as mx

from ..kernels import Table, alias
from .conventions import window_convention
from .coordinates import Coordinates
from .points import Vector
from .quantized import Weight
from .types import ArrayLike, Axes, AxesLike, Count, per_axis
from .window import KernelSpec


class Value(NamedTuple):
    """A matrix, with its coordinates if it belongs to a sparse tensor.

    Args:
        array: ``(N, C)``.
        coordinates: Those of its rows, or None.
    """

    array: mx.array
    coordinates: Coordinates | None = None


@dataclass(frozen=True, eq=False)
class Record:
    """One call of a primitive op. Its ``name`` is for people alone."""

    name: str
    result: Value


@dataclass(frozen=True, eq=False)
class Opaque(Record):
    """An op that the artifact dialect lacks.

    For ``summary`` it multiplies ``pairs`` rows of ``in_channels`` into its result's channels, and
    its parameters are those of ``arrays`` that belong to the model. Export says that the dialect
    has no ``lacking``, or else no ``name``.

    Args:
        name: The op's.
        result: What it gave.
        arrays: What it read.
        pairs: The rows that it multiplied.
        in_channels: The channels of the input.
        lacking: What to say that the dialect lacks.
    """

    arrays: tuple[mx.array, ...] = ()
    pairs: int = 0
    in_channels: int | None = None
    lacking: str | None = None


class Form(NamedTuple):
    """How a windowed op meets the grid. A generative op is a transposed one without padding."""

    kind: Literal["forward", "submanifold", "transposed", "generative", "trilinear"]
    spec: KernelSpec
    convention: str = "lattice"
    extent: Axes | None = None  # of the input, whose dense counterpart's result bounds the rows

    @classmethod
    def forward(cls, spec: KernelSpec, convention: str | None) -> "Form":
        """The form of a convolution or pooling, as a caller describes it."""
        return cls("forward", spec, window_convention(spec, convention))

    @property
    def upsamples(self) -> bool:
        return self.kind not in ("forward", "submanifold")

    @property
    def out_extent(self) -> Axes | None:
        """The cells of the result along each axis, if the input has an extent."""
        if self.extent is None:
            return None
        spec, sizes = self.spec, []
        for n, k, s, p, d in zip(self.extent, spec.size, spec.stride, spec.padding, spec.dilation):
            if self.upsamples:
                sizes.append((n - 1) * s - 2 * p + d * (k - 1) + 1)
            else:
                sizes.append(
                    ((n + 2 * p - d * (k - 1) if self.convention == "torch" else n) - 1) // s + 1
                )
        if min(sizes) < 1:
            raise ValueError(f"the extent {self.extent} is too small for the kernel {spec.size}")
        return tuple(sizes)

    def within(self, extent: AxesLike | None) -> "Form":
        """The same form for an input of this extent, which is checked."""
        if extent is None:
            return self
        bounded = self._replace(extent=per_axis(extent, "extent", 1, self.spec.dimension))
        assert bounded.out_extent
        return bounded


@dataclass(frozen=True, eq=False)
class Convolution(Record):
    source: Value
    form: Form
    targeted: bool
    table: Table
    weight: Weight
    bias: ArrayLike | None
    groups: int
    eps: float | None


@dataclass(frozen=True, eq=False)
class Pooling(Record):
    source: Value
    form: Form
    targeted: bool
    mode: str | None


@dataclass(frozen=True, eq=False)
class GlobalPooling(Record):
    source: Value
    mode: str
    batch_size: int | None


@dataclass(frozen=True, eq=False)
class Join(Record):
    """``op`` is one of ``sparse_binary``'s, or ``'cat'``."""

    lhs: Value
    rhs: Value
    op: str
    join: str
    fills: tuple[float, float] = (0, 0)


@dataclass(frozen=True, eq=False)
class Reindexing(Record):
    source: Value
    fill: float


@dataclass(frozen=True, eq=False)
class _OnPoints(Record):
    points: ArrayLike
    batch_indices: ArrayLike | None
    count: Count | None
    voxel_size: Vector
    origin: Vector


@dataclass(frozen=True, eq=False)
class Voxelization(_OnPoints):
    feats: ArrayLike
    reduction: str


@dataclass(frozen=True, eq=False)
class Devoxelization(_OnPoints):
    """``interpolation`` and ``convention`` are None if the caller gave a map of its own."""

    voxels: Value
    interpolation: str | None
    convention: str | None


@dataclass(frozen=True, eq=False)
class Embedding(Record):
    indices: ArrayLike
    weight: ArrayLike


@dataclass(frozen=True, eq=False)
class Linear(Record):
    source: mx.array
    weight: Weight
    bias: ArrayLike | None


@dataclass(frozen=True, eq=False)
class Rowwise(Record):
    """A function without parameters that the dialect has, as its op and attributes."""

    source: mx.array
    op: Literal["activation", "elementwise", "softmax"]
    attributes: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Normalization(Record):
    """A batch norm has stored statistics here, and may go on to add a residual and apply ReLU."""

    source: Value
    op: Literal["batch_norm", "layer_norm", "rms_norm"]
    eps: float
    scale: ArrayLike | None
    bias: ArrayLike | None = None
    mean: ArrayLike | None = None
    var: ArrayLike | None = None
    residual: Value | None = None
    relu: bool = False


@dataclass(frozen=True, eq=False)
class Scaling(Record):
    """``source op other``, or the reverse, for a scalar or one value per channel."""

    source: mx.array
    op: str
    other: Any
    reflected: bool


def frozen(record: Record) -> Record:
    """A copy to keep, which a later assignment to one of the arrays leaves as it is."""

    def held(field: Any) -> Any:
        if isinstance(field, Value):
            return field._replace(array=alias(field.array))
        return alias(field) if isinstance(field, mx.array) else field

    return replace(record, **{name: held(field) for name, field in vars(record).items()})


type Listener = Callable[[Record], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def recording(listener: Listener | None) -> Iterator[None]:
    """Inside the block, this thread's records go to ``listener``, or with None nowhere."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def current_listener() -> Listener | None:
    return _listener.get()


def emit(record: Record) -> None:
    """Report one call of a primitive op. Unless a model is being exported or summarized, no-op."""
    if listener := _listener.get():
        listener(record)
