"""Neurons learn, by spike timing alone, to listen to the inputs that fire together.

Weights, potentials and times carry physical units. It draws raster.png, and needs the extras
``units`` and ``plot``.
"""

import math
from typing import Any

import mlx.core as mx
import numpy as np
import pint
from matplotlib.figure import Figure

from mlx_lattice.events import BinaryArray, JITCUniform

u: Any = pint.UnitRegistry()
INPUTS, TOGETHER, NEURONS, STEPS = 400, 100, 30, 2500
DT, RATE, TRACE_TAU, SYNAPSE_TAU = 1 * u.ms, 20 * u.Hz, 20 * u.ms, 5 * u.ms
REST, THRESHOLD, LEAK, CAPACITANCE = -70 * u.mV, -54 * u.mV, 10 * u.nS, 200 * u.pF
STRONGEST, GAIN, LOSS = 0.6 * u.nS, 12 * u.pS, -13 * u.pS


def decay(tau: Any) -> float:
    return math.exp(-(DT / tau).m_as(""))


def input_spikes() -> mx.array:
    """All fire at one rate, but the first hundred do half of it in volleys."""
    chance, draws = (RATE * DT).m_as(""), mx.random.uniform(shape=(INPUTS,))
    volley = mx.where(mx.random.uniform() < chance, 0.5, chance / 2)
    return draws < mx.where(mx.arange(INPUTS) < TOGETHER, volley, chance)


mx.random.seed(0)
weights = JITCUniform(0.1 * u.nS, 0.4 * u.nS, 0.5, seed=0, shape=(INPUTS, NEURONS)).tocsr()
potential, conductance = (
    u.Quantity(mx.full(NEURONS, REST.m), "mV"),
    u.Quantity(mx.zeros(NEURONS), "nS"),
)
pre_trace, post_trace, raster = mx.zeros(INPUTS), mx.zeros(NEURONS), []
for _ in range(STEPS):
    pre = input_spikes()
    conductance = conductance * decay(SYNAPSE_TAU) + BinaryArray(pre) @ weights
    current = LEAK * (REST - potential) - conductance * potential
    potential = potential + current * (DT / CAPACITANCE)
    post = potential.m >= THRESHOLD.m
    potential = u.Quantity(mx.where(post, REST.m, potential.m), "mV")

    pre_trace = pre_trace * decay(TRACE_TAU) + pre
    weights = weights.update_on_pre(pre, LOSS * post_trace, 0, STRONGEST)
    weights = weights.update_on_post(GAIN * pre_trace, post, 0, STRONGEST)
    post_trace = post_trace * decay(TRACE_TAU) + post
    raster.append(mx.concatenate([pre, post]))
    mx.eval(raster[-1], weights.data.m, potential.m, pre_trace, post_trace)

by_input = np.array(weights.sum(axis=1).m_as("nS")) / np.diff(np.array(weights.indptr))
together, apart = by_input[:TOGETHER].mean(), by_input[TOGETHER:].mean()
print(f"mean weight: {together:.2f} nS from the volleys, {apart:.2f} nS from the rest")

figure = Figure((9, 4), layout="constrained")
spikes, learned = figure.subplots(1, 2, sharey=True, width_ratios=(4, 1))
steps, cells = np.nonzero(np.array(mx.stack(raster[-500:])))
spikes.scatter(
    (steps + STEPS - 500) * DT.m, cells, s=1, c=np.where(cells < INPUTS, "#555555", "#d1495b")
)
spikes.set(xlabel="time (ms)", ylabel="inputs, and in red the neurons")
learned.scatter(by_input, np.arange(INPUTS), s=3)
learned.set(xlabel="mean weight (nS)")
figure.savefig("raster.png")
assert together > 1.5 * apart
