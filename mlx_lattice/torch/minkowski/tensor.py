"""Tensors, fields and their manager. Coordinates count in cells of the finest level."""

import operator
from collections.abc import Callable
from enum import Enum
from functools import partialmethod
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ...extend import Coordinates
from ..arguments import axes, refuse
from ..bridge import Array, host, untraced
from ..rows import Rows, grouped, rescaled, take


class SparseTensorQuantizationMode(Enum):
    RANDOM_SUBSAMPLE = 0
    UNWEIGHTED_AVERAGE = 1
    UNWEIGHTED_SUM = 2
    NO_QUANTIZATION = 3
    MAX_POOL = 4


class MinkowskiAlgorithm(Enum):
    DEFAULT = 0
    MEMORY_EFFICIENT = 1
    SPEED_OPTIMIZED = 2


_Mode = SparseTensorQuantizationMode
_MERGES = "first", "mean", "sum", "first", "max"  # by mode


class CoordinateMapKey(NamedTuple):
    stride: tuple[int, ...]
    name: str = ""

    def get_tensor_stride(self) -> list[int]:
        return list(self.stride)


class CoordinateManager:
    """The sets of one input. The first of each stride is where a transposed layer returns."""

    def __init__(self, D: int = 3, minkowski_algorithm: Any = None) -> None:
        self.D = D
        self.sets: dict[CoordinateMapKey, Coordinates] = {}

    def add(self, rows: Coordinates, name: str = "") -> CoordinateMapKey:
        key = CoordinateMapKey(rows.stride, name)
        if key in self.sets:
            key = CoordinateMapKey(rows.stride, f"{name}-{len(self.sets)}")
        self.sets[key] = rows
        return key

    @untraced
    def insert(self, coordinates: Tensor, stride: Any) -> tuple[CoordinateMapKey, Rows]:
        if coordinates.ndim != 2:
            raise ValueError(f"coordinates must be a matrix, got {tuple(coordinates.shape)}")
        values, steps = host(coordinates), axes(stride, coordinates.shape[1] - 1, "tensor_stride")
        cells = np.floor(values).astype(np.int32) if values.dtype.kind == "f" else values
        if max(steps) > 1:
            cells, rest = np.divmod(cells, np.array([1, *steps], cells.dtype))
            if rest.any():
                raise ValueError(f"coordinates must be multiples of the tensor_stride {steps}")
        rows = Rows.of(cells)
        return self.add(rows.distinct if max(steps) == 1 else rescaled(rows.distinct, steps)), rows


class Features:
    """What a tensor and a field share."""

    _F: Tensor
    coordinate_manager: CoordinateManager

    F = features = property(lambda self: self._F)
    shape = property(lambda self: self._F.shape)
    dtype = property(lambda self: self._F.dtype)
    device = property(lambda self: self._F.device)
    requires_grad = property(lambda self: self._F.requires_grad)
    D = dimension = property(lambda self: self.coordinate_manager.D)
    coordinates = property(lambda self: self.C)
    _manager = property(lambda self: self.coordinate_manager)

    def __len__(self) -> int:
        return len(self._F)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(features={tuple(self.shape)})"

    def size(self) -> torch.Size:
        return self._F.size()

    def like(self, features: Tensor) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _F=features)
        return other

    def shares_rows(self, other: "Features") -> bool:
        raise NotImplementedError

    def batches(self) -> Array:
        raise NotImplementedError

    def detach(self) -> Self:
        return self.like(self._F.detach())

    @property
    def decomposition_permutations(self) -> list[Tensor]:
        batches = grouped(self.batches(), int(self.batches().max(initial=-1)) + 1)
        order = torch.tensor(np.asarray(batches.indices), device=self.device).long()
        return list(order.split(batches.lengths.tolist()))

    decomposed_features = property(
        lambda self: [self.F[r] for r in self.decomposition_permutations]
    )
    decomposed_coordinates = property(
        lambda self: [self.C[r, 1:] for r in self.decomposition_permutations]
    )
    decomposed_coordinates_and_features = property(
        lambda self: (self.decomposed_coordinates, self.decomposed_features)
    )

    def features_at(self, batch_index: int) -> Tensor:
        return take(self._F, np.flatnonzero(self.batches() == batch_index))

    def coordinates_at(self, batch_index: int) -> Tensor:
        return take(self.coordinates, np.flatnonzero(self.batches() == batch_index))[:, 1:]

    def _on_union(self, other: Any, combine: Callable[[Tensor, Tensor], Tensor]) -> Self:
        raise ValueError("two fields must share their coordinates")

    def _combined(self, combine: Callable[[Tensor, Tensor], Tensor], other: Any) -> Self:
        if not isinstance(other, Features):
            return self.like(combine(self._F, other))
        if self.shares_rows(other):
            return self.like(combine(self._F, other.F))
        return self._on_union(other, combine)

    __add__ = partialmethod(_combined, operator.add)
    __sub__ = partialmethod(_combined, operator.sub)
    __mul__ = partialmethod(_combined, operator.mul)
    __truediv__ = partialmethod(_combined, operator.truediv)


def _checked(features: Tensor, rows: int, device: Any) -> Tensor:
    if features.ndim != 2 or len(features) != rows:
        raise ValueError(f"features must have shape ({rows}, C), got {tuple(features.shape)}")
    return features if device is None else features.to(device)


class SparseTensor(Features):
    def __init__(
        self, features: Tensor, coordinates: Tensor | None = None, tensor_stride: Any = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: _Mode = _Mode.RANDOM_SUBSAMPLE,
        allocator_type: Any = None, minkowski_algorithm: MinkowskiAlgorithm | None = None,
        requires_grad: bool | None = None, device: Any = None,
    ) -> None:  # fmt: skip
        self.quantization_mode = quantization_mode
        self._given: Rows | None = None
        if coordinates is not None and coordinate_map_key is None:
            if coordinates.is_floating_point() and features.dtype == torch.int32:
                raise ValueError("the features come first here, and the int32 coordinates second")
            manager = coordinate_manager or CoordinateManager(coordinates.shape[-1] - 1)
            key, self._given = manager.insert(coordinates, tensor_stride)
            given = _checked(features, len(coordinates), device)
            self._F = self._given.merge(given, _MERGES[quantization_mode.value])
        elif coordinates is None and coordinate_map_key and coordinate_manager:
            manager, key = coordinate_manager, coordinate_map_key
            self._F = _checked(features, len(manager.sets[key]), device)
        else:
            raise ValueError("give coordinates, or else coordinate_map_key and coordinate_manager")
        self.coordinate_manager, self.coordinate_map_key = manager, key
        if requires_grad is not None:
            self._F.requires_grad_(requires_grad)

    tensor_stride = property(lambda self: list(self.coordinate_map_key.stride))
    unique_index = property(
        lambda self: torch.tensor(self._given.firsts, device=self.device).long()
    )
    inverse_mapping = property(
        lambda self: self._given.spread(torch.arange(len(self), device=self.device))
    )

    @property
    def rows(self) -> Coordinates:
        return self.coordinate_manager.sets[self.coordinate_map_key]

    @property
    @untraced
    def C(self) -> Tensor:
        return torch.tensor(
            self.rows.rows * [1, *self.rows.stride], dtype=torch.int32, device=self.device
        )

    def batches(self) -> Array:
        return self.rows.rows[:, 0]

    def shares_rows(self, other: Features) -> bool:
        return isinstance(other, SparseTensor) and other.rows is self.rows

    def on(self, key: CoordinateMapKey, features: Tensor) -> "SparseTensor":
        return SparseTensor(features, None, 1, key, self.coordinate_manager)

    @untraced
    def _on_union(self, other: Any, combine: Callable[[Tensor, Tensor], Tensor]) -> Any:
        """A row that only this tensor has keeps its features. One that it lacks counts as 0."""
        if (
            other.coordinate_manager is not self.coordinate_manager
            or other.rows.stride != self.rows.stride
        ):
            raise ValueError("both tensors must have one coordinate_manager and one tensor_stride")
        union, places = Coordinates.merged(
            np.concatenate([self.rows.rows, other.rows.rows]), dimension=self.D
        )
        theirs = torch.tensor(np.asarray(places.rows)[len(self) :], device=self.device).long()
        own = torch.cat([self.F, self.F.new_zeros(len(union) - len(self), self.shape[1])])
        key = self.coordinate_manager.add(rescaled(union, self.rows.stride), "union")
        return self.on(key, own.index_copy(0, theirs, combine(own[theirs], other.F)))

    @untraced
    def slice(self, X: "TensorField | SparseTensor") -> "TensorField":
        """For each point that made ``X``, the features of the cell that holds it."""
        if isinstance(X, SparseTensor):
            if X._given is None:
                raise ValueError("slice takes a field, or a tensor that was made from coordinates")
            points = X._given.spread(X.C).float()
            X = TensorField(points, points, coordinate_manager=X.coordinate_manager)
        rows = np.asarray(self.rows.lookup(X.cells(self.rows.stride)))
        if (rows < 0).any():
            raise ValueError("the field has points in cells that this tensor lacks")
        return X.like(take(self.F, rows))

    def cat_slice(self, X: "TensorField") -> "TensorField":
        return X.like(torch.cat([self.slice(X).F, X.F], 1))

    def dense(
        self, shape: Any = None, min_coordinate: Tensor | None = None, contract_stride: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        stride = torch.tensor(self.tensor_stride, dtype=torch.int32)
        batch, *position = self.C.cpu().long().T
        cells = torch.stack(position, 1)
        if min_coordinate is None:
            min_coordinate = cells.amin(0, keepdim=True).int()
        else:
            cells = cells - torch.as_tensor(min_coordinate).cpu().reshape(1, -1)
        if (cells < 0).any():
            raise ValueError("a coordinate is negative; pass a min_coordinate that is below all")
        cells = cells // stride if contract_stride else cells
        size = [int(batch.max()) + 1, 0, *(cells.amax(0) + 1).tolist()] if shape is None else shape
        grid = self.F.new_zeros(size[0], self.shape[1], *size[2:])
        grid[batch, :, *cells.T] = self.F
        return grid, min_coordinate, stride


class TensorField(Features):
    def __init__(
        self, features: Tensor, coordinates: Tensor | None = None, tensor_stride: Any = 1,
        coordinate_field_map_key: Tensor | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: _Mode = _Mode.UNWEIGHTED_AVERAGE,
        allocator_type: Any = None, minkowski_algorithm: MinkowskiAlgorithm | None = None,
        requires_grad: bool | None = None, device: Any = None,
    ) -> None:  # fmt: skip
        """A field's key is its tensor of points."""
        points = coordinate_field_map_key if coordinates is None else coordinates.clone()
        if points is None:
            raise ValueError("give coordinates, or else coordinate_field_map_key")
        self._F, self.quantization_mode = _checked(features, len(points), device), quantization_mode
        self.coordinate_field_map_key = points
        self.coordinate_manager = coordinate_manager or CoordinateManager(points.shape[1] - 1)
        self._made: dict[tuple[int, ...], tuple[CoordinateMapKey, Rows]] = {}
        if requires_grad is not None:
            self._F.requires_grad_(requires_grad)

    C = property(lambda self: self.coordinate_field_map_key.to(self.device, torch.float32))

    def batches(self) -> Array:
        return host(self.coordinate_field_map_key)[:, 0].round().astype(np.int64)

    def shares_rows(self, other: Features) -> bool:
        return getattr(other, "coordinate_field_map_key", None) is self.coordinate_field_map_key

    def cells(self, stride: tuple[int, ...]) -> Array:
        own = np.floor(host(self.coordinate_field_map_key)[:, 1:]).astype(np.int64) // stride
        return np.column_stack([self.batches(), own]).astype(np.int32)

    @untraced
    def sparse(
        self, tensor_stride: Any = 1, coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: SparseTensorQuantizationMode | None = None,
    ) -> SparseTensor:  # fmt: skip
        refuse("TensorField.sparse", coordinate_map_key=coordinate_map_key)
        stride = axes(tensor_stride, self.D, "tensor_stride")
        mode = quantization_mode or self.quantization_mode
        if stride not in self._made:
            cells = torch.from_numpy(self.cells(stride) * np.array([1, *stride], np.int32))
            self._made[stride] = self.coordinate_manager.insert(cells, stride)
        key, rows = self._made[stride]
        return SparseTensor(
            rows.merge(self.F, _MERGES[mode.value]), None, 1, key, self.coordinate_manager
        )
