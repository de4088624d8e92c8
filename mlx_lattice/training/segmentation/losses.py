"""The loss of segmentation."""

from typing import Any

import mlx.core as mx

from ...kernels import softmax
from ..loop.ranks import Ranks
from .batches import Batch, cross_entropy

_OVERLAP_WEIGHT = 1.5


def _overlaps(logits: mx.array, label_counts: mx.array) -> mx.array:
    """Per class, the expected numbers of points that are hits, are predicted, and are true."""
    chances = softmax(logits.astype(mx.float32))
    predicted = chances * label_counts.sum(axis=1, keepdims=True)
    return mx.stack(
        [part.sum(axis=0) for part in (chances * label_counts, predicted, label_counts)]
    )


def segmentation_share(model: Any, batch: Batch, weights: mx.array, ranks: Ranks) -> mx.array:
    """This rank's part of the mean weighted cross-entropy plus the soft IoU loss of all points."""
    mass = mx.maximum(ranks.total((batch.label_counts * weights).sum()), 1e-12)
    logits = model(batch.x).values
    if logits.shape != batch.label_counts.shape:
        raise ValueError(
            f"the model must give scores of shape {batch.label_counts.shape}, got {logits.shape}"
        )
    entropy = cross_entropy(logits, batch.label_counts, weights) / mass
    own = _overlaps(logits, batch.label_counts)
    fixed = mx.stop_gradient(own)
    hits, predicted, true = ranks.total(fixed) + (own - fixed)
    missed = mx.where(true > 0, 1 - hits / mx.maximum(predicted + true - hits, 1), 0)
    overlap = _OVERLAP_WEIGHT * missed.sum() / mx.maximum((true > 0).sum(), 1)
    # Every rank holds the whole of this term, but only its own share of the gradient.
    return entropy + overlap - (mx.stop_gradient(overlap) if ranks.rank else 0)
