"""AdamW as one kernel over all parameters."""

from typing import Any

import mlx.core as mx
from mlx import optimizers

from ...kernels import AdamLaw, adam_step


class FusedAdamW(optimizers.AdamW):
    """MLX's ``AdamW``, with its arguments and its state, at a fraction of the cost on a CPU.

    Each float32 array takes one kernel in place of a dozen passes. ``fit`` and ``train_step`` give
    it all parameters as one vector, and so one kernel serves a whole model.

    Args:
        learning_rate: A number or a schedule.
        betas: What the two running means keep of themselves.
        eps: Keeps the divisor from 0.
        weight_decay: A weight loses this times the learning rate of itself in each step.
        bias_correction: Whether the means are corrected for starting at 0.
    """

    def apply_gradients(self, gradients: dict[Any, Any], parameters: dict[Any, Any]) -> Any:
        """The ``parameters`` after one step down the ``gradients``, which are a tree like them."""
        self._rates: mx.array | None = None
        return super().apply_gradients(gradients, parameters)

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: dict[Any, Any]) -> Any:
        """One ``parameter`` after a step down its ``gradient``. Its ``state`` is updated."""
        arrays = parameter, gradient, state["m"], state["v"]
        if any(array.dtype != mx.float32 for array in arrays):
            return super().apply_single(gradient, parameter, state)
        if self._rates is None:
            rate = self.learning_rate.astype(mx.float32)
            first, second = (
                1 - beta**self.step if self.bias_correction else 1.0 for beta in self.betas
            )
            self._rates = mx.stack(
                [1 - rate * self.weight_decay, rate / first, mx.rsqrt(mx.array(second))]
            )
        law = AdamLaw(*self.betas, self.eps)  # type: ignore[call-arg]
        results = adam_step([*(array.reshape(-1) for array in arrays), self._rates], law)
        after, state["m"], state["v"] = (array.reshape(parameter.shape) for array in results)
        return after
