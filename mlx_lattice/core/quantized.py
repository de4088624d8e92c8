"""Weights packed to 4 or 8 bits, and the three layouts of dense ones."""

import math
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any, Literal

import mlx.core as mx

from ..kernels import FLOATS, Filters, PackedWeight
from .types import ArrayLike, Axes, as_array, check_dimension, choice, integer, per_axis

type QuantizedWeightLayout = Literal["linear", "kernel_major", "dense_5d"]
"""The dense shape of a packed weight: ``(O, I)``, ``(taps, I, O)`` or ``(O, kx, ky, kz, I)``."""

_LAYOUTS = ("linear", "kernel_major", "dense_5d")


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """``code * scale + bias``, with one scale and bias per group of input channels.

    Input channels are padded to S, a multiple of ``group_size``, and ``32 / bits`` codes fill a
    uint32 from its lowest bits. With one tap the three arrays are ``(1, O, ...)``; with K taps they
    are ``(K, ..., O)``. ``layout`` names the dense shape that the weight came from;
    ``'dense_5d'`` is ``(O, k1, ..., kD, I)`` for any number of axes.

    Args:
        weight: The codes, as uint32.
        scales: One for each group.
        biases: One for each group.
        group_size: The input channels in a group.
        bits: Of each weight: 4 or 8.
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        kernel_size: The taps along each axis. Like the other sizes, it is an int or one for each
            axis.
        layout: The name of the dense shape.
    """

    weight: mx.array
    scales: mx.array
    biases: mx.array
    group_size: int
    bits: int
    in_channels: int
    out_channels: int
    kernel_size: Axes
    layout: QuantizedWeightLayout

    def __post_init__(self) -> None:
        size: Any = self.kernel_size
        axes = len(size) if isinstance(size, Sized) else 3
        vars(self)["kernel_size"] = per_axis(size, "kernel_size", 1, axes)
        choice(self.layout, _LAYOUTS, "layout")
        for name in ("group_size", "in_channels", "out_channels"):
            integer(getattr(self, name), name, 1)
        _check_bits(self.bits)
        taps, stored = math.prod(self.kernel_size), self.storage_in_channels
        words, groups = -(-stored * self.bits // 32), stored // self.group_size
        for name, size in (("weight", words), ("scales", groups), ("biases", groups)):
            array = vars(self)[name] = as_array(getattr(self, name), name)
            shape = (1, self.out_channels, size) if taps == 1 else (taps, size, self.out_channels)
            dtypes = (mx.uint32,) if name == "weight" else FLOATS
            if array.shape != shape or array.dtype not in dtypes:
                raise ValueError(
                    f"packed {name} must be {'uint32' if name == 'weight' else 'floats'} of shape "
                    f"{shape}, got {array.dtype} {array.shape}"
                )

    @property
    def storage_in_channels(self) -> int:
        """The input channels, rounded up to whole groups."""
        return -(-self.in_channels // self.group_size) * self.group_size

    @property
    def is_pointwise(self) -> bool:
        """Whether the kernel has one tap."""
        return max(self.kernel_size) == 1

    @property
    def nbytes(self) -> int:
        """The bytes of the codes, scales and biases together."""
        return self.weight.nbytes + self.scales.nbytes + self.biases.nbytes


type Weight = ArrayLike | QuantizedWeight


def _check_bits(bits: int) -> None:
    if bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, got {bits!r}")


def _layout(weight: mx.array, dimension: int) -> QuantizedWeightLayout:
    layouts: dict[int, QuantizedWeightLayout] = {2: "linear", 3: "kernel_major"}
    layouts[dimension + 2] = "dense_5d"
    if weight.ndim not in layouts or weight.dtype not in FLOATS:
        axes = ", ".join(f"k{axis}" for axis in "xyzt"[:dimension])
        raise ValueError(
            f"weight must be floats of shape (O, {axes}, I){', (K, I, O)' * (dimension > 1)} or "
            f"(O, I), got {weight.dtype} {weight.shape}"
        )
    return layouts[weight.ndim]


def kernel_size_of(weight: Weight, dimension: int) -> Axes | None:
    """What a weight says of its kernel's size, if anything."""
    if isinstance(weight, QuantizedWeight):
        if weight.is_pointwise:
            return (1,) * dimension
        return None if weight.layout == "kernel_major" else weight.kernel_size
    array = as_array(weight, "weight")
    layout = _layout(array, dimension)
    return None if layout == "kernel_major" else array.shape[1:-1] or (1,) * dimension


def weight_by_tap(weight: Weight, dimension: int = 3) -> mx.array:
    """Any accepted weight as ``(O, K, I)``. A packed one becomes float32."""
    kernel = filters_of(weight, dimension)
    return kernel if isinstance(kernel, mx.array) else kernel.unpacked()


def filters_of(weight: Weight, dimension: int = 3) -> Filters:
    """Any accepted weight as the kernels take it: ``(O, K, I)``, and still packed if it was."""
    if isinstance(weight, QuantizedWeight):
        shape = weight.out_channels, math.prod(weight.kernel_size), weight.in_channels
        arrays = weight.weight, weight.scales, weight.biases
        return PackedWeight(*arrays, weight.group_size, weight.bits, shape)
    weight = as_array(weight, "weight")
    if _layout(weight, dimension) == "kernel_major":
        return weight.transpose(2, 0, 1)
    return weight.reshape(weight.shape[0], math.prod(weight.shape[1:-1]), weight.shape[-1])


def quantize_weight(
    weight: ArrayLike, *, group_size: int | None = None, bits: int = 4, dimension: int = 3
) -> QuantizedWeight:
    """Pack an ``(O, I)``, ``(K, I, O)`` or ``(O, k1, ..., kD, I)`` weight with MLX's quantizer.

    ``group_size`` is 32, 64 or 128: by default 64 from 64 input channels up, else 32. ``bits`` is 4
    or 8, and ``dimension`` is D.

    Args:
        weight: The dense weight.
        group_size: The input channels that share a scale: 32, 64 or 128. By default 64 from 64
            channels up, else 32.
        bits: Of each weight: 4 or 8.
        dimension: The number of spatial axes, D, from 1 to 4.
    """
    dense = as_array(weight, "weight")
    by_tap = weight_by_tap(dense, check_dimension(dimension))
    outputs, taps, inputs = by_tap.shape
    group_size = (64 if inputs >= 64 else 32) if group_size is None else group_size
    _check_bits(bits)
    if group_size not in (32, 64, 128):
        raise ValueError(f"group_size must be 32, 64 or 128, got {group_size!r}")
    if by_tap.size == 0:
        raise ValueError(f"cannot quantize an empty weight of shape {dense.shape}")
    padded = mx.pad(by_tap.swapaxes(0, 1), [(0, 0), (0, 0), (0, -inputs % group_size)])
    parts = mx.quantize(padded, group_size=group_size, bits=bits)
    words, scales, biases = (a if taps == 1 else mx.contiguous(a.swapaxes(1, 2)) for a in parts)
    layout = _layout(dense, dimension)
    size = dense.shape[1:-1] if layout == "dense_5d" else (taps, *[1] * (dimension - 1))
    return QuantizedWeight(words, scales, biases, group_size, bits, inputs, outputs, size, layout)


def dequantize_weight(weight: QuantizedWeight) -> mx.array:
    """The dense weight, in its original shape and the type of its scales."""
    if not isinstance(weight, QuantizedWeight):
        raise ValueError(f"weight must be a QuantizedWeight, got {type(weight).__name__}")
    dense = weight_by_tap(weight).astype(weight.scales.dtype)
    if weight.layout == "kernel_major":
        return dense.transpose(1, 2, 0)
    taps = () if weight.layout == "linear" else weight.kernel_size
    return dense.reshape(weight.out_channels, *taps, weight.in_channels)
