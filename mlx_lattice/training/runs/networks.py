"""Builds a run's network, and calls one."""

import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from ... import models
from ...core.tensor import SparseTensor, sparse
from ...models.registry import model_class
from .settings import Settings

type Model = Callable[[SparseTensor], SparseTensor]

_CHANNELS = "in_channels", "out_channels"
_COPIES = 6  # of the weights in a step: the old and the new, the gradient, and AdamW's state


def segmenter_name(name: str) -> str:
    """The registry's own name for a model, or for the ``segmenter`` that stands for it."""
    model = model_class(name)
    found: str = getattr(model, "segmenter", model.__name__)
    if found not in (names := models.model_names("segmentation")):
        raise ValueError(f"{found} does not segment; these do: {', '.join(names)}")
    return found


def takes_widths(name: str) -> bool:
    return hasattr(model_class(name), "config_from_widths")


def _defaults(model: type) -> dict[str, Any]:
    """Those of its constructor that JSON holds, as it would give them back."""
    found = {}
    for name, parameter in inspect.signature(model).parameters.items():
        with suppress(TypeError):
            found[name] = json.loads(json.dumps(parameter.default))
    return {name: value for name, value in found.items() if name not in _CHANNELS}


def network_config(settings: Settings) -> dict[str, Any]:
    """The model's arguments but for its channels, with the defaults, which may change later."""
    model: Any = model_class(segmenter_name(settings.model))
    shape = {}
    if takes_widths(model.__name__):
        shape = model.config_from_widths(settings.widths, settings.depth)
    return {**_defaults(model), **shape, **json.loads(settings.model_config)}


def build_network(name: str, config: Mapping[str, Any], inputs: int, outputs: int) -> Any:
    name = segmenter_name(name)
    usual = _defaults(model_class(name))
    given = {key: value for key, value in config.items() if (key, value) not in usual.items()}
    return models.build_model(name, given | dict(zip(_CHANNELS, (inputs, outputs))))


def check_trainable(model: Any) -> None:
    """A new model's weights are not yet in memory, so one that cannot fit is refused at once."""
    import psutil

    size = sum(array.nbytes for array in dict(tree_flatten(model.parameters())).values())
    memory = psutil.virtual_memory().total
    if _COPIES * size > memory:
        raise ValueError(
            f"training this network needs {_COPIES * size / 1e9:,.0f} GB for its weights, and "
            f"the machine has {memory / 1e9:,.0f}; lower `widths` or `depth`"
        )


def row_scores(model: Model, x: SparseTensor) -> mx.array:
    """The float32 features of ``model(x)``, which must keep its rows."""
    y = sparse(model(x), "the model's result")
    rows, same_set = y.coordinates.rows, x.coordinates is y.coordinates
    if not (same_set or np.array_equal(x.coordinates.rows, rows)):
        raise ValueError("the model must return its input's rows, in their order")
    return y.values.astype(mx.float32)
