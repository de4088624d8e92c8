"""One optimizer step, on one machine or summed over several."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.optimizers import Optimizer
from mlx.utils import tree_flatten, tree_unflatten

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


def _joined(arrays: Sequence[mx.array]) -> mx.array:
    return mx.concatenate([array.reshape(-1) for array in arrays])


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
    FloatingPointError before any weight changes. The optimizer sees all parameters as one vector,
    so it must be an elementwise one, such as SGD or Adam.
    """

    def total(value: mx.array) -> mx.array:
        return value if group is None else mx.distributed.all_sum(value, group=group, stream=mx.cpu)

    scale = _FLOAT16_LOSS_SCALE if dtype == mx.float16 else 1.0
    mass = mx.maximum(total((batch.label_counts * weights).sum()), 1e-12)

    def scaled_loss() -> mx.array:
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

    loss, tree = nn.value_and_grad(model, scaled_loss)()
    names, grads = zip(*dict(tree_flatten(tree)).items())
    flat = total(_joined([loss, *grads]))
    flat = flat if scale == 1 else flat / scale
    value = float(mx.where(mx.isfinite(flat.sum()), flat[0], math.nan))
    if math.isnan(value):
        advice = "use --dtype bfloat16 or float32, or " if dtype == mx.float16 else ""
        raise FloatingPointError(
            f"the loss or its gradient is NaN or infinite; {advice}lower --learning-rate"
        )
    # One vector for the optimizer too: MLX's cost per op would otherwise exceed the arithmetic.
    parameters = dict(tree_flatten(model.trainable_parameters()))
    before = {"all": _joined([parameters[name] for name in names])}
    after = optimizer.apply_gradients({"all": flat[1:]}, before)["all"]
    parts = mx.split(after, list(accumulate(grad.size for grad in grads))[:-1])
    model.update(
        tree_unflatten(
            [(n, p.reshape(g.shape).astype(g.dtype)) for n, p, g in zip(names, parts, grads)]
        )
    )
    # MLX updates on one thread, which leaves the others to build the next step's graph.
    mx.async_eval(model.parameters(), optimizer.state)
    return value
