"""The kernels under PyTorch's autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import extend
from ..extend import AttentionGroups, Segments, Table
from .bridge import run, untraced


class _GatherGemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, table: Table) -> Any:
        (y,), ctx.backend = run(
            lambda x, weight, bias: [extend.gather_gemm(x, weight, table, bias)],
            [x, weight.to(x.dtype), bias],
        )
        ctx.table = table
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        grads, _ = run(
            lambda grad, x, w: extend.gather_gemm_backward(grad, x, w, ctx.table, 1, wanted),
            [grad, x, weight.to(x.dtype)],
            ctx.backend,
        )
        return *grads, None


class _Reduction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, segments: Segments, kind: str, weights: Any) -> Any:
        kernels: dict[str, Any] = {
            "sum": lambda x: [extend.segment_sum(x, segments, weights)],
            "mean": lambda x: [extend.segment_mean(x, segments)],
            "max": lambda x: extend.segment_max_with_rows(x, segments),
        }
        (y, *winners), ctx.backend = run(kernels[kind], [x])
        ctx.options = segments, kind, weights
        ctx.save_for_backward(*winners)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        segments, kind, weights = ctx.options
        kernels: dict[str, Any] = {
            "sum": lambda grad: [extend.segment_sum_backward(grad, segments, weights)],
            "mean": lambda grad: [extend.segment_mean_backward(grad, segments)],
            "max": lambda grad, rows: [extend.segment_max_backward(grad, rows, segments)],
        }
        return run(kernels[kind], [grad, *ctx.saved_tensors], ctx.backend)[0][0], None, None, None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
        results, ctx.backend = run(lambda *qkv: extend.attention(*qkv, **options), [q, k, v])
        ctx.options = options
        ctx.save_for_backward(q, k, v, *results)
        return results[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        grads, _ = run(
            lambda g, q, k, v, *results: extend.attention_backward(
                g, q, k, v, results, **ctx.options
            ),
            [grad, *ctx.saved_tensors],
            ctx.backend,
        )
        return *grads, None


def gather_gemm(x: Tensor, weight: Tensor, bias: Tensor | None, table: Table) -> Tensor:
    """A convolution with a ``(O, taps, I)`` weight. Under autocast it is in that type."""
    if x.ndim != 2 or len(x) != table.sources:
        raise ValueError(f"expected features of shape ({table.sources}, C), got {tuple(x.shape)}")
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return _GatherGemm.apply(x, weight, bias, table)


@untraced
def reduce_segments(x: Tensor, segments: Segments, kind: str, weights: Any = None) -> Tensor:
    """The ``'sum'``, ``'mean'`` or ``'max'`` of each segment's rows; 0 where it has none."""
    return _Reduction.apply(x, segments, kind, weights)


def attention(
    q: Tensor, k: Tensor, v: Tensor, groups: AttentionGroups, scale: float | None, dropout: float
) -> Tensor:
    """Dropout follows PyTorch's generator, so a checkpointed block draws the same mask again."""
    seed = int(torch.randint(2**62, (), device="cpu")) if dropout else None
    options = {"groups": groups, "scale": scale, "dropout": dropout, "seed": seed}
    return _Attention.apply(q, k, v, options)
