"""Kernel shapes, and the windows that they put on the grid."""

import math
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from .types import Triple, TripleLike, bounded_triple, choice

MAX_KERNEL_VOLUME = 2**15
MAX_TABLE_ENTRIES = 2**31
CONVENTIONS = ("lattice", "torch")


class Window(NamedTuple):
    """Links coarse site ``c``, by tap ``j``, to fine site ``c * stride + start + j * dilation``."""

    size: Triple
    stride: Triple
    start: Triple
    dilation: Triple

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def symmetric(self) -> bool:
        """Whether reversing the taps reverses the links."""
        axes = zip(self.size, self.stride, self.start, self.dilation)
        return all(k % 2 == 1 and s == 1 and start == -(k // 2) * d for k, s, start, d in axes)

    @property
    def tiles(self) -> bool:
        """Whether each fine site lies in exactly one window, that of ``floor(site / stride)``."""
        axes = zip(self.size, self.stride, self.start, self.dilation)
        return all(k == s and start == 0 and (d == 1 or k == 1) for k, s, start, d in axes)

    def check_table(self, rows: int) -> None:
        if rows * self.taps > MAX_TABLE_ENTRIES:
            raise ValueError(
                f"{rows} rows times {self.taps} taps is over the limit of 2^31 table entries; "
                "use a smaller kernel or split the cloud"
            )


@dataclass(frozen=True, init=False)
class KernelSpec:
    """A kernel's size, stride, padding and dilation, as checked triples."""

    size: Triple
    stride: Triple
    padding: Triple
    dilation: Triple

    def __init__(
        self,
        size: TripleLike = 3,
        stride: TripleLike = 1,
        padding: TripleLike = 0,
        dilation: TripleLike = 1,
    ) -> None:
        vars(self).update(
            size=bounded_triple(size, "kernel_size", 1),
            stride=bounded_triple(stride, "stride", 1),
            padding=bounded_triple(padding, "padding", 0),
            dilation=bounded_triple(dilation, "dilation", 1),
        )
        if self.volume > MAX_KERNEL_VOLUME:
            raise ValueError(
                f"kernel_size {self.size} has {self.volume} taps; the limit is {MAX_KERNEL_VOLUME}"
            )

    @property
    def volume(self) -> int:
        return math.prod(self.size)

    @property
    def is_pointwise(self) -> bool:
        return self.size == self.stride == self.dilation == (1, 1, 1) and not any(self.padding)

    @property
    def is_centered_submanifold(self) -> bool:
        return all(k % 2 for k in self.size) and self.stride == (1, 1, 1) and not any(self.padding)

    def window(self, convention: str) -> Window:
        """``'lattice'`` centres the odd axes; ``'torch'``, like every transposed op, does not."""
        centred = choice(convention, CONVENTIONS, "convention") == "lattice"
        x, y, z = (
            -p - (k // 2 * d if centred and k % 2 else 0)
            for k, p, d in zip(self.size, self.padding, self.dilation)
        )
        return Window(self.size, self.stride, (x, y, z), self.dilation)

    def require_submanifold(self) -> "KernelSpec":
        if not self.is_centered_submanifold:
            raise ValueError(
                f"a submanifold kernel_size must be odd on every axis, got {self.size}"
            )
        return self


def tap_offsets(spec: KernelSpec, convention: str) -> tuple[Triple, ...]:
    start = KernelSpec(spec.size, dilation=spec.dilation).window(convention).start
    x, y, z = (range(s, s + k * d, d) for s, k, d in zip(start, spec.size, spec.dilation))
    return tuple(product(x, y, z))


def kernel_offsets(kernel_size: TripleLike, dilation: TripleLike = 1) -> tuple[Triple, ...]:
    """Each tap's offset, z fastest. Odd axes are centred and even ones start at 0."""
    return tap_offsets(KernelSpec(kernel_size, dilation=dilation), "lattice")


def coarser(stride: Triple, by: Triple) -> Triple:
    return bounded_triple([t * s for t, s in zip(stride, by)], "the result's stride", 1)


def finer(stride: Triple, by: Triple) -> Triple:
    if any(t % s for t, s in zip(stride, by)):
        raise ValueError(
            f"a transposed op with stride {by} needs an input whose stride is divisible by it, "
            f"got {stride}; build the input with stride={by}"
        )
    return stride[0] // by[0], stride[1] // by[1], stride[2] // by[2]
