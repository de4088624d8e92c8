"""Attention layers. They differ only in which rows meet."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from .. import ops
from ..core.curves import CURVES
from ..core.tensor import SparseTensor, sparse
from ..core.types import AxesLike, as_array, chance, check_dimension, choice, integer
from ..extend import AttentionGroups, Segments, values_of
from .feature import Dropout, Linear
from .transformer import scale_channels


class _HeadNorm(nn.Module):
    def __init__(self, heads: int, size: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.gamma = mx.ones((heads, size))

    def __call__(self, x: mx.array) -> mx.array:
        units = ops.rms_norm(x, eps=1e-12).flatten(1)
        return scale_channels(units, self.gamma.flatten()).reshape(x.shape)


class _Attention(nn.Module):
    def __init__(
        self,
        channels: int,
        heads: int,
        scale: float | None,
        dropouts: tuple[float, float],
        rotary: bool,
        qk_norm: bool,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.channels, self.heads = integer(channels, "channels", 1), integer(heads, "heads", 1)
        if channels % heads:
            raise ValueError(f"heads ({heads}) must divide the channels ({channels})")
        self.scale, self.rotary = scale, bool(rotary)
        if qk_norm:
            self.q_rms_norm, self.k_rms_norm = (_HeadNorm(heads, channels // heads) for _ in "qk")
        self.attention_dropout = chance(dropouts[0], "attention_dropout")
        self.proj, self.proj_drop = (
            Linear(channels, channels),
            Dropout(chance(dropouts[1], "dropout")),
        )

    def _heads(self, projected: mx.array, parts: int) -> list[mx.array]:
        size = self.channels // self.heads
        together = projected.reshape(projected.shape[0], parts * self.heads, size)
        return list(mx.split(together, parts, axis=1)) if parts > 1 else [together]

    def _attend(
        self,
        x: SparseTensor,
        context: Any,
        qkv: list[mx.array],
        groups: AttentionGroups,
        **bias: Any,
    ) -> SparseTensor:
        q, k, v = qkv
        if "q_rms_norm" in self:
            q, k = self.q_rms_norm(q), self.k_rms_norm(k)
        if self.rotary:
            q, k = ops.rotary_encoding(q, x), ops.rotary_encoding(k, context)
        dropout = self.attention_dropout if self.training else 0.0
        y = ops.segment_attention(q, k, v, groups, scale=self.scale, dropout=dropout, **bias)
        return self.proj_drop(self.proj(x.with_values(y.flatten(1))))


class CloudAttention(_Attention):
    """Multi-head self-attention among all rows of each batch, from a tensor to one like it.

    Its parameters are ``qkv``, whose outputs are Q, K and V in turn, and ``proj``.

    Args:
        channels: The channels of the input and of the result.
        heads: Into how many heads they are cut.
        qkv_bias: Whether ``qkv`` has a bias.
        scale: What multiplies each dot product; ``(channels / heads) ** -0.5`` by default.
        rotary: Whether queries and keys go through ``ops.rotary_encoding``.
        qk_norm: Whether each head's queries and keys are first divided by their root mean square,
            and multiplied by a learned ``gamma``.
        attention_dropout: In training, the chance that an attention weight is dropped.
        dropout: In training, the chance that a feature of the result is.
    """

    def __init__(
        self,
        channels: int,
        heads: int,
        *,
        qkv_bias: bool = True,
        scale: float | None = None,
        rotary: bool = False,
        qk_norm: bool = False,
        attention_dropout: float = 0.0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(channels, heads, scale, (attention_dropout, dropout), rotary, qk_norm)
        self.qkv = Linear(channels, 3 * channels, bias=qkv_bias)

    def _within(self, x: SparseTensor, groups: AttentionGroups, **bias: Any) -> SparseTensor:
        return self._attend(x, x, self._heads(self.qkv(values_of(x)), 3), groups, **bias)

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return self._within(x, ops.cloud_groups(sparse(x)))


class WindowAttention(CloudAttention):
    """Self-attention inside the windows of ``ops.window_groups``.

    Args:
        channels: The channels of the input and of the result.
        heads: Into how many heads they are cut.
        window_size: The cells of a window, along each axis or all.
        shift: What is added to the coordinates first. Alternate blocks often use half the size.
        **options: As for ``CloudAttention``.
    """

    def __init__(
        self,
        channels: int,
        heads: int,
        window_size: AxesLike = 8,
        shift: AxesLike = 0,
        **options: Any,
    ) -> None:
        super().__init__(channels, heads, **options)
        self.window_size, self.shift = window_size, shift

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return self._within(x, ops.window_groups(sparse(x), self.window_size, self.shift))


class _PositionBias(nn.Module):
    def __init__(self, patch_size: int, heads: int, dimension: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # As published weights were trained: the root falls just short on cubes such as 4 * 16.
        self.axes, reach = dimension, int((4 * patch_size) ** (1 / 3) * 2)
        self.rpe_table = 0.02 * mx.random.normal((dimension * (2 * reach + 1), heads))


class PatchAttention(CloudAttention):
    """Self-attention inside the patches of ``ops.patch_groups``, as in Point Transformer V3.

    Args:
        channels: The channels of the input and of the result.
        heads: Into how many heads they are cut.
        patch_size: The rows of a patch.
        curve: ``'z'``, ``'z-trans'``, ``'hilbert'`` or ``'hilbert-trans'``.
        shrink: Whether patches shrink to the rows of the smallest batch.
        position_bias: Whether scores gain a learned bias for each axis's difference of cells.
        dimension: The number of spatial axes, for that bias.
        **options: As for ``CloudAttention``.
    """

    def __init__(
        self,
        channels: int,
        heads: int,
        patch_size: int = 1024,
        curve: str = "z",
        *,
        shrink: bool = False,
        position_bias: bool = False,
        dimension: int = 3,
        **options: Any,
    ) -> None:
        super().__init__(channels, heads, **options)
        self.patch_size = integer(patch_size, "patch_size", 1)
        self.curve, self.shrink = choice(curve, CURVES, "curve"), bool(shrink)
        if position_bias:
            self.rpe = _PositionBias(self.patch_size, heads, check_dimension(dimension))

    def __call__(
        self, x: SparseTensor, *, curve: str | None = None, depth: int | None = None
    ) -> SparseTensor:
        """``curve`` replaces the layer's own for this call. ``depth`` is ``ops.curve_codes``'s."""
        groups = ops.patch_groups(
            sparse(x), self.patch_size, curve or self.curve, depth=depth, shrink=self.shrink
        )
        if "rpe" not in self:
            return self._within(x, groups)
        x.coordinates.check_dimension(self.rpe.axes, "the position bias")
        table = self.rpe.rpe_table.reshape(self.rpe.axes, -1, self.heads)
        return self._within(x, groups, position_bias=table, cells=x.coordinates.rows[:, 1:])


class CrossAttention(_Attention):
    """Each row of a tensor attends to the same batch of a context.

    Its parameters are ``q``, ``kv``, whose outputs are K and then V, and ``proj``.

    Args:
        channels: The channels of the input and of the result.
        heads: Into how many heads they are cut.
        context_channels: The channels of the context; ``channels`` by default.
        qkv_bias: Whether ``q`` and ``kv`` have a bias.
        scale: What multiplies each dot product; ``(channels / heads) ** -0.5`` by default.
        rotary: Whether queries and keys go through ``ops.rotary_encoding``. The context must then
            be a tensor of the same stride.
        qk_norm: Whether each head's queries and keys are first divided by their root mean square,
            and multiplied by a learned ``gamma``.
        attention_dropout: In training, the chance that an attention weight is dropped.
        dropout: In training, the chance that a feature of the result is.
    """

    def __init__(
        self,
        channels: int,
        heads: int,
        context_channels: int | None = None,
        *,
        qkv_bias: bool = True,
        scale: float | None = None,
        rotary: bool = False,
        qk_norm: bool = False,
        attention_dropout: float = 0.0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(channels, heads, scale, (attention_dropout, dropout), rotary, qk_norm)
        inputs = channels if context_channels is None else context_channels
        self.q = Linear(channels, channels, bias=qkv_bias)
        self.kv = Linear(integer(inputs, "context_channels", 1), 2 * channels, bias=qkv_bias)

    def __call__(self, x: SparseTensor, context: SparseTensor | mx.array) -> SparseTensor:
        """``context`` is a tensor, or ``(batches, tokens, context_channels)`` floats."""
        if self.rotary and getattr(context, "stride", None) != sparse(x).stride:
            raise ValueError("with rotary encoding, the context must be a tensor of x's stride")
        if isinstance(context, SparseTensor):
            tokens, groups = values_of(context), ops.cloud_groups(sparse(x), context)
        else:
            dense = as_array(context, "context")
            if dense.ndim != 3 or dense.shape[0] < sparse(x).batch_size:
                raise ValueError(
                    f"context must have shape ({x.batch_size}, tokens, channels), got {dense.shape}"
                )
            tokens, (batches, length, _) = dense.flatten(0, 1), dense.shape
            keys = Segments(np.arange(batches + 1) * length, np.arange(len(tokens)), len(tokens))
            groups = AttentionGroups.trusted(x.coordinates.by_batch(batches), keys)
        qkv = self._heads(self.q(values_of(x)), 1) + self._heads(self.kv(tokens), 2)
        return self._attend(x, context, qkv, groups)
