"""Weights that change with spikes."""

import math
import threading
from collections import deque
from typing import Any

import mlx.core as mx

from ..core.types import as_array, host
from ..kernels import FLOATS, Segments, Update, event_update, is_traced, may_be_in_transform
from .matrix import BinaryArray
from .units import Unit, converted, split


class Readers:
    """The latest products of some weights. An update that runs after them can take their buffer."""

    def __init__(self) -> None:
        self._latest = deque[tuple[int, mx.array]](maxlen=2)

    def add(self, product: mx.array, weights: mx.array) -> None:
        if product.ndim == 1 and (not may_be_in_transform() or is_traced(weights)):
            self._latest.append((threading.get_ident(), product.__copy__()))

    def before(self, value: mx.array) -> mx.array:
        own = [product for thread, product in self._latest if thread == threading.get_ident()]
        return mx.depends([value], own)[0] if own else value

    def __reduce__(self) -> tuple[Any, ...]:
        return Readers, ()


def _in(unit: Unit, value: Any) -> Any:
    return converted(*split(value), unit)


def _bound(value: Any, unit: Unit, default: float, name: str) -> float:
    if value is None:
        return default
    magnitude, own = split(value)
    if not isinstance(magnitude, int | float):
        magnitude = host(magnitude, name)
        if magnitude.size != 1:
            raise ValueError(f"{name} must be one number")
        magnitude = magnitude.item()
    return 0.0 if magnitude == 0 and own is None else float(converted(magnitude, own, unit))


def updated(
    weights: mx.array,
    unit: Unit,
    segments: Segments,
    by_segment: bool,
    readers: Readers,
    spikes: Any,
    trace: Any,
    bounds: tuple[Any, Any],
) -> mx.array:
    """The weights after the ``spikes`` of the segments, or else of the rows that they name."""
    fired, gains = BinaryArray(spikes).value, as_array(_in(unit, trace), "the trace")
    if gains.dtype == mx.bool_ and fired.dtype != mx.bool_:
        raise ValueError("the trace is boolean and the spikes are not; are they swapped?")
    sizes = (segments.count, segments.sources)[:: 1 if by_segment else -1]
    if (fired.shape, gains.shape) != ((sizes[0],), (sizes[1],)) or gains.dtype == mx.complex64:
        raise ValueError(
            f"expected spikes of shape ({sizes[0]},) and a real trace of shape ({sizes[1]},), got "
            f"{fired.shape} and {gains.shape}"
        )
    low, high = (
        _bound(bounds[0], unit, -math.inf, "w_min"),
        _bound(bounds[1], unit, math.inf, "w_max"),
    )
    if not low <= high:
        raise ValueError(f"w_min must not exceed w_max, got {low} and {high}")
    weights = weights if weights.dtype in FLOATS else weights.astype(mx.float32)
    if weights.size != segments.edges:
        weights = mx.broadcast_to(weights, (segments.edges,))
    if not segments.edges:
        return weights
    fired = fired if fired.dtype == mx.bool_ else mx.not_equal(fired, 0)
    how = Update(segments, by_segment, low, high)
    return event_update(weights, readers.before(fired), gains.astype(mx.float32), how)
