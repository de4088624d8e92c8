"""One optimizer step, on one machine or summed over several."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.optimizers import Optimizer
from mlx.utils import tree_map

from ..kernels import alias, concatenate, cut_like
from .batches import Batch, cross_entropy

_OVERLAP_WEIGHT = 1.5
_FLOAT16_LOSS_SCALE = 256.0  # keeps small gradients above float16's smallest numbers


def _overlaps(logits: mx.array, label_counts: mx.array) -> mx.array:
    """Per class, the expected numbers of points that are hits, are predicted, and are true."""
    chances = mx.softmax(logits.astype(mx.float32), axis=1)
    predicted = chances * label_counts.sum(axis=1, keepdims=True)
    return mx.stack(
        [part.sum(axis=0) for part in (chances * label_counts, predicted, label_counts)]
    )


def _snapshot(tree: Any) -> Any:
    return tree_map(lambda leaf: alias(leaf) if isinstance(leaf, mx.array) else leaf, tree)


class _Places:
    """Where some of a model's arrays are kept. MLX's tree functions would walk it for every use."""

    def __init__(self, model: nn.Module, tree: Any) -> None:
        self._places: list[tuple[Any, Any]] = []
        self._find(model, tree)

    def _find(self, holder: Any, tree: Any) -> None:
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if isinstance(child, mx.array):
                self._places.append((holder, key))
            elif child:
                self._find(holder[key], child)

    def read(self) -> list[mx.array]:
        return [alias(holder[key]) for holder, key in self._places]

    def write(self, arrays: Sequence[mx.array]) -> None:
        for (holder, key), array in zip(self._places, arrays, strict=True):
            holder[key] = array


@dataclass(frozen=True)
class Step:
    """A step that the model and the optimizer already hold, but whose loss is not yet known."""

    state: _Places
    optimizer: Optimizer
    dtype: mx.Dtype
    loss: mx.array
    changed: Any
    earlier: tuple[Any, Any]

    def start(self) -> "Step":
        # Apart, so that the loss can be read while the update still runs.
        mx.async_eval(self.loss)
        mx.async_eval(self.changed)
        return self

    def undo(self) -> None:
        self.state.write(self.earlier[0])
        self.optimizer.state = self.earlier[1]

    def finish(self) -> float:
        """Wait for the loss. If it is not finite, undo this step and any later one, and raise."""
        if not math.isnan(value := float(self.loss)):
            return value
        self.undo()
        advice = "use --dtype bfloat16 or float32, or " if self.dtype == mx.float16 else ""
        raise FloatingPointError(
            f"the loss or its gradient is NaN or infinite; {advice}lower --learning-rate"
        )


def train_step(
    model: nn.Module,
    optimizer: Optimizer,
    batch: Batch,
    weights: mx.array,
    *,
    dtype: mx.Dtype = mx.float32,
    group: Any = None,
) -> float:
    """Descend the labelled points' mean weighted cross-entropy plus soft IoU loss, and return it.

    With an ``mx.distributed`` group, the mean is over every rank's points, so a rank counts by
    how many labelled points it has. A loss or gradient that is not finite raises
    FloatingPointError, and leaves the weights, the running statistics and the optimizer as they
    were. The optimizer sees all parameters as one vector, so it must be an elementwise one, such
    as SGD or Adam.
    """
    return build_step(model, optimizer, batch, weights, dtype, group).start().finish()


def build_step(
    model: nn.Module,
    optimizer: Optimizer,
    batch: Batch,
    weights: mx.array,
    dtype: mx.Dtype = mx.float32,
    group: Any = None,
) -> Step:
    """The graph of ``train_step``, with nothing evaluated."""

    def total(value: mx.array) -> mx.array:
        return value if group is None else mx.distributed.all_sum(value, group=group, stream=mx.cpu)

    scale = _FLOAT16_LOSS_SCALE if dtype == mx.float16 else 1.0
    mass = mx.maximum(total((batch.label_counts * weights).sum()), 1e-12)

    def scaled_loss(parameters: list[mx.array]) -> mx.array:
        trainable.write(parameters)
        logits = model(batch.x.astype(dtype)).feats
        entropy = cross_entropy(logits, batch.label_counts, weights) / mass
        own = _overlaps(logits, batch.label_counts)
        fixed = mx.stop_gradient(own)
        hits, predicted, true = total(fixed) + (own - fixed)
        missed = mx.where(true > 0, 1 - hits / mx.maximum(predicted + true - hits, 1), 0)
        overlap = _OVERLAP_WEIGHT * missed.sum() / mx.maximum((true > 0).sum(), 1)
        # Every rank holds the whole of this term, but only its own share of the gradient.
        repeated = 0 if group is None or group.rank() == 0 else mx.stop_gradient(overlap)
        return (entropy + overlap - repeated) * scale

    state = _Places(model, model.parameters())
    trainable = _Places(model, model.trainable_parameters())
    earlier, parameters = (state.read(), _snapshot(optimizer.state)), trainable.read()
    if not parameters:
        raise ValueError("the model has no trainable parameter; unfreeze some")
    loss, grads = mx.value_and_grad(scaled_loss)(parameters)
    flat = total(concatenate([loss, *grads]))
    flat = flat if scale == 1 else flat / scale
    # One vector for the optimizer too: MLX's cost per op would otherwise exceed the arithmetic.
    after = optimizer.apply_gradients({"all": flat[1:]}, {"all": concatenate(parameters)})["all"]
    trainable.write(cut_like(after, grads))
    checked = mx.where(mx.isfinite(flat.sum()), flat[0], math.nan)
    changed = state.read(), _snapshot(optimizer.state)
    return Step(state, optimizer, dtype, checked, changed, earlier)
