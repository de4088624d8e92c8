"""Managers and keys, which name coordinate sets, and the MLX arrays that show them."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from ...kernels import alias, int32, same_value
from ..coordinates import Coordinates, Lineage
from ..types import ArrayLike, Axes, AxesLike, Count, active, count_array, host_coords, per_axis
from ..window import KernelSpec
from .padding import capacity, padded_rows, without_padding
from .relations import KernelRelation, RelationTable, relation, transposed_relation

_ids = itertools.count()


@dataclass(frozen=True)
class CoordinateMapKey:
    """A hashable handle on a coordinate set, which it keeps alive.

    Args:
        id: Its number in its manager.
        stride: Of the tensor: how many finest cells one of its cells spans.
        manager_id: That manager's number.
    """

    id: int
    stride: Axes
    manager_id: int
    _sites: Coordinates | None = field(default=None, compare=False, repr=False)


class CoordinateManager:
    """Names coordinate sets by key, for code written for the published package.

    It keeps none alive: a set goes with its last tensor and key.
    """

    def __init__(self) -> None:
        self.id = next(_ids)
        self._sets = weakref.WeakValueDictionary[int, Coordinates]()
        self._by_array = weakref.WeakValueDictionary[tuple[int, Axes, int], Coordinates]()

    def __deepcopy__(self, memo: dict[int, Any]) -> CoordinateManager:
        return self

    def insert_coords(
        self,
        coords: ArrayLike,
        stride: AxesLike = 1,
        active_rows: Count | None = None,
        *,
        dimension: int = 3,
    ) -> CoordinateMapKey:
        """Register ``(N, 1 + dimension)`` coordinates. One unchanged MLX array gives one key.

        Args:
            coords: ``(N, 1 + D)`` integers: the batch, then the spatial axes.
            stride: Of the tensor: how many finest cells one of its cells spans.
            active_rows: How many of the first rows exist. The rest are padding.
            dimension: The number of spatial axes, D, from 1 to 4.
        """
        return key_of(register(self, coords, per_axis(stride, "stride", 1, dimension), active_rows))

    def owns(self, key: CoordinateMapKey) -> bool:
        """Whether ``key`` names one of this manager's sets."""
        found = self._sets.get(key.id) if isinstance(key, CoordinateMapKey) else None
        return found is not None and key_of(found) == key

    def coordinates(self, key: CoordinateMapKey) -> Coordinates:
        """The coordinate set that ``key`` names."""
        if not self.owns(key):
            raise ValueError(f"{key!r} does not belong to this coordinate manager")
        return self._sets[key.id]

    def coords(self, key: CoordinateMapKey) -> mx.array:
        """The set's coordinates, padding included."""
        return coords_array(self.coordinates(key))

    def active_rows(self, key: CoordinateMapKey) -> mx.array:
        """How many of the set's rows exist, as an int32 array of shape ``(1,)``."""
        return active_array(self.coordinates(key))

    def inverse_map(self, source: CoordinateMapKey, target: CoordinateMapKey) -> mx.array:
        """For each row of ``target``, its row in ``source`` or -1."""
        wanted = self.coordinates(target)
        rows = np.asarray(self.coordinates(source).lookup(wanted.rows))
        return int32(np.pad(rows, (0, capacity(wanted) - len(wanted)), constant_values=-1))

    def kernel_relation(
        self,
        key: CoordinateMapKey,
        *,
        kernel_size: AxesLike = 3,
        stride: AxesLike = 1,
        padding: AxesLike = 0,
        dilation: AxesLike = 1,
        convention: str | None = None,
    ) -> KernelRelation:
        """Which rows a convolution links, and by which tap.

        Args:
            key: The input's coordinates, from ``insert_coords``.
            kernel_size: The taps along each axis. Each size is an int, or one for each axis.
            stride: How many cells of the finer side one cell of the coarser spans.
            padding: How far the window is moved towards lower coordinates.
            dilation: The distance between taps.
            convention: ``'lattice'`` or ``'torch'``, as for ``ops.conv``.
        """
        spec = KernelSpec(kernel_size, stride, padding, dilation, dimension=len(key.stride))
        return relation(self.coordinates(key), spec, None, convention)

    def submanifold_kernel_relation(
        self, key: CoordinateMapKey, *, kernel_size: AxesLike = 3, dilation: AxesLike = 1
    ) -> KernelRelation:
        """Which rows a submanifold convolution links, and by which tap.

        Args:
            key: The input's coordinates, from ``insert_coords``.
            kernel_size: The taps along each axis. Each size is an int, or one for each axis.
            dilation: The distance between taps.
        """
        spec = KernelSpec(kernel_size, dilation=dilation, dimension=len(key.stride))
        return relation(self.coordinates(key), spec.require_submanifold())

    def transposed_kernel_relation(
        self,
        key: CoordinateMapKey,
        *,
        kernel_size: AxesLike = 2,
        stride: AxesLike = 2,
        padding: AxesLike = 0,
        dilation: AxesLike = 1,
    ) -> KernelRelation:
        """Which rows a transposed convolution links, and by which tap.

        Args:
            key: The input's coordinates, from ``insert_coords``.
            kernel_size: The taps along each axis. Each size is an int, or one for each axis.
            stride: How many cells of the finer side one cell of the coarser spans.
            padding: How far the window is moved towards lower coordinates.
            dilation: The distance between taps.
        """
        spec = KernelSpec(kernel_size, stride, padding, dilation, dimension=len(key.stride))
        return transposed_relation(self.coordinates(key), spec)

    def generative_relation(
        self, key: CoordinateMapKey, *, kernel_size: AxesLike = 2, stride: AxesLike = 2
    ) -> KernelRelation:
        """Which rows an unpadded transposed convolution links, and by which tap.

        Args:
            key: The input's coordinates, from ``insert_coords``.
            kernel_size: The taps along each axis. Each size is an int, or one for each axis.
            stride: How many cells of the finer side one cell of the coarser spans.
        """
        spec = KernelSpec(kernel_size, stride, dimension=len(key.stride))
        return transposed_relation(self.coordinates(key), spec)

    def target_kernel_relation(
        self,
        key: CoordinateMapKey,
        target_key: CoordinateMapKey,
        *,
        kernel_size: AxesLike = 3,
        stride: AxesLike = 1,
        padding: AxesLike = 0,
        dilation: AxesLike = 1,
        convention: str | None = None,
    ) -> KernelRelation:
        """Which rows a convolution onto given rows links, and by which tap, as a
        ``KernelRelation``.

        Args:
            key: The input's coordinates, from ``insert_coords``.
            target_key: The output's coordinates.
            kernel_size: The taps along each axis. Like the other sizes, it is an int or one for
                each axis.
            stride: How many cells of the finer side one cell of the coarser spans.
            padding: How far the window is moved towards lower coordinates.
            dilation: The distance between taps.
            convention: ``'lattice'`` or ``'torch'``, as for ``ops.conv``.
        """
        spec = KernelSpec(kernel_size, stride, padding, dilation, dimension=len(key.stride))
        return relation(self.coordinates(key), spec, self.coordinates(target_key), convention)

    def target_transposed_view(
        self,
        key: CoordinateMapKey,
        target_key: CoordinateMapKey,
        *,
        kernel_size: AxesLike = 2,
        stride: AxesLike = 2,
        padding: AxesLike = 0,
        dilation: AxesLike = 1,
    ) -> RelationTable:
        """The table of ``conv_transpose3d`` onto target coordinates.

        Args:
            key: The input's coordinates, from ``insert_coords``.
            target_key: The output's coordinates.
            kernel_size: The taps along each axis. Like the other sizes, it is an int or one for
                each axis.
            stride: How many cells of the finer side one cell of the coarser spans.
            padding: How far the window is moved towards lower coordinates.
            dilation: The distance between taps.
        """
        source, target = self.coordinates(key), self.coordinates(target_key)
        spec = KernelSpec(kernel_size, stride, padding, dilation, dimension=source.dimension)
        return transposed_relation(source, spec, target).require_implicit_gemm()


def manager_of(coordinates: Coordinates) -> CoordinateManager:
    if coordinates.lineage.owner is None:
        coordinates.lineage.owner = CoordinateManager()
    manager: CoordinateManager = coordinates.lineage.owner
    return manager


def key_of(coordinates: Coordinates) -> CoordinateMapKey:
    kept: list[weakref.ref[CoordinateMapKey]] = coordinates.cached("_key", list)
    if not kept or (key := kept[0]()) is None:
        manager, number = manager_of(coordinates), coordinates.cached("_id", lambda: next(_ids))
        key = CoordinateMapKey(number, coordinates.stride, manager.id, coordinates)
        kept[:], manager._sets[number] = [weakref.ref(key)], coordinates
    return key


def _handles(coordinates: Coordinates) -> dict[str, tuple[mx.array, mx.array]]:
    """The arrays that callers were given, each beside a private handle on its first value."""
    return coordinates.cached("_handles", dict)


def _hand_out(coordinates: Coordinates, name: str, array: mx.array) -> None:
    _handles(coordinates)[name] = array, alias(array)
    if name == "coords":
        known = id(array), coordinates.stride, len(coordinates)
        manager_of(coordinates)._by_array[known] = coordinates


def _shown(coordinates: Coordinates, name: str, make: Callable[[], mx.array]) -> mx.array:
    """The same array every time, unless the caller has since assigned to it."""
    handles = _handles(coordinates)
    if name not in handles or not same_value(*handles[name]):
        _hand_out(coordinates, name, make())
    return handles[name][0]


def coords_array(coordinates: Coordinates) -> mx.array:
    return _shown(coordinates, "coords", lambda: mx.array(padded_rows(coordinates)))


def active_array(coordinates: Coordinates) -> mx.array:
    return _shown(coordinates, "count", lambda: count_array(len(coordinates)))


def is_array_of(coords: Any, coordinates: Coordinates) -> bool:
    """Whether ``coords`` is the set's own array, and still holds its rows."""
    return _handles(coordinates).get("coords", (None,))[0] is coords and np.array_equal(
        host_coords(coords, dimension=coordinates.dimension), padded_rows(coordinates)
    )


def register(
    manager: CoordinateManager | None, coords: ArrayLike, stride: Axes, count: Count | None
) -> Coordinates:
    """The manager's set for this very array, or else a new one."""
    if manager is not None and isinstance(coords, mx.array) and coords.ndim == 2:
        known = manager._by_array.get((id(coords), stride, active(count, coords.shape[0])))
        if known is not None and is_array_of(coords, known):
            return known
    coordinates = without_padding(coords, stride, count, Lineage(manager))
    if isinstance(coords, mx.array) and coords.dtype in (mx.int32, mx.int64):
        _hand_out(coordinates, "coords", coords)
    if isinstance(count, mx.array) and (count.shape, count.dtype) == ((1,), mx.int32):
        _hand_out(coordinates, "count", count)
    return coordinates


def keyed(
    key: CoordinateMapKey,
    manager: CoordinateManager | None,
    coords: ArrayLike,
    stride: AxesLike,
    count: Count | None,
) -> Coordinates:
    """The set of ``key``, once the other arguments are known to agree with it."""
    if manager is None:
        raise ValueError("coord_key needs the coord_manager that owns it")
    found = manager.coordinates(key)
    if per_axis(stride, "stride", 1, found.dimension) != found.stride:
        raise ValueError(f"stride must be that of coord_key, {found.stride}, got {stride}")
    # NumPy input was copied when it was registered, so only its contents can vouch for it.
    if not (
        is_array_of(coords, found)
        if isinstance(coords, mx.array)
        else np.array_equal(host_coords(coords, dimension=found.dimension), padded_rows(found))
    ):
        raise ValueError("coords must be the manager-owned array that is registered for coord_key")
    if count is not None and active(count, capacity(found)) != len(found):
        raise ValueError(f"active_rows must be that of coord_key, {len(found)}")
    return found


def named_by(name: CoordinateMapKey | ArrayLike, beside: Coordinates, stride: Axes) -> Coordinates:
    """The set that a key or an array names, for the manager of the set ``beside``."""
    manager = manager_of(beside)
    if isinstance(name, CoordinateMapKey):
        return manager.coordinates(name)
    return register(manager, name, stride, None)
