"""Layers of spiking networks."""

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import mlx.core as mx
from mlx import nn

from ..core.types import as_array, choice, integer, positive
from ..events import spike
from ..events.matrix import Matrix
from ..events.surrogates import SURROGATES
from ..kernels import FLOATS, alias, known_same, may_be_in_transform


class EventLinear(nn.Module):
    """``x @ matrix``, where the matrix's weights are parameters and its connections are fixed.

    It maps ``(pre,)`` or ``(batch, pre)`` to ``(post,)`` or ``(batch, post)``. A ``BinaryArray``
    counts each non-zero as 1, and a plain array counts by its values.

    Args:
        matrix: A ``(pre, post)`` matrix of ``events``. The parameters are named as in its
            ``parameters()``: ``weight``, or ``loc`` and ``scale``, or ``low`` and ``high``.
        bias: Whether to add a learned ``(post,)`` vector.
    """

    def __init__(self, matrix: Matrix, bias: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        if not isinstance(matrix, Matrix):
            raise ValueError(
                f"expected a matrix of mlx_lattice.events, got {type(matrix).__name__}"
            )
        self._matrix: Any = matrix
        self._last = SimpleNamespace(weights=matrix.parameters())  # a dict would be module state
        for name, value in self._last.weights.items():
            self[name] = (
                alias(value)
                if mx.issubdtype(value.dtype, mx.floating)
                else value.astype(mx.float32)
            )
        if bias:
            if matrix.unit is not None:
                raise ValueError("a matrix with a unit takes no bias, whose unit is not known")
            self.bias = mx.zeros(matrix.shape[1])

    @property
    def matrix(self) -> Any:
        """The matrix with the weights that the layer has now."""
        given = self._last.weights
        if all(known_same(self[name], value) for name, value in given.items()):
            return self._matrix
        matrix = self._matrix.with_data(*(self[name] for name in given))
        if not may_be_in_transform():  # it may then reorder its weights for later calls
            self._matrix = matrix
            self._last = SimpleNamespace(weights={name: alias(self[name]) for name in given})
        return matrix

    def _extra_repr(self) -> str:
        return repr(self._matrix)

    def __call__(self, x: Any) -> Any:
        y = self.matrix.__rmatmul__(x)
        return y + self.bias.astype(y.dtype) if "bias" in self else y


class LIFState(NamedTuple):
    """Each neuron's ``potential``, and the steps that it is still ``resting`` after a spike."""

    potential: mx.array
    resting: mx.array


class LIF(nn.Module):
    """One step of leaky integrate-and-fire neurons: ``(spikes, state) = cell(current, state)``.

    The potential decays towards 0 and gains the current: ``v = v * exp(-dt / tau) + current``.
    The spikes are floats shaped like the current, with a surrogate gradient; none passes through
    the reset. Leave the state out at the first step. It is float32, since small currents would be
    lost in half precision.

    Args:
        tau: The time constant of the decay.
        threshold: The potential at which a neuron fires.
        reset: The potential after a spike, or None to subtract the threshold.
        dt: The length of a step, in the unit of ``tau``.
        refractory: The steps after a spike in which a neuron ignores its current.
        surrogate: The shape of the gradient, one of those of ``events.spike``.
        width: Of that shape, in the unit of the potential.
    """

    def __init__(
        self,
        tau: float = 10.0,
        threshold: float = 1.0,
        reset: float | None = 0.0,
        *,
        dt: float = 1.0,
        refractory: int = 0,
        surrogate: str = "atan",
        width: float = 1.0,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.decay = math.exp(-positive(dt, "dt") / positive(tau, "tau"))
        self.threshold, self.reset = positive(threshold, "threshold"), reset
        self.refractory, self.width = integer(refractory, "refractory"), positive(width, "width")
        self.surrogate = choice(surrogate, SURROGATES, "surrogate")
        if reset is not None and not reset < threshold:
            raise ValueError(f"reset must lie below the threshold {threshold}, got {reset}")

    def __call__(self, current: Any, state: LIFState | None = None) -> tuple[mx.array, LIFState]:
        current = as_array(current, "current")
        before, resting = state or (mx.zeros(current.shape), mx.zeros(current.shape, mx.int32))
        if before.shape != current.shape:
            raise ValueError(f"the state has shape {before.shape}, and the current {current.shape}")
        potential = before * self.decay + current
        if self.refractory:
            potential = mx.where(resting > 0, before, potential)
        spikes = spike(potential - self.threshold, self.surrogate, self.width)
        if self.refractory:
            spikes = mx.where(resting > 0, 0, spikes)
            resting = mx.where(spikes > 0, self.refractory, mx.maximum(resting - 1, 0))
        after = potential - self.threshold if self.reset is None else self.reset
        state = LIFState(mx.where(spikes > 0, after, potential), resting)
        return spikes.astype(current.dtype if current.dtype in FLOATS else mx.float32), state
