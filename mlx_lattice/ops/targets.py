"""The ways to name an op's output rows."""

import mlx.core as mx

from ..core.relation import Link
from ..core.sites import CoordinateMapKey, Sites
from ..core.tensor import SparseTensor
from ..core.types import ArrayLike
from ..core.window import KernelSpec, coarser, finer

type Target = SparseTensor | CoordinateMapKey | ArrayLike
"""A tensor, a key of the input's manager, or an ``(M, 4)`` array of logical coordinates."""


def target_sites(
    x: SparseTensor, target: Target | None, spec: KernelSpec, *, up: bool
) -> Sites | None:
    if target is None:
        return None
    if isinstance(target, SparseTensor):
        return target._sites
    if isinstance(target, CoordinateMapKey):
        return x.coord_manager._sites(target)
    return x.coord_manager._insert(target, (finer if up else coarser)(x.stride, spec.stride), None)


def on_link(x: SparseTensor, link: Link, feats: mx.array, target: Target | None) -> SparseTensor:
    return x._moved(link.out, feats, *([target] if isinstance(target, SparseTensor) else []))
