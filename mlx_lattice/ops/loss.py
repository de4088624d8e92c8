"""Losses over the rows of a tensor or a matrix."""

import numbers

import mlx.core as mx
import numpy as np

from .. import kernels
from ..core.tensor import SparseTensor
from ..core.types import INT32_MAX, ArrayLike, as_array, choice, host, integer, per_channel
from ..extend import primitive, values_of
from ..kernels import int32


def _labels(given: ArrayLike, classes: int, ignored: int) -> mx.array:
    """int32 labels. Those that are known now are checked; traced ones give NaN if wrong."""
    try:
        mx.eval(given)
    except ValueError:
        return mx.clip(
            as_array(given, "targets").astype(mx.int64), -INT32_MAX - 1, INT32_MAX
        ).astype(mx.int32)
    labels = host(given, "targets")
    if (wrong := labels[((labels < 0) | (labels >= classes)) & (labels != np.int64(ignored))]).size:
        raise ValueError(
            f"targets holds the label {wrong[0]}, which is neither a class (0 to {classes - 1}) "
            f"nor ignore_index ({ignored})"
        )
    return int32(labels)


def _total(values: mx.array) -> mx.array:
    """As accurate over millions of rows as over a few, which MLX's own sum on a CPU is not."""
    if values.size <= 1024:
        return values.sum()
    return _total(mx.pad(values, (0, -values.size % 1024)).reshape(-1, 1024).sum(axis=1))


@primitive
def cross_entropy(
    logits: SparseTensor | ArrayLike,
    targets: ArrayLike,
    *,
    class_weights: ArrayLike | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> mx.array:
    """The float32 cross-entropy of each row's softmax, as PyTorch's ``cross_entropy`` defines it.

    A label that is out of range is a ValueError, or NaN if ``mx.compile`` is tracing it.

    Args:
        logits: A tensor or an ``(N, classes)`` matrix of scores.
        targets: ``(N,)`` integer labels, or ``(N, classes)`` chances.
        class_weights: A ``(classes,)`` factor for each class's term.
        ignore_index: A label whose rows count for nothing.
        label_smoothing: The share of each target that is spread evenly over all classes.
        reduction: ``'none'`` for ``(N,)`` losses, ``'sum'``, or ``'mean'``. The mean is over the
            labels' weights, or over the rows for chances. It is 0 if no row counts.
    """
    scores = values_of(logits if isinstance(logits, SparseTensor) else as_array(logits, "logits"))
    (rows, classes), reduction = (
        scores.shape,
        choice(reduction, ("none", "sum", "mean"), "reduction"),
    )
    if not classes:
        raise ValueError(f"logits must have at least one class, got shape {scores.shape}")
    if not (isinstance(label_smoothing, numbers.Real) and 0 <= label_smoothing <= 1):
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing!r}")
    ignored = integer(ignore_index, "ignore_index", -INT32_MAX)
    weights = (
        None if class_weights is None else per_channel(class_weights, classes, "class_weights")
    )
    given = as_array(targets, "targets")
    labelled = given.shape == (rows,) and (mx.issubdtype(given.dtype, mx.integer) or not rows)
    if labelled:
        given = _labels(targets, classes, ignored)
    elif given.shape == scores.shape:
        dtype = mx.result_type(scores, given)
        scores, given = scores.astype(dtype), given.astype(dtype)
    else:
        raise ValueError(
            f"targets must be ({rows},) integers or {scores.shape} chances, got {given.dtype} "
            f"{given.shape}"
        )
    losses = kernels.cross_entropy(scores, given, weights, float(label_smoothing), ignored)
    if reduction != "mean":
        return losses if reduction == "none" else _total(losses)
    if not labelled:
        return _total(losses) / max(rows, 1)
    counts = mx.not_equal(given, ignored)
    if weights is None:
        return _total(losses) / mx.maximum(counts.sum(), 1)
    counted = _total(counts * weights[mx.stop_gradient(mx.clip(given, 0, classes - 1))])
    return _total(losses) / mx.where(mx.equal(counted, 0), 1, counted)
