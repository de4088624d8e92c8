"""What both sides of the spiking benchmarks compute. It needs only NumPy.

The balanced network is benchmark 1 of Brette et al. (2007): 4,000 conductance-based neurons, four
fifths of them excitatory, 2% connected, in steps of 0.1 ms.
"""

import math
from collections.abc import Callable
from typing import Any

NEURONS, EXCITATORY, CONNECTED, STEPS = 4000, 3200, 0.02, 1000
WEIGHTS = 0.6, 6.7  # excitatory and inhibitory, over the leak's conductance
BOUNDS = 0.0, 1.0  # of the plastic weights

_DT, _TAU, _DRIVE, _REST, _THRESHOLD, _INHIBITORY_REVERSAL = 0.1, 20.0, 20.0, -60.0, -50.0, -80.0
_REFRACTORY = 50.0  # steps


def balanced_step(state: Any, excited: Any, inhibited: Any, where: Callable[..., Any]) -> Any:
    """``state`` is potential, two conductances, the steps left to rest, and the spikes."""
    potential, excitation, inhibition, resting, _ = state
    excitation = excitation * math.exp(-_DT / 5) + excited
    inhibition = inhibition * math.exp(-_DT / 10) + inhibited
    current = (
        _REST
        + _DRIVE
        - potential
        - excitation * potential
        + inhibition * (_INHIBITORY_REVERSAL - potential)
    )
    potential = where(resting > 0, _REST, potential + current * (_DT / _TAU))
    spikes = potential >= _THRESHOLD
    return potential, excitation, inhibition, where(spikes, _REFRACTORY, resting - 1), spikes
