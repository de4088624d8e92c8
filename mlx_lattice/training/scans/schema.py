"""What a model must be told of a scan, and what its answer means."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from .units import VoxelSize

type Pairs[T] = tuple[tuple[int, T], ...]

_FIRST_VERSION = (
    "label_field",
    "classes",
    "features",
    "mean",
    "deviation",
    "voxel_size",
    "spacing",
)


@dataclass(frozen=True)
class Schema:
    """How a scan becomes the network's input, and its output a label.

    Args:
        label_field: The field that holds the labels.
        classes: The label that each of the network's scores stands for.
        features: Fields, and computed features such as ``height``, in the order of the input.
        mean: Of each input channel, which is subtracted.
        deviation: Of each input channel, which it is divided by.
        voxel_size: The edges of a voxel.
        spacing: Of the training points, to notice other units; 0 if it is not known.
        version: What the features mean. In 1, fields and positions count as they are stored, and
            ``height`` is above the lowest point. In 2, positions are in metres, intensity and
            colour are free of the sensor's scale, and ``height`` passes over low noise.
        preset: The kind of scan: ``'airborne'``, ``'indoor'`` or ``'driving'``.
        limits: For each input channel, the lowest and the highest value that is not a no-data mark.
        class_map: Pairs of a label in the files and the label that it counts as.
        class_names: Pairs of a label and its name.
        any_density: Whether the model was trained for scans of any point spacing.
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


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def schema_from(record: Mapping[str, Any]) -> Schema:
    schema = Schema(**{name: _tuples(value) for name, value in record.items()})
    if schema.version not in (1, 2):
        raise ValueError(f"the schema has version {schema.version}; upgrade mlx-lattice")
    return schema


def schema_record(schema: Schema, format_version: int) -> dict[str, Any]:
    return {k: v for k, v in asdict(schema).items() if format_version > 1 or k in _FIRST_VERSION}
