"""flash_attn 2. Tensors end in ``(heads, size)``."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..extend import AttentionGroups, Segments
from .arguments import refuse
from .bridge import untraced
from .functions import attention

type _Runs = tuple[tuple[int, ...], int]


@lru_cache(maxsize=16)  # a level's blocks share their groups
def _groups(*sides: _Runs) -> AttentionGroups:
    return AttentionGroups(*(Segments(ends, np.arange(ends[-1]), rows) for ends, rows in sides))


def _refuse_masks(
    window_size: Any = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> None:  # fmt: skip
    refuse("flash_attn", window_size=tuple(window_size) != (-1, -1), softcap=softcap)
    refuse("flash_attn", alibi_slopes=alibi_slopes, block_table=block_table)
    refuse("flash_attn", return_attn_probs=return_attn_probs)


def _for_each_head(q: Tensor, shared: Tensor) -> Tensor:
    """Several heads of the queries may share one of the keys."""
    times = q.shape[-2] // shared.shape[-2]
    return shared.repeat_interleave(times, -2) if times > 1 else shared


@untraced
def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, *masks: Any, **named_masks: Any,
) -> Tensor:  # fmt: skip
    refuse("flash_attn's calls of variable length", causal=causal)
    _refuse_masks(*masks, **named_masks)
    groups = _groups((tuple(cu_seqlens_q.tolist()), len(q)), (tuple(cu_seqlens_k.tolist()), len(k)))
    return attention(
        q, _for_each_head(q, k), _for_each_head(q, v), groups, softmax_scale, dropout_p
    )


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return flash_attn_varlen_func(q, *kv.unbind(1), *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(*qkv.unbind(1), *lengths, *args, **kwargs)


@untraced
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, *masks: Any, **named_masks: Any,
) -> Tensor:  # fmt: skip
    _refuse_masks(*masks, **named_masks)
    k, v = _for_each_head(q, k), _for_each_head(q, v)
    if causal or q.device.type != "cpu":  # on a GPU, PyTorch's own needs no wait
        lengths = q.shape[1], k.shape[1]
        ones = torch.ones(lengths, dtype=torch.bool, device=q.device) if causal else None
        mask = None if ones is None else ones.tril(lengths[1] - lengths[0])
        by_head = (x.transpose(1, 2) for x in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*by_head, mask, dropout_p, scale=softmax_scale).transpose(1, 2).contiguous()
    sides = [
        (tuple(i * x.shape[1] for i in range(len(x) + 1)), x.shape[:2].numel()) for x in (q, k)
    ]
    q_rows, k_rows, v_rows = (x.flatten(0, 1) for x in (q, k, v))
    return attention(q_rows, k_rows, v_rows, _groups(*sides), softmax_scale, dropout_p).view(
        q.shape
    )


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return flash_attn_func(q, *kv.unbind(2), *args, **kwargs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return flash_attn_func(*qkv.unbind(2), *args, **kwargs)
