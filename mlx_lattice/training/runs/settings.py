"""What a run is asked to do."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import mlx.core as mx
import numpy as np

from ...core.points import float_triple
from ...core.types import choice, integer, positive
from ...io.options import Columns, ReadOptions
from ..scans.presets import PRESETS
from ..scans.schema import Pairs
from ..scans.units import VoxelSize, parse_units

DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}


def as_tuple(value: Any) -> Any:
    """One name, path or number, or any sequence of them, as a tuple. None stays None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, str | os.PathLike | int | float):
        return value if value is None else (value,)
    return tuple(item.item() if isinstance(item, np.generic) else item for item in value)


def pairs[T](given: Any, kind: Callable[[Any], T], name: str) -> Pairs[T]:
    """A mapping from labels, or its items, or text such as ``252=10,3=5``, as sorted pairs."""
    if isinstance(given, str):
        given = [[side.strip() for side in item.split("=", 1)] for item in given.split(",")]
    try:
        found = [
            (int(k), kind(v)) for k, v in (given.items() if isinstance(given, Mapping) else given)
        ]
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be pairs such as LABEL=VALUE,LABEL=VALUE") from None
    if len(dict(found)) < len(set(found)):
        raise ValueError(f"{name} gives one label twice")
    return tuple(sorted(set(found), key=lambda pair: pair[0]))


@dataclass(frozen=True)
class Settings:
    """What a run is asked to do. What is left as None is chosen from the scans.

    Args:
        scans: Labelled files and folders to train on.
        val: Others to score, during training too.
        holdout: The share of each scan that is scored after training, and never looked at before.
        label_field: The field with the labels; by default one such as ``classification``.
        features: Fields, and the computed ``'height'``.
        classes: The labels to learn; by default all that are not negative.
        ignore_label: A label that is no class.
        voxel_size: One edge or three, in metres.
        preset: ``'airborne'``, ``'indoor'`` or ``'driving'``.
        units: Of the positions, such as ``'ft'``; by default the file's own, or else metres.
        class_map: For some labels, the label that they count as.
        widths: The channels of each level of the network.
        depth: The blocks of each stage.
        steps: Of the optimizer.
        crops: In a step, for each rank.
        crop_voxels: In a typical crop.
        learning_rate: At its peak.
        dtype: Of the features. Weights and sums stay float32.
        sync_batch_norm: Whether ranks share their batch statistics.
        seed: For the weights and the crops.
        model: A segmentation model of the registry.
        model_config: Further arguments for it, as a mapping or as JSON text.
        init: A run whose network, features and weights to start from.
        class_names: A mapping from labels to names, or one name for each class in order.
        score_every: The steps between two scorings of ``val``; by default a tenth of all.
        columns: Of text, ``.bin`` and ``.npy`` scans: how many there are, or all their names.
        delimiter: Of text scans.
        decimal: The decimal mark of text scans.
        encoding: Of text scans.
    """

    scans: tuple[str, ...]
    val: tuple[str, ...] = ()
    holdout: float = 0.0
    label_field: str | None = None
    features: tuple[str, ...] | None = None
    classes: tuple[int, ...] | None = None
    ignore_label: int | None = None
    voxel_size: VoxelSize | None = None
    widths: tuple[int, ...] = (24, 32, 48, 64, 64)
    depth: int = 1
    steps: int = 620
    crops: int = 4
    crop_voxels: int = 4500
    learning_rate: float = 4e-3
    dtype: str = "float32"
    sync_batch_norm: bool = False
    seed: int = 0
    model: str = "MinkUNet"
    model_config: Any = "{}"
    init: str | None = None
    preset: str | None = None
    units: str | None = None
    class_map: Any = ()
    class_names: Any = ()
    score_every: int | None = None
    columns: Columns = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        values = vars(self)
        values |= {name: as_tuple(values[name]) for name in ("features", "classes", "widths")}
        values |= {name: tuple(map(str, as_tuple(values[name]))) for name in ("scans", "val")}
        values |= asdict(ReadOptions(**self.reading))
        values["init"] = self.init and os.fspath(self.init)
        values["class_map"] = pairs(self.class_map, int, "class_map")
        values["class_names"] = _names(self.class_names)
        values["model_config"] = _config(self.model_config)
        if self.voxel_size is not None:
            values["voxel_size"] = float_triple(self.voxel_size, "voxel_size")
        for name in ("depth", "steps", "crops", "crop_voxels"):
            integer(getattr(self, name), name, 1)
        integer(1 if self.score_every is None else self.score_every, "score_every", 1)
        integer(self.seed, "seed")
        positive(self.learning_rate, "learning_rate")
        choice(self.dtype, DTYPES, "dtype")
        choice(self.preset or "airborne", PRESETS, "preset")
        parse_units(self.units or "m")
        for size in self.voxel_size or ():
            positive(size, "voxel_size")

    @property
    def reading(self) -> dict[str, Any]:
        """The keywords for ``io.read_points``."""
        return {field.name: getattr(self, field.name) for field in fields(ReadOptions)}


def _names(given: Any) -> tuple[Any, ...]:
    if isinstance(given, str) and "=" not in given:
        given = [name.strip() for name in given.split(",")]
    if not isinstance(given, str | Mapping) and all(isinstance(name, str) for name in given):
        return tuple(given)
    return pairs(given, str, "class_names")


def named_classes(given: Any, classes: tuple[int, ...]) -> Pairs[str]:
    names = _names(given)
    if not names or not isinstance(names[0], str):
        return names
    if len(names) != len(classes):
        raise ValueError(f"expected a name for each of the classes {classes}, got {len(names)}")
    return tuple(zip(classes, names))


def _config(given: Any) -> str:
    try:
        return json.dumps(
            dict(json.loads(given) if isinstance(given, str) else given), sort_keys=True
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"model_config must be a JSON object: {error}") from None


def settings_record(settings: Settings, format_version: int) -> dict[str, Any]:
    record = asdict(settings)
    return (
        record if format_version > 1 else dict(list(record.items())[: list(record).index("model")])
    )
