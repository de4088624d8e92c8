"""Takes a model's weights over to the same model for other classes."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten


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
