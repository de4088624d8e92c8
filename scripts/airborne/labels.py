"""The model's classes, and the labels of points that may be of several."""

import numpy as np

from .land import Array

NAMES = {
    1: "other",
    2: "ground",
    3: "low vegetation",
    4: "medium vegetation",
    5: "high vegetation",
    6: "building",
    7: "low noise",
    18: "high noise",
}
UNKNOWN, LOW_NOISE, HIGH_NOISE = 0, 7, 18
GROUND_OR_GRASS, NEAR_GROUND, STRUCTURE, NO_BUILDING, ANY_OBJECT = 100, 101, 102, 110, 120
"""The last two count up with the three heights of vegetation."""

LABEL_SETS = {
    GROUND_OR_GRASS: (2, 3),
    NEAR_GROUND: (1, 2, 3),
    STRUCTURE: (1, 6),
    **{NO_BUILDING + i: (1, 3 + i) for i in range(3)},
    **{ANY_OBJECT + i: (1, 3 + i, 6) for i in range(3)},
}
CLEAR = 0.2
"""The height from which a point is surely no ground."""


def storey(height: Array) -> Array:
    """0, 1 or 2, for low, medium and high vegetation."""
    return np.digitize(height, (0.5, 1.5))


def vegetation(height: Array) -> Array:
    return np.where(height < CLEAR, GROUND_OR_GRASS, 3 + storey(height))
