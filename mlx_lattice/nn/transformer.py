"""What a transformer has besides attention: its block, and the ways down and up between levels."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx import nn

from .. import ops
from ..core.tensor import SparseTensor, sparse
from ..core.types import AxesLike, chance, integer, positive
from ..extend import affine, gather_rows, map_rows, primitive, segment_max, values_of
from .feature import Dropout, Linear
from .norm import BatchNorm, LayerNorm

type MakeNorm = Callable[[int], nn.Module]


class DropPath(nn.Module):
    """Stochastic depth: in training, ``ops.drop_path`` zeroes whole rows of a branch.

    Args:
        p: The chance that a row is dropped.
    """

    def __init__(self, p: float = 0.1) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.p = chance(p, "p")

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return ops.drop_path(x, p=self.p, training=self.training)


class LayerScale(nn.Module):
    """Multiplies each channel of a tensor or an array by a learned ``gamma``.

    Args:
        channels: The channels of the input.
        initial: What ``gamma`` starts as.
    """

    def __init__(self, channels: int, initial: float = 1e-5) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.gamma = mx.full((integer(channels, "channels", 1),), float(initial))

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        return scale_channels(x, self.gamma)


@primitive
def scale_channels[T: (SparseTensor, mx.array)](x: T, gamma: mx.array) -> T:
    return map_rows(x, lambda values: affine(values, scale=gamma))


class MLP(nn.Module):
    """``fc2(gelu(fc1(x)))`` on each row of a tensor or an array.

    Args:
        channels: The channels of the input and of the result.
        hidden_channels: The channels in between.
        dropout: In training, the chance that a feature is dropped, after GELU and at the end.
        approximate: The form of GELU, as for ``ops.gelu``.
    """

    def __init__(
        self,
        channels: int,
        hidden_channels: int,
        *,
        dropout: float = 0.0,
        approximate: str = "none",
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        hidden = integer(hidden_channels, "hidden_channels", 1)
        self.fc1, self.fc2 = Linear(channels, hidden), Linear(hidden, channels)
        self.drop, self.approximate = Dropout(dropout), approximate

    def __call__[T: (SparseTensor, mx.array)](self, x: T) -> T:
        hidden = ops.gelu(self.fc1(x), approximate=self.approximate)
        return self.drop(self.fc2(self.drop(hidden)))


class AdaptiveLayerNorm(nn.Module):
    """``layer_norm(x) * (1 + scale) + shift``, where a condition sets each batch's scale and shift.

    They are ``linear(silu(condition))``, the shift first. It starts as zero.

    Args:
        channels: The channels of the input.
        condition_channels: The channels of the condition, such as a time step's embedding.
        eps: Keeps the divisor from 0.
    """

    def __init__(self, channels: int, condition_channels: int, eps: float = 1e-6) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.linear, self.eps = Linear(condition_channels, 2 * channels), positive(eps, "eps")
        self.linear.apply(mx.zeros_like)

    def __call__(self, x: SparseTensor, condition: mx.array) -> SparseTensor:
        """``condition`` is ``(batches, condition_channels)``."""
        shift, scale = mx.split(self.linear(ops.silu(condition)).astype(x.dtype), 2, axis=-1)
        scaled = ops.broadcast(ops.layer_norm(x, eps=self.eps), 1 + scale, op="mul")
        return ops.broadcast(scaled, shift)


class TransformerBlock(nn.Module):
    """``x + attention(norm1(x))``, and then ``x + mlp(norm2(x))``.

    Further arguments of a call, such as a context, go to the attention layer.

    Args:
        attention: Any attention layer. Its ``channels`` are the block's.
        mlp_ratio: How many times wider the MLP is in the middle.
        dropout: The MLP's dropout.
        drop_path: In training, the chance that a row skips a branch.
        pre_norm: If False, each norm follows its sum: ``norm1(x + attention(x))``.
        layer_scale: If given, each branch ends in a ``LayerScale`` that starts at this.
        norm: Makes a norm for a number of channels.
    """

    def __init__(
        self,
        attention: nn.Module,
        *,
        mlp_ratio: float = 4.0,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        pre_norm: bool = True,
        layer_scale: float | None = None,
        norm: MakeNorm = LayerNorm,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        channels, self.pre_norm = attention.channels, bool(pre_norm)
        self.norm1, self.attn, self.norm2 = norm(channels), attention, norm(channels)
        self.mlp = MLP(channels, int(channels * positive(mlp_ratio, "mlp_ratio")), dropout=dropout)
        self.drop_path = DropPath(drop_path)
        if layer_scale is not None:
            self.ls1, self.ls2 = (LayerScale(channels, layer_scale) for _ in range(2))

    def _add(
        self, x: SparseTensor, branch: Any, norm: Callable[[SparseTensor], SparseTensor], scale: Any
    ) -> SparseTensor:
        y = branch(norm(x) if self.pre_norm else x)
        x = x + self.drop_path(y if scale is None else scale(y))
        return x if self.pre_norm else norm(x)

    def __call__(self, x: SparseTensor, *context: Any, **options: Any) -> SparseTensor:
        x = self._add(x, lambda x: self.attn(x, *context, **options), self.norm1, self.get("ls1"))
        return self._add(x, self.mlp, self.norm2, self.get("ls2"))


@primitive
def max_over_cells(x: SparseTensor, stride: AxesLike) -> SparseTensor:
    coarse = x.coordinates.parents(stride)
    if (cells := x.coordinates.cells_in(coarse)) is None:
        return x
    return x.moved_to(coarse, segment_max(values_of(x), cells.readers))


class SerializedPooling(nn.Module):
    """``gelu(norm(max of proj(x) over each coarse cell))``, as in Point Transformer V3.

    The coarse cells are the distinct ``floor(c / stride)``.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the result.
        stride: How many cells a coarse one spans, along each axis or all.
        norm: Makes a norm for a number of channels.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: AxesLike = 2,
        *,
        norm: MakeNorm = BatchNorm,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.stride = stride
        self.proj, self.norm = Linear(in_channels, out_channels), norm(out_channels)

    def __call__(self, x: SparseTensor, stride: AxesLike | None = None) -> SparseTensor:
        """``stride`` replaces the layer's own for this call."""
        pooled = max_over_cells(self.proj(sparse(x)), self.stride if stride is None else stride)
        y: SparseTensor = ops.gelu(self.norm(pooled))
        return y


@primitive
def spread_over_cells(x: SparseTensor, fine: SparseTensor) -> SparseTensor:
    return fine.with_values(gather_rows(values_of(x), fine.coordinates.cells_in(x.coordinates)))


class SerializedUnpooling(nn.Module):
    """On the rows of a skip connection, its own features plus those of each row's coarse cell.

    Each goes through a linear map, a norm and GELU first: ``proj_skip`` and ``proj``.

    Args:
        in_channels: The channels of the coarse tensor.
        skip_channels: The channels of the skip connection.
        out_channels: The channels of the result.
        norm: Makes a norm for a number of channels.
    """

    def __init__(
        self, in_channels: int, skip_channels: int, out_channels: int, *, norm: MakeNorm = BatchNorm
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.proj = [Linear(in_channels, out_channels), norm(out_channels)]
        self.proj_skip = [Linear(skip_channels, out_channels), norm(out_channels)]

    def branches(self, x: SparseTensor, skip: SparseTensor) -> tuple[SparseTensor, SparseTensor]:
        """The two terms of the result, both on the rows of ``skip``: its own, then the coarse.

        Args:
            x: The coarse tensor.
            skip: The fine one.
        """
        own, coarse = (
            ops.gelu(norm(linear(tensor)))
            for (linear, norm), tensor in (
                (self.proj_skip, sparse(skip, "skip")),
                (self.proj, sparse(x)),
            )
        )
        return own, spread_over_cells(coarse, own)

    def __call__(self, x: SparseTensor, skip: SparseTensor) -> SparseTensor:
        own, coarse = self.branches(x, skip)
        return own + coarse
