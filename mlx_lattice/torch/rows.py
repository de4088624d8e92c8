"""The coordinate set of a tensor of indices. It keeps its tables while the tensor lives."""

import threading
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import interop
from ..extend import Coordinates, KernelSpec, RowMap, Segments, Table
from .bridge import Array, host, untraced
from .functions import reduce_segments


class Rows:
    """Indices as they were at one moment. Where some repeat, ``places`` leads into ``distinct``."""

    def __init__(self, distinct: Coordinates, places: RowMap | None = None) -> None:
        self.distinct, self.places = distinct, places
        self.values: Array = (
            distinct.rows if places is None else distinct.rows[np.asarray(places.rows)]
        )

    @classmethod
    def of(cls, values: Array) -> "Rows":
        distinct, places = Coordinates.merged(values, dimension=values.shape[1] - 1)
        return cls(distinct, None if places.distinct else places)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows.of, (np.array(self.values),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rows":
        return self

    @cached_property
    def firsts(self) -> Array:
        """The first copy of each distinct row."""
        if self.places is None:
            return np.arange(len(self.values))
        copies = self.places.readers
        firsts: Array = np.asarray(copies.indices)[np.asarray(copies.offsets)[:-1]]
        return firsts

    def merge(self, features: Tensor, kind: str = "sum") -> Tensor:
        """One row of features for each distinct row."""
        if self.places is None:
            return features
        if kind == "first":
            return take(features, self.firsts)
        return reduce_segments(features, self.places.readers, kind)

    def spread(self, features: Tensor) -> Tensor:
        """Each distinct row's features, for all of its copies."""
        return features if self.places is None else take(features, np.asarray(self.places.rows))

    def indices(self, device: torch.device) -> Tensor:
        tensor = torch.tensor(self.values, dtype=torch.int32, device=device)
        with _lock:
            _known[tensor] = self
        return tensor

    def without_repeats(self, library: str) -> Coordinates:
        if self.places is not None:
            repeat = np.setdiff1d(np.arange(len(self.values)), self.firsts)[0]
            raise ValueError(
                f"{library} needs distinct coordinates, but {self.values[repeat].tolist()} repeats"
            )
        return self.distinct


_known: Any = WeakIdKeyDictionary()
_lock = threading.RLock()


def rows_of(indices: Tensor) -> Rows:
    """The values are compared each time: PyTorch does not count every edit in place."""
    if indices.ndim != 2 or indices.is_floating_point():
        raise ValueError(
            f"coordinates must be a matrix of integers, got {indices.dtype} {tuple(indices.shape)}"
        )
    values = host(indices)
    with _lock:
        finest = [each for each in _known.values() if max(each.distinct.stride) == 1]
        candidates = [_known[indices]] if indices in _known else finest
    rows: Rows | None = next((c for c in candidates if np.array_equal(c.values, values)), None)
    rows = rows or Rows.of(values)
    with _lock:
        _known[indices] = rows
    return rows


@untraced
def take(features: Tensor, rows: Array) -> Tensor:
    return features.index_select(0, torch.tensor(rows, dtype=torch.int64, device=features.device))


def grouped(keys: Array, count: int) -> Segments:
    return Segments.grouping(keys.astype(np.int64), count)


def members(table: Table) -> Segments:
    """The rows that each output reads."""
    return table.edges[0]


def rescaled(rows: Coordinates, stride: Any) -> Coordinates:
    """The same cells with another stride, so that a transposed window can reach finer ones."""
    key = "with stride", tuple(stride)
    return rows.cached(key, lambda: Coordinates(rows.rows, stride, dimension=rows.dimension))


@lru_cache(maxsize=64)
def _tap_order(source: str, size: tuple[int, ...]) -> Array:
    taps = np.arange(np.prod(size), dtype=np.float32).reshape(-1, 1, 1)
    ours = interop.convert_kernel(taps, source, kernel_size=size, dimension=len(size))
    return np.array(ours.flatten().tolist(), np.int64)


def by_output(kernel: Tensor, source: str, spec: KernelSpec) -> Tensor:
    """A library's ``(taps, I, O)`` weight as ``(O, taps, I)``, with the taps in our order."""
    return take(kernel.reshape(-1, *kernel.shape[-2:]), _tap_order(source, spec.size)).permute(
        2, 0, 1
    )
