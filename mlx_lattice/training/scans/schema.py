"""What a model must be told of a scan, and what its answer means."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from ...clouds.units import units_in_words
from ...io import PointCloud

type Pairs[T] = tuple[tuple[int, T], ...]
type VoxelSize = tuple[float, float, float]


class Recipe(NamedTuple):
    """What one version of a schema means.

    Attributes:
        reads_meanings: Whether units, withheld points and the scales of sensors count. Otherwise
            all is taken as it is stored, and training disturbs neither slopes nor sensors.
        has_shared_grid: Whether all scans share one grid, or each starts at its lowest corner.
        finds_terrain: Whether ``height`` passes over noise, and tells of terrain and surface.
        height_columns: The values in ``height``.
        fewest_points: A scan with fewer is not trained on, unless all are that small.
        weight_power: The power of ``class_weights``.
        levels_terrain: Whether ``height`` comes from openings up to 240 voxels wide, and the
            network sees the points with the lie of the land taken out.
        corrects_scale: Whether metres are those of the ground, and not of the map.
        varies_shapes: Whether training thins and bends the crops, if their preset asks for that.
        skips_raw_scans: Whether a scan that has only LAS's class 0 counts as one without labels.
    """

    reads_meanings: bool
    has_shared_grid: bool
    finds_terrain: bool
    height_columns: int
    fewest_points: int
    weight_power: float
    levels_terrain: bool = False
    corrects_scale: bool = False
    varies_shapes: bool = False
    skips_raw_scans: bool = False

    def units_in_words(self, cloud: PointCloud, units: str | None) -> str:
        if not (units or self.reads_meanings):
            return "the unit of the training scans, as this model assumes"
        return units_in_words(cloud, units, self.corrects_scale)


_FIRST = Recipe(False, False, False, height_columns=4, fewest_points=1, weight_power=0.4)
_SECOND = Recipe(True, True, True, height_columns=11, fewest_points=32, weight_power=0.3)
_LATER = _SECOND._replace(corrects_scale=True, skips_raw_scans=True)
RECIPES = {
    1: _FIRST,
    2: _SECOND,
    3: _LATER._replace(height_columns=21, levels_terrain=True),
    4: _LATER._replace(varies_shapes=True),
}
NEWEST = max(RECIPES)
"""That of a new run. From one scan, version 3 learns roofs that transfer less well."""


@dataclass(frozen=True)
class Schema:
    """How a scan becomes the network's input, and its output a label.

    Args:
        label_field: The field that holds the labels.
        classes: The label that each of the network's scores stands for.
        features: Fields, and computed features such as ``height``, in the order of the input.
        mean: The mean of each input channel, which is subtracted.
        deviation: The deviation of each input channel, which it is divided by.
        voxel_size: The edges of a voxel.
        spacing: The spacing of the training points, to notice other units; 0 if it is not known.
        version: What the features mean. In 1, fields and positions count as they are stored, and
            ``height`` is above the lowest point. In 2, positions are in metres, intensity and
            colour are free of the sensor's scale, and ``height`` passes over low noise. In 3,
            ``height`` also tells of the terrain far around, and voxels follow the lie of the land.
            4 is like 2. Both 3 and 4 correct a projection's scale.
        preset: The kind of scan: ``'airborne'``, ``'indoor'`` or ``'driving'``.
        limits: For each input channel, the lowest and the highest value that is not a no-data mark.
        class_map: Pairs of a label in the files and the label that it counts as.
        class_names: Pairs of a label and its name.
        any_density: Whether the model was trained for scans of any point spacing.
        training_units: The units that the training scans were said to be in. Unless they are
            metres, a scan that names no unit is refused.
        noise_classes: The classes for which a scan's own marks of noise count for more than the
            model's.
    """

    label_field: str
    classes: tuple[int, ...]
    features: tuple[str, ...]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    voxel_size: VoxelSize
    spacing: float = 0.0
    version: int = 1
    preset: str = "airborne"
    limits: tuple[tuple[float, float], ...] = ()
    class_map: Pairs[int] = ()
    class_names: Pairs[str] = ()
    any_density: bool = False
    training_units: str | None = None
    noise_classes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.version not in RECIPES:
            raise ValueError(f"the schema has version {self.version}; upgrade mlx-lattice")
        if len(self.deviation) != len(self.mean):
            raise ValueError("the schema needs one deviation for each mean")

    @property
    def recipe(self) -> Recipe:
        """What its version means."""
        return RECIPES[self.version]


def schema_from(record: Mapping[str, Any]) -> Schema:
    return msgspec.convert(record, Schema)
