"""The network of a run: built from its settings, or taken over from another run."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from ... import models
from ...models.registry import model_class
from .settings import Settings

_HEAD_SIZE, _PATCH = 16, 128


def segmenter_name(name: str) -> str:
    """The registry's own name for it. The transformer's backbone stands for its segmenter."""
    found = model_class(name).__name__
    found = {"PointTransformerV3": "PointTransformerSegmenter"}.get(found, found)
    if found not in (names := models.model_names("segmentation")):
        raise ValueError(f"{found} does not segment; these do: {', '.join(names)}")
    return found


def _transformer_shape(widths: tuple[int, ...], depth: int) -> dict[str, Any]:
    """V3 at the size that the settings ask for; its own defaults have 46 million weights."""
    shape: dict[str, Any] = {"stride": [2] * (len(widths) - 1), "drop_path": 0.0, "mlp_ratio": 2}
    for side, channels in (("enc", widths), ("dec", widths[:-1])):
        shape |= {
            f"{side}_channels": channels,
            f"{side}_depths": [depth] * len(channels),
            f"{side}_num_head": [1 if c % _HEAD_SIZE else c // _HEAD_SIZE for c in channels],
            f"{side}_patch_size": [_PATCH] * len(channels),
        }
    return shape


def build_network(settings: Settings, inputs: int, outputs: int) -> Any:
    name = segmenter_name(settings.model)
    accepted = inspect.signature(model_class(name)).parameters
    usual = {"widths": settings.widths, "depths": settings.depth, "depth": settings.depth}
    shape = {key: value for key, value in usual.items() if key in accepted}
    if name == "PointTransformerSegmenter":
        shape = _transformer_shape(settings.widths, settings.depth)
    given = json.loads(settings.model_config)
    return models.build_model(
        name, shape | given | {"in_channels": inputs, "out_channels": outputs}
    )


def inherit(
    model: Any,
    wider: Any,
    weights: Mapping[str, mx.array],
    old: tuple[int, ...],
    new: tuple[int, ...],
) -> None:
    """Load the weights of a model for the ``old`` classes. A class that is new keeps its start.

    ``wider`` is the same model with one more class, which shows where the classes lie.
    """
    own, other = (dict(tree_flatten(m.parameters())) for m in (model, wider))
    taken = []
    for name, array in own.items():
        axes = [
            i for i, sizes in enumerate(zip(array.shape, other[name].shape)) if len(set(sizes)) > 1
        ]
        if not axes:
            taken.append((name, weights[name]))
        elif len(axes) == 1 and array.shape[axes[0]] == len(new):
            rows = [old.index(code) if code in old else len(old) + i for i, code in enumerate(new)]
            both = mx.concatenate([weights[name], array], axis=axes[0])
            taken.append((name, mx.take(both, mx.array(rows), axis=axes[0])))
    model.load_weights(taken, strict=False)
