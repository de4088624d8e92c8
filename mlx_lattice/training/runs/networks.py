"""Builds a run's network, and calls one."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from ... import models
from ...core.tensor import SparseTensor, sparse
from ...models.registry import model_class
from .settings import Settings

type Model = Callable[[SparseTensor], SparseTensor]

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


def network_config(settings: Settings) -> dict[str, Any]:
    """The model's arguments, but for its input and output channels."""
    model: Any = model_class(segmenter_name(settings.model))
    shape = {}
    if takes_widths(model.__name__):
        shape = model.config_from_widths(settings.widths, settings.depth)
    return {**shape, **json.loads(settings.model_config)}


def build_network(name: str, config: Mapping[str, Any], inputs: int, outputs: int) -> Any:
    channels = {"in_channels": inputs, "out_channels": outputs}
    return models.build_model(segmenter_name(name), {**config, **channels})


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
