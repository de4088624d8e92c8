"""From an MLX model to a bundle."""

import inspect
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

import mlx.core as mx
import numpy as np
from lattice_contract import SparseTensorType
from mlx import nn
from mlx.utils import tree_flatten

from ..core.observe import observing
from ..core.tensor import SparseTensor
from ..core.types import as_array, host
from ..io.storage import PathLike
from ..kernels import native
from ..nn.inspection import LayerNames, evaluating
from ..ops import prune_mask
from .bundle import LatticeArtifact, save_lattice_artifact
from .plan import require
from .program import compile_lattice_artifact
from .tracing import Tracer, UntracedValue
from .writer import dtype_name, tensor_type

type Value = SparseTensor | mx.array


def _features(value: Value) -> mx.array:
    return value.feats if isinstance(value, SparseTensor) else value


def _named_inputs(model: nn.Module, example: Any) -> dict[str, Value]:
    if not isinstance(example, Mapping):
        values = example if isinstance(example, tuple | list) else [example]
        parameters = inspect.signature(model.__call__).parameters.values()
        names = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        example = {
            names[i] if i < len(names) else f"input{i}": value for i, value in enumerate(values)
        }
    inputs: dict[str, Value] = {}
    for name, value in example.items():
        require(
            name.isidentifier() and name.isascii(),
            f"an input's name must be an ASCII identifier, got {name!r}",
        )
        # Copies, so that two inputs that happen to share coordinates or values are told apart.
        if isinstance(value, SparseTensor):
            inputs[name] = SparseTensor(value._sites.rows, mx.array(value._values), value.stride)
        else:
            array = as_array(value, name)
            inputs[name] = mx.array(array.astype(mx.int32) if array.dtype == mx.int64 else array)
    return inputs


def _declare(tracer: Tracer, name: str, value: Value) -> None:
    builder = tracer.writer.builder
    if not isinstance(value, SparseTensor):
        is_count = value.shape == (1,) and value.dtype == mx.int32
        tracer.define(value, builder.argument(name, tensor_type(value, 1 if is_count else "?")))
        return
    made = tracer.writer.emit(
        "sparse.make",
        coords=builder.argument(f"{name}_coords", "tensor<?x4xi32>", role="sparse_coords"),
        features=builder.argument(
            f"{name}_features", tensor_type(value.feats), role="sparse_features"
        ),
        active=builder.argument(f"{name}_active", "tensor<1xi32>", role="sparse_active"),
        stride=value.stride,
        coord_order="batch_x_y_z",
        result_type=SparseTensorType(dtype_name(value.dtype)),
    )
    tracer.define(value, made)


def _named_outputs(result: Any) -> dict[str, Value]:
    if isinstance(result, tuple | list):
        result = {f"output{i}": value for i, value in enumerate(result)}
    outputs = dict(result) if isinstance(result, Mapping) else {"output": result}
    for name, value in outputs.items():
        require(
            isinstance(value, SparseTensor | mx.array),
            f"a model must return tensors, got {type(value).__name__}",
        )
        require(str(name).isidentifier(), f"an output's name must be an identifier, got {name!r}")
    return outputs


def _trace(model: nn.Module, inputs: dict[str, Value], by_keyword: bool) -> LatticeArtifact:
    tracer, layers = Tracer(dict(tree_flatten(model.parameters()))), LayerNames(model)
    makers: dict[int, tuple[str, mx.array]] = {}

    def note_maker(frame: FrameType, event: str, returned: Any) -> None:
        """The innermost layer to return a value is the one to name if it cannot be followed."""
        if (
            event == "return"
            and isinstance(returned, SparseTensor | mx.array)
            and (layer := layers.of(frame))
        ):
            makers.setdefault(
                native.value_id(_features(returned)), (layer, native.alias(_features(returned)))
            )

    earlier = sys.getprofile()

    def record(name: str, arguments: dict[str, Any], result: Any) -> None:
        try:
            tracer(name, arguments, result)
        except ValueError as error:
            raise refusal(error, layers.current()) from None

    def refusal(error: ValueError, layer: str) -> ValueError:
        if isinstance(error, UntracedValue):
            layer = (
                makers[error.value_id][0] if error.value_id in makers else f"the input of {layer}"
            )
        return ValueError(f"cannot export {layer}: {error}")

    for name, value in inputs.items():
        _declare(tracer, name, value)
    sys.setprofile(note_maker)
    try:
        with observing(record):
            outputs = _named_outputs(model(**inputs) if by_keyword else model(*inputs.values()))
    finally:
        sys.setprofile(earlier)
    try:
        results = [
            tracer.sparse(v) if isinstance(v, SparseTensor) else tracer.dense(v)
            for v in outputs.values()
        ]
    except ValueError as error:
        raise refusal(error, layers.root) from None
    tracer.writer.builder.return_(*results, names=list(outputs))
    return LatticeArtifact(tracer.writer.text(), tracer.writer.weights)


def _check_replay(
    model: nn.Module, artifact: LatticeArtifact, inputs: dict[str, Value], by_keyword: bool
) -> None:
    """Replay on other rows and features, to expose anything frozen as a constant."""
    rng, varied = np.random.default_rng(0), dict(inputs)
    dense_rows = {value.shape[0] for value in inputs.values() if isinstance(value, mx.array)}
    for name, value in inputs.items():
        if isinstance(value, SparseTensor) and value.capacity not in dense_rows:
            kept = np.arange(value.capacity) % 2 == 0
            kept[np.unique(value._sites.rows[:, 0], return_index=True)[1]] = True  # in every batch
            value = prune_mask(value, kept)
        if mx.issubdtype((feats := _features(value)).dtype, mx.floating):
            feats = feats * mx.array(rng.uniform(0.25, 0.75, feats.shape)).astype(feats.dtype)
            varied[name] = value.replace(feats=feats) if isinstance(value, SparseTensor) else feats
    wanted = _named_outputs(model(**varied) if by_keyword else model(*varied.values()))
    replayed = compile_lattice_artifact(artifact, convention="lattice")(*varied.values())
    for (name, want), got in zip(wanted.items(), _named_outputs(replayed).values()):
        a, b = (host(_features(side), name).astype(np.float64) for side in (got, want))
        tolerance = (1e-2 if want.dtype == mx.float16 else 1e-4) * np.abs(b[np.isfinite(b)]).max(
            initial=0
        )
        require(
            a.shape == b.shape and np.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True),
            f"cannot export {type(model).__name__}: its {name} depends on the input in a way that "
            "tracing cannot follow, such as a weight or a scalar computed from the features "
            "or coordinates",
        )


def export_lattice_artifact(
    model: nn.Module, example_inputs: Any, path: PathLike
) -> LatticeArtifact:
    """Trace ``model`` in evaluation mode and write it as a bundle.

    ``example_inputs`` is a ``SparseTensor`` or an array, a tuple of them, or a dict of keyword
    arguments. Whatever the dialect cannot express is a ValueError that names the layer. Python's
    own branches are recorded as the example takes them.
    """
    inputs, by_keyword = _named_inputs(model, example_inputs), isinstance(example_inputs, Mapping)
    with evaluating(model):
        artifact = _trace(model, inputs, by_keyword)
        _check_replay(model, artifact, inputs, by_keyword)
    save_lattice_artifact(path, artifact.graph, artifact.weights, verify=False)
    return artifact
