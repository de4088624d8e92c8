"""A registered model as one file: its name, configuration, weights and changed attributes."""

import json
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn import Module
from mlx.utils import tree_flatten

from ..core.conventions import assuming_lattice
from ..core.state import keeping_random_state
from ..nn import EventLinear
from ..storage.files import PathLike, write_bytes
from ..storage.records import encode_tensors, load_tensors
from .attributes import (
    ARRAY_PREFIX,
    DATA,
    describe,
    dotted,
    kinds_in,
    packed,
    restore,
    unpack_into,
    without_fixed,
)
from .registry import build_model, model_class, model_config

FORMAT_VERSION = 2
_EMPTY: list[Any] = [None, ["dict", []], ["list", []], ["tuple", []], ["set", []]]


def _rebuilt(name: str, config: Mapping[str, Any], weights: Mapping[str, mx.array]) -> Any:
    """The model with these weights. Making it leaves MLX's random state as it was."""
    ours = model_class(name).__module__.startswith("mlx_lattice.")
    depths = [value for key, value in config.items() if ours and key.endswith("depths")]
    if any(
        np.size(value) > len(weights) or np.sum(value, dtype=float) > len(weights)
        for value in depths
    ):
        raise ValueError("the configuration has more layers than there are weights")
    with keeping_random_state(), assuming_lattice():
        model = build_model(name, config)
    # The number of a matrix's entries may be drawn at random, and is checked when it is restored.
    drawn = {path for path, layer in model.named_modules() if isinstance(layer, EventLinear)}
    wanted = dict(tree_flatten(model.parameters()))
    for key in sorted(wanted.keys() | weights.keys()):
        is_shared = key in wanted and key in weights
        is_drawn = key.rpartition(".")[0] in drawn and not key.endswith("bias")
        if not is_shared or (wanted[key].shape != weights[key].shape and not is_drawn):
            raise ValueError(f"the weights are not those that the configuration builds, at {key}")
    return model.load_weights(list(weights.items()), strict=False)


def _is_same(first: Any, second: Any) -> bool:
    return json.dumps(first) == json.dumps(second)  # NaN equals itself, and True is not 1


def _attributes_to_store(
    model: Module, rebuilt: Module, weights: Mapping[str, mx.array]
) -> tuple[dict[str, mx.array], dict[str, str]]:
    """Those that turn ``rebuilt`` into ``model``, which is tried."""
    own, arrays = describe(model, weights)
    built, _ = describe(rebuilt, weights)
    layers = dict(rebuilt.named_modules())
    originals = dict(model.named_modules())
    # A private attribute that starts empty and that no file can hold is a cache, if no function.
    caches = {
        place
        for place in own
        if place[1].startswith("_")
        and "other" in kinds_in(own[place])
        and built.get(place) in _EMPTY
        and not callable(getattr(originals[place[0]], place[1]))
    }
    stored = {
        place: description
        for place, description in own.items()
        if place not in caches
        and place[0] in layers
        and (kinds_in(description) & DATA or not _is_same(description, built.get(place, ["none"])))
    }
    restore(rebuilt, stored, arrays)
    restored, their_arrays = describe(rebuilt, weights)
    for place in sorted((own.keys() | restored.keys()) - caches):
        is_whole = _is_same(own.get(place, ["none"]), restored.get(place, ["none"]))
        prefix = f"{ARRAY_PREFIX}{dotted(place)}."
        if is_whole and "other" in kinds_in(own[place]):
            inside = [name for name in arrays if name.startswith(prefix)]
            is_whole = all(
                mx.array_equal(arrays[n], their_arrays[n], equal_nan=True) for n in inside
            )
        if not is_whole:
            raise ValueError(
                f"{dotted(place)} is not what the configuration builds, and is nothing that a "
                "file can hold; let the constructor make it, or export the model as an artifact"
            )
    return packed(stored, arrays)


def save_model(model: Module, path: PathLike) -> None:
    """Write a registered model as one safetensors file, from which ``load_model`` builds it.

    The file holds its name, configuration and weights, the arrays and matrices that are not
    parameters, and every setting that was changed since it was built. A change that a file cannot
    hold, such as a layer of another class or a quantized one, is a ValueError: export such a model
    as an artifact. The file is replaced only once the new one is whole.

    Args:
        model: An instance of a registered class.
        path: The file to write.
    """
    name, config = model_config(model)
    weights = dict(tree_flatten(model.parameters()))
    arrays, attributes = _attributes_to_store(model, _rebuilt(name, config, weights), weights)
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "model": name,
        "config": json.dumps(config),
        **attributes,
    }
    write_bytes(path, encode_tensors(weights | arrays, metadata))


def load_model(path: PathLike) -> Any:
    """The model that ``save_model`` wrote to ``path``, in evaluation mode."""
    arrays, metadata = load_tensors(path)
    if not {"model", "config", "format_version"} <= metadata.keys():
        raise ValueError(f"{path} holds weights but no model; build it and call load_weights")
    if metadata["format_version"] not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(
            f"{path} has format version {metadata['format_version']}; upgrade mlx-lattice"
        )
    weights = without_fixed(arrays)
    try:
        model = _rebuilt(metadata["model"], dict(json.loads(metadata["config"])), weights)
        unpack_into(model, arrays, metadata)
        for layer in model.modules():
            if isinstance(layer, EventLinear):
                layer.matrix  # noqa: B018  # refuses weights that its matrix cannot take
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    return model.eval()
