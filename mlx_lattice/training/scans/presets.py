"""The voxels, crops and features that suit each kind of scan."""

from dataclasses import dataclass

import numpy as np

from .overview import Overview
from .units import VoxelSize, voxel_size_for


@dataclass(frozen=True)
class Preset:
    """For one kind of scan.

    Attributes:
        least_width: Of a voxel, in metres. Finer ones would show the network too little at once.
        flatness: A voxel's width over its height.
        even: Whether the density is even, so that crops can all have one radius.
        tilt: The steepest slope that augmentation adds.
        intensity: How often a crop goes without it, and how far it strays otherwise, in deviations.
            From the air it says little of a class and much of a place, which a model would learn.
        surface: The same for the roughness and the tilt of the surface.
    """

    least_width: float
    flatness: float
    even: bool
    tilt: float
    intensity: tuple[float, float] = (0.15, 0.2)
    surface: tuple[float, float] = (0.1, 0.1)

    def voxel_size(self, spacing: float) -> VoxelSize:
        width = max(voxel_size_for(spacing)[0], self.least_width)
        return width, width, float(f"{width / self.flatness:.4g}")


PRESETS = {
    "airborne": Preset(0, 4, even=True, tilt=0.1, intensity=(0.5, 0.7), surface=(0.2, 0.15)),
    "indoor": Preset(0.04, 1, even=False, tilt=0.02),
    "driving": Preset(0.1, 3, even=False, tilt=0.02, intensity=(0.05, 0.1)),
}


def kind_of(overview: Overview) -> str:
    """A sweep thins out around the origin; a room is small, low and dense."""
    xyz = overview.in_metres(overview.sample.xyz)
    if len(xyz := xyz[xyz.any(axis=1)]) < 100:
        return "airborne"
    low, high = np.quantile(xyz, [0.005, 0.995], axis=0)
    near, far = np.quantile(np.hypot(xyz[:, 0], xyz[:, 1]), [0.5, 0.99])
    around = (low[:2] < 0).sum() + (high[:2] > 0).sum() >= 3 and abs(np.median(xyz[:, 2])) < 5
    if around and 15 < far < 300 and far > 2.5 * near:
        return "driving"
    extent = high - low
    small = 1 < extent[2] < 8 and extent[:2].max() < 60
    return "indoor" if small and 0 < overview.spacing < 0.1 else "airborne"
