"""How each library lays out a convolution's weight."""

import math
from typing import Any

import mlx.core as mx

from ..core.types import AxesLike, as_array, choice
from ..core.window import KernelSpec

SOURCES = (
    *("spconv", "spconv1", "spconv2.1", "pointcept"),
    *("minkowski", "torchsparse", "torchsparse2.1", "torch"),
)
_ALIASES = {
    "minkowskiengine": "minkowski",
    "pytorch": "torch",
    "sonata": "pointcept",
    "spconv2": "spconv",
    "spconv2.0": "spconv2.1",
}
# The layouts of spconv, each under the source that always means it.
SPCONV = ("spconv", "spconv1", "spconv2.1")


def source_named(source: str) -> str:
    name = str(source).lower()
    return choice(_ALIASES.get(name, name), SOURCES, "source")


def array_of(value: Any, name: str) -> mx.array:
    if hasattr(value, "detach"):  # a torch tensor
        value = value.detach().cpu().float().numpy()
    return as_array(value, name)


def spconv_shapes(size: tuple[int, ...], inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
    """A weight's shape in each of spconv's layouts."""
    shapes = (outputs, *size, inputs), (*size, inputs, outputs), (*size, outputs, inputs)
    return dict(zip(SPCONV, shapes))


def from_spconv(stored: mx.array, layout: str, spec: KernelSpec) -> mx.array:
    ours = mx.moveaxis(stored, dict(zip(SPCONV, (0, -1, -2)))[layout], 0)
    if spec.is_pointwise:  # whatever its shape, every version uses the memory as (I, O)
        return stored.reshape(ours.shape[-1], ours.shape[0]).T.reshape(ours.shape)
    return ours


def from_dense(stored: mx.array, transposed: bool, groups: int = 1) -> mx.array:
    """From PyTorch's ``(O, I / groups, k...)``, or if transposed ``(I, O / groups, k...)``."""
    if transposed:
        if stored.shape[0] % groups:
            raise ValueError(f"expected {groups} groups of input channels, got {stored.shape}")
        stored = mx.unflatten(stored, 0, (groups, -1)).swapaxes(1, 2).flatten(0, 1)
    return mx.moveaxis(stored, 1, -1)


def convert_kernel(
    kernel: Any,
    source: str,
    *,
    kernel_size: AxesLike,
    stride: AxesLike = 1,
    dimension: int = 3,
    transposed: bool = False,
    groups: int = 1,
) -> mx.array:
    """One convolution's weight, from a library's layout to ``(O, k1, ..., kD, I / groups)``.

    Args:
        kernel: The weight as it is stored.
        source: As for ``load_state_dict``. With ``'spconv'``, a weight that starts with the taps
            is read as version 2.1's; name ``'spconv1'`` for the layout before that.
        kernel_size: The taps along each axis or all, which some libraries do not store.
        stride: The layer's stride. spconv keeps a pointwise layer's weight in another way.
        dimension: The number of spatial axes.
        transposed: For ``'torch'``, whether it is a transposed convolution's.
        groups: For such a one, its groups.
    """
    library, stored = source_named(source), array_of(kernel, "kernel")
    spec = KernelSpec(kernel_size, stride, dimension=dimension)
    axes, taps = list(range(dimension)), ", ".join(map(str, spec.size))
    if library == "torch":
        if stored.shape[2:] != spec.size:
            raise ValueError(f"expected PyTorch's (O, I, {taps}), got {stored.shape}")
        return from_dense(stored, transposed, groups)
    if library in (*SPCONV, "pointcept"):
        modern, old = stored.shape[1:-1] == spec.size, stored.shape[:-2] == spec.size
        if modern and not (old and library in SPCONV[1:]) and library != "spconv1":
            return from_spconv(stored, "spconv", spec)
        if old:
            return from_spconv(stored, "spconv1" if library == "spconv1" else "spconv2.1", spec)
        raise ValueError(f"expected spconv's (O, {taps}, I) or ({taps}, ., .), got {stored.shape}")
    if stored.ndim not in (2, 3) or math.prod(stored.shape[:-2]) != spec.volume:
        raise ValueError(f"expected {library}'s ({spec.volume}, I, O), got {stored.shape}")
    if library != "minkowski" and spec.volume % 2 == 0:
        return stored.reshape(*spec.size, *stored.shape[-2:]).transpose(-1, *axes, -2)
    return stored.reshape(*spec.size[::-1], *stored.shape[-2:]).transpose(-1, *axes[::-1], -2)
