"""Kernel shapes, and the windows that they put on the grid."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

from .types import Axes, AxesLike, check_dimension, choice, per_axis

MAX_KERNEL_VOLUME = 2**15
MAX_TABLE_ENTRIES = 2**31
CONVENTIONS = ("lattice", "torch")


class Window(NamedTuple):
    """Links coarse site ``c``, by tap ``j``, to fine site ``c * stride + start + j * dilation``."""

    size: Axes
    stride: Axes
    start: Axes
    dilation: Axes

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def symmetric(self) -> bool:
        """Whether reversing the taps reverses the links."""
        return all(k % 2 and s == 1 and start == -(k // 2) * d for k, s, start, d in zip(*self))

    @property
    def tiles(self) -> bool:
        """Whether each fine site lies in exactly one window, that of ``floor(site / stride)``."""
        return all(k == s and start == 0 and (d == 1 or k == 1) for k, s, start, d in zip(*self))

    @property
    def is_near(self) -> bool:
        """Whether it keeps the grid, and has many taps that are all at most two cells away."""
        is_within = all(s == 1 and -2 <= at <= at + (k - 1) * d <= 2 for k, s, at, d in zip(*self))
        return is_within and self.taps >= 3 ** len(self.size)

    def check_table(self, rows: int) -> None:
        if rows * self.taps > MAX_TABLE_ENTRIES:
            raise ValueError(
                f"{rows} rows times {self.taps} taps is over the limit of 2^31 table entries; "
                "use a smaller kernel or split the cloud"
            )


@dataclass(frozen=True, init=False)
class KernelSpec:
    """The shape of a kernel. Each argument is an int, or one int for each spatial axis.

    Args:
        size: The taps along each axis. A tap is one position of the kernel.
        stride: How many input cells one output cell spans.
        padding: How far the window is moved towards lower coordinates.
        dilation: The distance between taps.
        dimension: The number of spatial axes, from 1 to 4.
    """

    size: Axes
    stride: Axes
    padding: Axes
    dilation: Axes

    def __init__(
        self,
        size: AxesLike = 3,
        stride: AxesLike = 1,
        padding: AxesLike = 0,
        dilation: AxesLike = 1,
        *,
        dimension: int = 3,
    ) -> None:
        dimension = check_dimension(dimension)
        vars(self).update(
            size=per_axis(size, "kernel_size", 1, dimension),
            stride=per_axis(stride, "stride", 1, dimension),
            padding=per_axis(padding, "padding", 0, dimension),
            dilation=per_axis(dilation, "dilation", 1, dimension),
        )
        if self.volume > MAX_KERNEL_VOLUME:
            raise ValueError(
                f"kernel_size {self.size} has {self.volume} taps; the limit is {MAX_KERNEL_VOLUME}"
            )

    @property
    def dimension(self) -> int:
        """The number of spatial axes."""
        return len(self.size)

    @property
    def volume(self) -> int:
        """The number of taps."""
        return math.prod(self.size)

    @cached_property
    def is_pointwise(self) -> bool:
        """Whether each output reads just the input at its own coordinate."""
        return {*self.size, *self.stride, *self.dilation} == {1} and not any(self.padding)

    @cached_property
    def is_centered_submanifold(self) -> bool:
        """Whether the size is odd, with no stride and no padding."""
        return all(k % 2 for k in self.size) and {*self.stride} == {1} and not any(self.padding)

    def window(self, convention: str) -> Window:
        """``'lattice'`` centres the odd axes; ``'torch'``, like every transposed op, does not."""
        return _window(self, choice(convention, CONVENTIONS, "convention") == "lattice")

    def require_submanifold(self) -> "KernelSpec":
        """This kernel, or a ValueError if it cannot be centred."""
        if not self.is_centered_submanifold:
            raise ValueError(
                f"a submanifold kernel_size must be odd on every axis, got {self.size}"
            )
        return self


@lru_cache(maxsize=256)
def _window(spec: KernelSpec, centred: bool) -> Window:
    axes = zip(spec.size, spec.padding, spec.dilation)
    start = tuple(-p - (k // 2 * d if centred and k % 2 else 0) for k, p, d in axes)
    return Window(spec.size, spec.stride, start, spec.dilation)


def tap_offsets(spec: KernelSpec, convention: str) -> tuple[Axes, ...]:
    axes = zip(spec.window(convention).start, spec.padding, spec.size, spec.dilation)
    return tuple(product(*(range(s + p, s + p + k * d, d) for s, p, k, d in axes)))


def kernel_offsets(
    kernel_size: AxesLike, dilation: AxesLike = 1, *, dimension: int = 3
) -> tuple[Axes, ...]:
    """Each tap's offset, last axis fastest. Odd axes are centred and even ones start at 0.

    Args:
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        dilation: The distance between taps.
        dimension: The number of spatial axes, D, from 1 to 4.
    """
    return tap_offsets(KernelSpec(kernel_size, dilation=dilation, dimension=dimension), "lattice")


@lru_cache(maxsize=256)
def coarser(stride: Axes, by: Axes) -> Axes:
    return per_axis([t * s for t, s in zip(stride, by)], "the result's stride", 1, len(stride))


def finer(stride: Axes, by: Axes) -> Axes:
    if any(t % s for t, s in zip(stride, by)):
        raise ValueError(
            f"a transposed op with stride {by} needs an input whose stride is divisible by it, "
            f"got {stride}; build the input with stride={by}"
        )
    return tuple(t // s for t, s in zip(stride, by))
