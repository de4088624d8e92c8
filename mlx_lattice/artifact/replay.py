"""Compares an exported program with its model, on inputs that the trace did not see."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from ..core.tensor import SparseTensor
from ..core.types import host
from ..ops import prune_mask
from .bundle import LatticeArtifact
from .plan import require
from .program import compile_lattice_artifact

type SparseOrDense = SparseTensor | mx.array


def features_of(value: SparseOrDense) -> mx.array:
    return value.values if isinstance(value, SparseTensor) else value


def named_outputs(result: Any) -> dict[str, SparseOrDense]:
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


def _thinned(inputs: dict[str, SparseOrDense]) -> dict[str, SparseOrDense]:
    """Other features, on fewer rows where no array goes with them."""
    rng, varied = np.random.default_rng(0), dict(inputs)
    dense_rows = {value.shape[0] for value in inputs.values() if isinstance(value, mx.array)}
    for name, value in inputs.items():
        if isinstance(value, SparseTensor) and len(value.coordinates) not in dense_rows:
            kept = np.arange(len(value.coordinates)) % 2 == 0
            first_of_each_batch = np.unique(value.coordinates.rows[:, 0], return_index=True)[1]
            kept[first_of_each_batch] = True
            value = prune_mask(value, kept)
            value = SparseTensor.on(value.coordinates, value.values)  # with no empty last batch
        feats = features_of(value)
        if mx.issubdtype(feats.dtype, mx.floating):
            feats = feats * mx.array(rng.uniform(0.25, 0.75, feats.shape)).astype(feats.dtype)
            varied[name] = value.with_values(feats) if isinstance(value, SparseTensor) else feats
    return varied


def _with_one_more_batch(x: SparseTensor, last: int) -> SparseTensor:
    """The first row again, in the batch after ``last``."""
    rows = np.concatenate([x.coordinates.rows, x.coordinates.rows[:1]])
    rows[len(x.coordinates) :, 0] = last + 1
    return SparseTensor(rows, mx.concatenate([x.values, x.values[:1]]), x.stride)


def check_replay(
    model: nn.Module,
    artifact: LatticeArtifact,
    inputs: dict[str, SparseOrDense],
    by_keyword: bool,
) -> None:
    """Replay on other rows, features and batches, to expose anything frozen as a constant."""
    program = compile_lattice_artifact(artifact)

    def differing(varied: Mapping[str, SparseOrDense]) -> list[str]:
        wanted = named_outputs(model(**varied) if by_keyword else model(*varied.values()))
        replayed = named_outputs(program(*varied.values())).values()
        return [
            name for (name, want), got in zip(wanted.items(), replayed) if not _agree(got, want)
        ]

    thinned = _thinned(inputs)
    if names := differing(thinned):
        raise ValueError(
            f"cannot export {type(model).__name__}: its {names[0]} depends on the input in a way "
            "that tracing cannot follow, such as a weight or a scalar computed from the features "
            "or coordinates"
        )
    tensors = {name: x for name, x in thinned.items() if isinstance(x, SparseTensor)}
    if tensors and len(tensors) == len(thinned):  # an array may have a row for each batch
        last = max(x.batch_size for x in tensors.values()) - 1
        with suppress(ValueError):  # it takes a fixed number of batches, and says so
            names = differing({name: _with_one_more_batch(x, last) for name, x in tensors.items()})
    if names:
        raise ValueError(
            f"cannot export {type(model).__name__}: its {names[0]} would be right only at the "
            "example's number of batches. Leave out global pooling's batch_size, or make it a "
            "constant"
        )


def _agree(got: SparseOrDense, want: SparseOrDense) -> bool:
    a, b = (host(features_of(side), "result").astype(np.float64) for side in (got, want))
    largest = np.abs(b[np.isfinite(b)]).max(initial=0)
    tolerance = (1e-2 if want.dtype == mx.float16 else 1e-4) * largest
    return a.shape == b.shape and np.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True)
