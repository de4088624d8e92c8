"""Boxes that are turned about the vertical axis."""

import numbers

import mlx.core as mx
import numpy as np

from ..core.types import INT32_MAX, ArrayLike, host, integer
from ..kernels import Array, geometry, int32
from .search import batches_of


def _boxes(value: ArrayLike, name: str, from_above: bool) -> Array:
    given = host(value, name)
    if given.ndim != 2 or given.shape[1] not in (5, 7):
        raise ValueError(
            f"{name} must be (N, 7) as x, y, z, length, width, height, yaw, or (N, 5) without z "
            f"and height; got {given.shape}"
        )
    boxes = np.ones((len(given), 7))
    boxes[:, range(7) if given.shape[1] == 7 else [0, 1, 3, 4, 6]] = given
    if not (sound := (np.abs(boxes) < 1e100).all(axis=1) & (boxes[:, 3:6] >= 0).all(axis=1)).all():
        wrong = int(np.argmin(sound))
        raise ValueError(
            f"box {wrong} of {name} is not finite or has a negative size: {given[wrong]}"
        )
    if from_above:
        boxes[:, [2, 5]] = 1
    return boxes


def box_iou(
    a: ArrayLike, b: ArrayLike, *, paired: bool = False, from_above: bool = False
) -> mx.array:
    """The float32 intersection over union of each box of ``a`` with each of ``b``: ``(N, M)``.

    A box is its centre, its full sizes, and a yaw in radians that turns its length from x towards
    y. It is worked out in float64, and has no gradient. A box without volume overlaps nothing.

    Args:
        a: ``(N, 7)`` as x, y, z, length, width, height, yaw; or ``(N, 5)`` without z and height.
        b: ``(M, 7)`` or ``(M, 5)`` likewise.
        paired: Compare each box only with the one of its own number, giving ``(N,)``.
        from_above: Compare the footprints, leaving z and height out.
    """
    first, second = _boxes(a, "a", from_above), _boxes(b, "b", from_above)
    if not from_above and np.shape(a)[1] != np.shape(b)[1]:
        raise ValueError("only one side has heights; pass from_above=True")
    if paired and len(first) != len(second):
        raise ValueError(f"paired boxes must be equally many, got {len(first)} and {len(second)}")
    if not paired and len(first) * len(second) > INT32_MAX:
        raise ValueError(f"{len(first)} times {len(second)} boxes is over the limit of 2^31 - 1")
    overlaps: mx.array = geometry.box_overlaps(first, second, bool(paired))
    return overlaps.squeeze(1) if paired else overlaps


def non_maximum_suppression(
    boxes: ArrayLike,
    scores: ArrayLike,
    threshold: float,
    *,
    batch_indices: ArrayLike | None = None,
    max_boxes: int | None = None,
    from_above: bool = False,
) -> mx.array:
    """The int32 rows of the boxes that are kept: batch by batch, from the highest score down.

    A box is dropped if its ``box_iou`` with a better one that was kept exceeds the threshold. Of
    equal scores the lower row is the better.

    Args:
        boxes: ``(N, 7)`` or ``(N, 5)``, as for ``box_iou``.
        scores: ``(N,)`` numbers, none of them NaN.
        threshold: From 0 to 1.
        batch_indices: Each box's group. Boxes of different groups never suppress each other, so
            number classes apart to keep one box for each class.
        max_boxes: The most to keep of each group.
        from_above: Compare the footprints, leaving z and height out.
    """
    checked, ranks = _boxes(boxes, "boxes", from_above), host(scores, "scores").astype(np.float64)
    if ranks.shape != (len(checked),) or np.isnan(ranks).any():
        raise ValueError(
            f"scores must be {len(checked)} numbers without NaN, got shape {ranks.shape}"
        )
    if not (isinstance(threshold, numbers.Real) and 0 <= threshold <= 1):
        raise ValueError(f"threshold must be from 0 to 1, got {threshold!r}")
    groups = batches_of(batch_indices, len(checked), "batch_indices")
    order, most = np.lexsort((-ranks, groups)), INT32_MAX if max_boxes is None else max_boxes
    kept = geometry.unsuppressed(
        checked[order], groups[order], float(threshold), integer(most, "max_boxes")
    )
    return int32(order[np.asarray(kept)])
