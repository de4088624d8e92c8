"""The blocks that networks are made of."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import mlx.core as mx
from mlx import nn

from .. import kernels, ops
from ..core.records import Form, current_listener
from ..core.tensor import SparseTensor, sparse
from ..core.window import KernelSpec
from ..ops.fusion import FEW_ROWS, PreparedBlock, convolve_and_normalize, two_readers
from ..ops.targets import Target, target_coordinates
from .conv import Convolution, SubmConv, SubmConv3d
from .norm import BatchNorm


class _LastCall(NamedTuple):
    settings: tuple[Any, ...]
    prepared: PreparedBlock | None


def _gains_from_preparing(x: SparseTensor) -> bool:
    return (
        isinstance(x, SparseTensor)
        and len(x.coordinates) < FEW_ROWS
        and not kernels.may_be_in_transform()
        and x.dtype == mx.float32
        and kernels.backend_name() == "native"
    )


def _is_plain(conv: Convolution) -> bool:
    """Neither quantized, normalized nor changed by a subclass."""
    return type(conv)._operator is Convolution._operator and conv.eps is None


class ConvBlock(nn.Module):
    """``relu(norm(conv(x)) + residual)``. In evaluation mode the whole block is one kernel.

    Args:
        conv: Any convolution layer. A ``BatchNorm`` is made to fit it.
        relu: Whether ReLU ends the block.
    """

    def __init__(self, conv: Convolution, *, relu: bool = True) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.conv, self.norm, self.relu = conv, BatchNorm(conv.out_channels), relu

    def _prepared_for(self, x: SparseTensor) -> PreparedBlock | None:
        """Made at the second call with the same parameters, since a first may be the only one."""
        if not _gains_from_preparing(x):
            return None
        conv, norm = self["conv"], self["norm"]
        arrays = [
            value for value in (*conv.values(), *norm.values()) if isinstance(value, mx.array)
        ]
        settings = conv.form, conv.groups, conv.eps, norm.eps, self.relu, id(conv.get("weight"))
        # The attribute itself stays, since a change to one would cost `compile` its trace.
        memory = vars(self).setdefault("_memory", SimpleNamespace(last_call=None))
        last: _LastCall | None = memory.last_call
        prepared = None
        if last and last.settings == settings:
            if last.prepared:
                if last.prepared.was_made_from(arrays):
                    return last.prepared
            elif _is_plain(conv) and (stored := norm.stored()):
                prepared = PreparedBlock(conv._operator(), stored, self.relu, x.channels, arrays)
        memory.last_call = _LastCall(settings, prepared)
        return prepared

    def __call__(
        self,
        x: SparseTensor,
        coordinates: Target | None = None,
        *,
        residual: SparseTensor | None = None,
        **options: Any,
    ) -> SparseTensor:
        """``coordinates`` names the output rows. It and ``options`` go to the convolution."""
        conv, norm = self["conv"], self["norm"]
        unchanged = type(conv).__call__ is _CONVOLVE and type(norm).__call__ is _NORMALIZE
        fuses = unchanged and not (
            options or current_listener() or (norm.training and norm.track_running_stats)
        )
        if (
            fuses
            and (prepared := self._prepared_for(x))
            and (done := prepared(x, coordinates, residual)) is not None
        ):
            return done
        if fuses and (stored := norm.stored()):
            operator = conv._operator()
            return convolve_and_normalize(x, operator, coordinates, stored, residual, self.relu)
        if coordinates is not None:
            options["coordinates"] = coordinates
        y: SparseTensor = norm(conv(x, **options), residual=residual, relu=self.relu)
        return y


_CONVOLVE, _NORMALIZE = Convolution.__call__, BatchNorm.__call__


def submanifold_block(
    inputs: int, outputs: int, size: int, dimension: int, dilation: int = 1, relu: bool = True
) -> ConvBlock:
    layer = SubmConv3d if dimension == 3 else SubmConv
    conv = layer(
        inputs, outputs, kernel_size=size, dilation=dilation, bias=False, dimension=dimension
    )
    return ConvBlock(conv, relu=relu)


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, layers: list[ConvBlock], dimension: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layers, self.shortcut = layers, None
        if inputs != outputs:
            self.shortcut = submanifold_block(inputs, outputs, 1, dimension, relu=False)

    def __call__(self, x: SparseTensor, coordinates: Target | None = None) -> SparseTensor:
        """``coordinates`` names the output rows, on which the last convolution is evaluated."""
        x, skip = two_readers(sparse(x))
        skip = skip if self.shortcut is None else self.shortcut(skip)
        for layer in self.layers[:-1]:
            x = layer(x)
        if coordinates is None:
            return self.layers[-1](x, residual=skip)
        same_stride = Form("submanifold", KernelSpec(1, dimension=x.dimension))
        out = target_coordinates(x.coordinates, same_stride, coordinates)
        assert out is not None
        skip = ops.reindex_sparse(
            skip, coordinates if isinstance(coordinates, SparseTensor) else out
        )
        return self.layers[-1](x, out, residual=skip)


class ResidualBlock(_Residual):
    """Two submanifold convolutions around a shortcut, which is pointwise if the width changes.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        kernel_size: The odd number of taps along each axis.
        dilation: The distance between taps.
        dimension: The number of spatial axes, from 1 to 4.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: int = 3,
        dilation: int = 1,
        dimension: int = 3,
    ) -> None:
        layers = [
            submanifold_block(inputs, out_channels, kernel_size, dimension, dilation)
            for inputs in (in_channels, out_channels)
        ]
        super().__init__(in_channels, out_channels, layers, dimension)


class BottleneckBlock(_Residual):
    """A residual block that narrows, convolves, and widens again.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        kernel_size: The odd number of taps along each axis of the middle convolution.
        dilation: The distance between its taps.
        reduction: How many times narrower than the result it is.
        dimension: The number of spatial axes, from 1 to 4.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: int = 3,
        dilation: int = 1,
        reduction: int = 4,
        dimension: int = 3,
    ) -> None:
        narrow = max(1, out_channels // reduction)
        middle = submanifold_block(narrow, narrow, kernel_size, dimension, dilation)
        first = submanifold_block(in_channels, narrow, 1, dimension)
        last = submanifold_block(narrow, out_channels, 1, dimension)
        super().__init__(in_channels, out_channels, [first, middle, last], dimension)
