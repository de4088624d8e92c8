"""The members of ``SparseTensor`` that speak of padding, managers and keys."""

from dataclasses import dataclass

import mlx.core as mx

from ..coordinates import Coordinates
from ..types import Axes
from . import manager, padding


@dataclass(frozen=True, eq=False)
class SparseTensorComponents:
    """A sparse tensor without its manager or key. ``stride`` has one entry for each axis.

    Args:
        coords: ``(N, 1 + D)`` integers: the batch, then the spatial axes.
        feats: ``(N, C)`` features.
        active_rows: How many of the first rows exist. The rest are padding.
        stride: Of the tensor: how many finest cells one of its cells spans.
        batch_counts: The rows of each batch, which may declare empty ones at the end.
    """

    coords: mx.array
    feats: mx.array
    active_rows: mx.array
    stride: Axes = (1, 1, 1)
    batch_counts: tuple[int, ...] | None = None


class PublishedMembers:
    __slots__ = ("_coordinates",)

    _coordinates: Coordinates

    @property
    def coords(self) -> mx.array:
        """The ``(capacity, 1 + dimension)`` coordinates as an MLX array, padding included."""
        return manager.coords_array(self._coordinates)

    @property
    def batch_indices(self) -> mx.array:
        """The first column of ``coords``."""
        return self.coords[:, 0]

    @property
    def capacity(self) -> int:
        """The number of rows, padding included."""
        return padding.capacity(self._coordinates)

    @property
    def active_rows(self) -> mx.array:
        """How many rows exist, as an int32 array of shape ``(1,)``."""
        return manager.active_array(self._coordinates)

    active_count = active_rows

    @property
    def coord_key(self) -> manager.CoordinateMapKey:
        """The key by which ``coord_manager`` knows the coordinate set."""
        return manager.key_of(self._coordinates)

    @property
    def coord_manager(self) -> manager.CoordinateManager:
        """The manager of this coordinate set, and of every set derived from it."""
        return manager.manager_of(self._coordinates)
