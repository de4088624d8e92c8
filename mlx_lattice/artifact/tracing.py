"""Follows a model's arrays and coordinate sets, and knows the graph's value for each."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from lattice_contract import SparseTensorType, SSAValue

from ..core.coordinates import Coordinates
from ..core.quantized import QuantizedWeight
from ..core.records import Value
from ..core.types import as_array
from ..kernels import Identity
from .plan import require
from .writer import GraphWriter, dtype_name, tensor_type


class UntracedValue(ValueError):
    """A value that no dialect op made."""

    def __init__(self, value: Identity) -> None:
        super().__init__(
            "a raw MLX op, or a layer that the lattice dialect lacks, changes the features; an "
            "artifact can hold only mlx_lattice's own layers and ops"
        )
        self.value = value


def check_three_dimensions(value: Value) -> None:
    dimension = 3 if value.coordinates is None else value.coordinates.dimension
    require(dimension == 3, f"an artifact has three dimensions, but here dimension={dimension}")


def type_of(value: Value) -> SparseTensorType | str:
    check_three_dimensions(value)
    if value.coordinates is None:
        return tensor_type(value.array)
    return SparseTensorType(dtype_name(value.array.dtype))


class Tracer:
    """Follows arrays by value.

    ``convention`` is the reading that the graph is written for.
    """

    def __init__(self, parameters: dict[str, mx.array], convention: str) -> None:
        self.writer, self.convention = GraphWriter(), convention
        self._keys = {Identity(array): name for name, array in parameters.items()}
        self._dense: dict[Identity, SSAValue] = {}
        self._sparse: dict[tuple[Coordinates | None, Identity], SSAValue] = {}
        self._sets: dict[Coordinates | None, SSAValue] = {}
        self._carriers: dict[
            Identity, SSAValue
        ] = {}  # features that are still inside a sparse value
        self._weights: dict[Any, SSAValue] = {}

    def follows(self, array: mx.array) -> bool:
        """Whether the array depends on the input."""
        return (key := Identity(array)) in self._dense or key in self._carriers

    def carry(self, value: Value, made: SSAValue) -> SSAValue:
        """Note that ``made`` has the value's coordinates, whatever its features."""
        self._sets.setdefault(value.coordinates, made)
        return made

    def define(self, value: Value, made: SSAValue) -> None:
        key = Identity(value.array)
        if value.coordinates is None:
            self._dense[key] = made
        else:
            self._sparse[value.coordinates, key] = self._carriers[key] = self.carry(value, made)

    def emit(self, name: str, result: Value, /, **arguments: Any) -> None:
        self.define(result, self.writer.emit(name, result_type=type_of(result), **arguments))

    def features(self, sparse: SSAValue, like: mx.array) -> SSAValue:
        types = "tensor<?x4xi32>", tensor_type(like), "tensor<1xi32>"
        parts: list[SSAValue] = self.writer.emit(
            "sparse.decompose", input=sparse, result_types=types
        )
        return parts[1]

    def dense(self, array: Any) -> SSAValue:
        key = Identity(as_array(array, "a tensor"))
        if key not in self._dense:
            if key not in self._carriers:
                raise UntracedValue(key)
            self._dense[key] = self.features(self._carriers[key], array)
        return self._dense[key]

    def rows_of(self, value: Value) -> SSAValue:
        require(
            value.coordinates in self._sets,
            "it uses coordinates that do not come from the inputs through dialect ops",
        )
        return self._sets[value.coordinates]

    def on(self, value: Value, features: SSAValue) -> SSAValue:
        rows, kind = self.rows_of(value), type_of(value)
        made: SSAValue = self.writer.emit(
            "sparse.with_features", input=rows, features=features, result_type=kind
        )
        return made

    def sparse(self, value: Value) -> SSAValue:
        key = value.coordinates, Identity(value.array)
        if key not in self._sparse:
            self.define(value, self.on(value, self.dense(value.array)))
        return self._sparse[key]

    def weight(
        self,
        given: Any,
        family: str,
        dtype: mx.Dtype = mx.float32,
        arrange: Callable[[mx.array], mx.array] = lambda w: w,
    ) -> SSAValue | None:
        if given is None:
            return None
        packed = isinstance(given, QuantizedWeight)
        value = given if packed else arrange(as_array(given, "a weight"))
        source = Identity(given.weight if packed else as_array(given, "a weight"))
        require(
            source not in self._dense and source not in self._carriers,
            "a weight may not depend on the input",
        )
        key = source, family, dtype, None if packed else value.shape
        if key not in self._weights:
            name = self._keys.get(source, f"constant.{len(self._weights)}")
            self._weights[key] = self.writer.weight(name, value, family, dtype)
        return self._weights[key]
