"""One optimizer step, on one machine or summed over several."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.optimizers import Optimizer
from mlx.utils import tree_map

from ...kernels import alias, concatenate
from ...nn.arrays import ModelArrays
from .optimizer import Layout, layout_of, set_layout, update
from .ranks import Ranks
from .task import scalar_loss

_FLOAT16_LOSS_SCALE = 256.0  # keeps small gradients above float16's smallest numbers


def _snapshot(tree: Any) -> Any:
    return tree_map(lambda leaf: alias(leaf) if isinstance(leaf, mx.array) else leaf, tree)


class _Earlier:
    """A model and an optimizer as they are now, to go back to."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self.places, self.optimizer = ModelArrays(model, model), optimizer
        self._arrays, self._state = self.places.read(), _snapshot(optimizer.state)
        self._layout: Layout | None = layout_of(optimizer)

    def restore(self) -> None:
        self.places.write(self._arrays)
        self.optimizer.state = self._state
        set_layout(self.optimizer, self._layout)


@dataclass(frozen=True)
class Step:
    """A step that the model and the optimizer already hold, but whose loss is not yet known."""

    dtype: mx.Dtype
    loss: mx.array
    changed: Any
    earlier: _Earlier
    sum_over_ranks: mx.array | None

    def start(self) -> "Step":
        if self.sum_over_ranks is not None:
            # A GPU gives up on work that waits some seconds for a late rank, so the host waits.
            mx.eval(self.sum_over_ranks)
        # Apart, so that the loss can be read while the update still runs.
        mx.async_eval(self.loss)
        mx.async_eval(self.changed)
        return self

    def finish(self) -> float:
        """Wait for the loss. If it is not finite, undo this step and any later one, and raise."""
        value = float(self.loss)
        if not math.isnan(value):
            return value
        self.earlier.restore()
        advice = "use `dtype='bfloat16'` or float32, or " if self.dtype == mx.float16 else ""
        raise FloatingPointError(
            f"the loss or its gradient is NaN or infinite; {advice}lower `learning_rate`"
        )


def descend(
    model: nn.Module,
    optimizer: Optimizer,
    share: Callable[[], mx.array],
    dtype: mx.Dtype,
    ranks: Ranks,
    counts: bool = True,
) -> Step:
    """The graph of a step down the sum of the ``share()`` of every rank that ``counts``."""
    scale = _FLOAT16_LOSS_SCALE if dtype == mx.float16 else 1.0
    earlier, trainable = _Earlier(model, optimizer), ModelArrays.trainable(model)
    if not (parameters := trainable.read()):
        raise ValueError("the model has no trainable parameter; unfreeze some")

    def scaled_loss(arrays: list[mx.array]) -> mx.array:
        trainable.write(arrays)
        return scalar_loss(share()).astype(mx.float32) * scale

    try:
        loss, grads = mx.value_and_grad(scaled_loss)(parameters)
        flat = concatenate([loss, *(grad.astype(mx.float32) for grad in grads)])
        # The graph stays, since other ranks may wait on its shared statistics.
        total = ranks.total(flat if counts else mx.where(mx.array(False), flat, 0))
        flat = total if scale == 1 else total / scale
        trainable.write([p.astype(mx.float32) for p in parameters])
        update(optimizer, model, trainable, flat[1:])
        after = trainable.read()
        trainable.write([new.astype(old.dtype) for new, old in zip(after, parameters)])
    except BaseException:
        earlier.restore()
        raise
    checked = mx.where(mx.isfinite(flat.sum()), flat[0], math.nan)
    changed = earlier.places.read(), _snapshot(optimizer.state)
    return Step(dtype, checked, changed, earlier, total if ranks.group else None)
