"""The namespace of coordinate sets."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import mlx.core as mx
import numpy as np

from ..kernels import int32
from .relation import KernelRelation, RelationTable, relation
from .sites import CoordinateMapKey, Sites
from .types import ArrayLike, Count, TripleLike, active, bounded_triple
from .window import KernelSpec

_ids = itertools.count()


class CoordinateManager:
    """Names coordinate sets by key.

    It keeps none alive: a set goes with its last tensor and key.
    """

    def __init__(self) -> None:
        self.id = next(_ids)
        self._sets: weakref.WeakValueDictionary[int, Sites] = weakref.WeakValueDictionary()

    def __deepcopy__(self, memo: dict[int, Any]) -> CoordinateManager:
        return self

    def _sites(self, key: CoordinateMapKey) -> Sites:
        if not self.owns(key):
            raise ValueError(f"{key!r} does not belong to this coordinate manager")
        return self._sets[key.id]

    def _insert(self, coords: ArrayLike, stride: TripleLike, count: Count | None) -> Sites:
        steps = bounded_triple(stride, "stride", 1)
        for reference in self._sets.valuerefs():
            sites = reference()
            known = sites is not None and sites.stride == steps and sites.shows(coords)
            if sites is not None and known and sites.count == active(count, sites.capacity):
                return sites
        return Sites.copy_of(self, coords, steps, count)

    def insert_coords(
        self, coords: ArrayLike, stride: TripleLike = 1, active_rows: Count | None = None
    ) -> CoordinateMapKey:
        """Register ``(N, 4)`` coordinates. The same unchanged MLX array gives the same key."""
        return self._insert(coords, stride, active_rows).key

    def owns(self, key: CoordinateMapKey) -> bool:
        sites = self._sets.get(key.id) if isinstance(key, CoordinateMapKey) else None
        return sites is not None and sites.key == key

    def coords(self, key: CoordinateMapKey) -> mx.array:
        return self._sites(key).coords

    def active_rows(self, key: CoordinateMapKey) -> mx.array:
        return self._sites(key).active_rows

    def inverse_map(self, source: CoordinateMapKey, target: CoordinateMapKey) -> mx.array:
        """For each row of ``target``, its row in ``source`` or -1."""
        sites = self._sites(target)
        rows = np.asarray(self._sites(source).index.lookup(sites.rows))
        return int32(np.pad(rows, (0, sites.capacity - sites.count), constant_values=-1))

    def kernel_relation(
        self,
        key: CoordinateMapKey,
        *,
        kernel_size: TripleLike = 3,
        stride: TripleLike = 1,
        padding: TripleLike = 0,
        dilation: TripleLike = 1,
    ) -> KernelRelation:
        """The relation of ``conv3d``."""
        return relation(self._sites(key), KernelSpec(kernel_size, stride, padding, dilation))

    def submanifold_kernel_relation(
        self, key: CoordinateMapKey, *, kernel_size: TripleLike = 3, dilation: TripleLike = 1
    ) -> KernelRelation:
        """The relation of ``subm_conv3d``."""
        spec = KernelSpec(kernel_size, dilation=dilation).require_submanifold()
        return relation(self._sites(key), spec)

    def target_kernel_relation(
        self,
        key: CoordinateMapKey,
        target_key: CoordinateMapKey,
        *,
        kernel_size: TripleLike = 3,
        stride: TripleLike = 1,
        padding: TripleLike = 0,
        dilation: TripleLike = 1,
    ) -> KernelRelation:
        """The relation of ``conv3d`` onto target coordinates."""
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        return relation(self._sites(key), spec, self._sites(target_key))

    def transposed_kernel_relation(
        self,
        key: CoordinateMapKey,
        *,
        kernel_size: TripleLike = 2,
        stride: TripleLike = 2,
        padding: TripleLike = 0,
        dilation: TripleLike = 1,
    ) -> KernelRelation:
        """The relation of ``conv_transpose3d``."""
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        return free_relation(self._sites(key), spec)

    def generative_relation(
        self, key: CoordinateMapKey, *, kernel_size: TripleLike = 2, stride: TripleLike = 2
    ) -> KernelRelation:
        """The relation of ``generative_conv_transpose3d``."""
        return self.transposed_kernel_relation(key, kernel_size=kernel_size, stride=stride)

    def target_transposed_view(
        self,
        key: CoordinateMapKey,
        target_key: CoordinateMapKey,
        *,
        kernel_size: TripleLike = 2,
        stride: TripleLike = 2,
        padding: TripleLike = 0,
        dilation: TripleLike = 1,
    ) -> RelationTable:
        """The table of ``conv_transpose3d`` onto target coordinates."""
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        found = relation(self._sites(key), spec, self._sites(target_key), transposed=True)
        return found.require_implicit_gemm()


def free_relation(source: Sites, spec: KernelSpec) -> KernelRelation:
    """A transposed relation. It carries no stride, so it exists whatever the set's stride is."""
    if any(t % s for t, s in zip(source.stride, spec.stride)):
        rows, count = source.padded_rows, source.count
        source = source.cached(
            ("restrided", spec.stride), lambda: Sites(CoordinateManager(), rows, spec.stride, count)
        )
    return relation(source, spec, transposed=True)
