"""Evenly spread numbers with no period, which a scanner's beams would fall in step with."""

import math

import numpy as np

from ...kernels import Array

GOLDEN = (math.sqrt(5) - 1) / 2


def even_draws(start: int, count: int) -> Array:
    """The ``count`` numbers from 0 to 1 that follow the first ``start``."""
    return np.arange(start, start + count) * GOLDEN % 1
