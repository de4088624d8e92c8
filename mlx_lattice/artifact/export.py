"""From an MLX model to a bundle."""

import inspect
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
from lattice_contract import SparseTensorType
from mlx import nn
from mlx.utils import tree_flatten

from ..core import records
from ..core.coordinates import Coordinates
from ..core.tensor import SparseTensor, value_of
from ..core.types import as_array
from ..kernels import Identity, alias
from ..nn.inspection import LayerNames, evaluating
from ..storage.files import PathLike
from .bundle import LatticeArtifact, save_lattice_artifact, verified_plan
from .conventions import first_returning, lists_the_same_rows, padding_under
from .emission import write
from .plan import require
from .replay import SparseOrDense, check_replay, features_of, named_outputs
from .tracing import Tracer, UntracedValue, check_three_dimensions
from .writer import dtype_name, tensor_type


def _named_inputs(model: nn.Module, example: Any) -> dict[str, SparseOrDense]:
    if not isinstance(example, Mapping):
        values = example if isinstance(example, tuple | list) else [example]
        parameters = inspect.signature(model.__call__).parameters.values()
        names = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        example = {
            names[i] if i < len(names) else f"input{i}": value for i, value in enumerate(values)
        }
    inputs: dict[str, SparseOrDense] = {}
    for name, value in example.items():
        require(
            name.isidentifier() and name.isascii(),
            f"an input's name must be an ASCII identifier, got {name!r}",
        )
        # Copies, so that two inputs that happen to share coordinates or values are told apart.
        if isinstance(value, SparseTensor):
            rows = Coordinates(value.coordinates.rows, value.stride, dimension=value.dimension)
            inputs[name] = SparseTensor.on(rows, mx.array(value.values), value.declared_batches)
        else:
            array = as_array(value, name)
            inputs[name] = mx.array(array.astype(mx.int32) if array.dtype == mx.int64 else array)
    return inputs


def _declare(tracer: Tracer, name: str, value: SparseOrDense) -> None:
    builder = tracer.writer.builder
    if not isinstance(value, SparseTensor):
        is_count = value.shape == (1,) and value.dtype == mx.int32
        tracer.define(
            value_of(value), builder.argument(name, tensor_type(value, 1 if is_count else "?"))
        )
        return
    check_three_dimensions(value_of(value))
    made = tracer.writer.emit(
        "sparse.make",
        coords=builder.argument(f"{name}_coords", "tensor<?x4xi32>", role="sparse_coords"),
        features=builder.argument(
            f"{name}_features", tensor_type(value.values), role="sparse_features"
        ),
        active=builder.argument(f"{name}_active", "tensor<1xi32>", role="sparse_active"),
        stride=value.stride,
        coord_order="batch_x_y_z",
        result_type=SparseTensorType(dtype_name(value.dtype)),
    )
    tracer.define(value_of(value), made)


def _needs_torch(record: records.Record) -> bool:
    if (
        not isinstance(record, records.Convolution | records.Pooling)
        or record.form.spec.dimension != 3
    ):
        return False
    rows = record.targeted or lists_the_same_rows(record.form, "lattice")
    return not rows or padding_under(record.form, "lattice") is None


def _trace(model: nn.Module, inputs: dict[str, SparseOrDense], by_keyword: bool) -> Tracer:
    layers = LayerNames(model)
    calls: list[tuple[str, records.Record]] = []
    makers: dict[Identity, str] = {}

    def note_maker(layer: str, returned: Any) -> None:
        """The innermost layer to return a value is the one to name if it cannot be followed."""
        if isinstance(returned, SparseTensor | mx.array):
            makers.setdefault(Identity(features_of(returned)), layer)

    def note(record: records.Record) -> None:
        calls.append((layers.current(), records.frozen(record)))

    given = {name: v if isinstance(v, SparseTensor) else alias(v) for name, v in inputs.items()}
    with layers.followed(note_maker), records.recording(note):
        outputs = named_outputs(model(**given) if by_keyword else model(*given.values()))
    convention = "torch" if any(_needs_torch(record) for _, record in calls) else "lattice"
    tracer, layer = Tracer(dict(tree_flatten(model.parameters())), convention), layers.root
    try:
        for name, value in inputs.items():
            _declare(tracer, name, value)
        for layer, record in calls:  # noqa: B007  (the refusal names it)
            check_three_dimensions(record.result)
            write(record, tracer)
        layer, values = layers.root, map(value_of, outputs.values())
        results = [tracer.sparse(v) if v.coordinates else tracer.dense(v.array) for v in values]
    except UntracedValue as error:
        maker = makers.get(error.value, f"the input of {layer}")
        raise ValueError(f"cannot export {maker}: {error}") from None
    except ValueError as error:
        raise ValueError(f"cannot export {layer}: {error}") from None
    tracer.writer.builder.return_(*results, names=list(outputs))
    return tracer


def export_lattice_artifact(
    model: nn.Module, example_inputs: Any, path: PathLike
) -> LatticeArtifact:
    """Trace ``model`` in evaluation mode and write it as a bundle.

    ``example_inputs`` is a ``SparseTensor`` or an array, a tuple of them, or a dict of keyword
    arguments. Whatever the dialect cannot express is a ValueError that names the layer. Python's
    own branches are recorded as the example takes them. The graph names its convention.

    Args:
        model: The network.
        example_inputs: What to call it with.
        path: The bundle's folder.
    """
    inputs, by_keyword = _named_inputs(model, example_inputs), isinstance(example_inputs, Mapping)
    with evaluating(model):
        tracer = _trace(model, inputs, by_keyword)
        artifact = LatticeArtifact(tracer.writer.text(tracer.convention), tracer.writer.weights)
        if tracer.convention == "torch":
            require(
                not first_returning(verified_plan(artifact.graph)),
                f"cannot export {type(model).__name__}: beside layers of convention='torch', a "
                "padded or dilated transposed convolution needs a target",
            )
        check_replay(model, artifact, inputs, by_keyword)
    save_lattice_artifact(path, artifact.graph, artifact.weights, verify=False)
    return artifact
