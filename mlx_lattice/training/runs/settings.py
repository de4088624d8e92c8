"""What a run is asked to do."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import InitVar, asdict, dataclass, replace
from numbers import Real
from typing import Any

from ... import defaults
from ...clouds.units import parse_units
from ...core.points import float_triple
from ...core.types import as_tuple, choice, integer, positive
from ...io.options import Columns, ReadOptions
from ..scans.schema import Pairs, Schema, VoxelSize

type LabelPairs[T] = Mapping[int, T] | Iterable[tuple[int, T]] | str

_NOT_GIVEN: Any = None
_MOST_CROPS, _MOST_LEVELS = 4096, 30
_NETWORK = ("model", "model_config", "widths", "depth")
_INPUT = ("features", "voxel_size", "preset")
_FREE_ON_RESUME = ("scans", "val", "steps", "score_every")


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
    """What a run is asked to do. None means that a setting is not given.

    A resumed run then keeps its own, and ``init`` lends its network. Otherwise it is the default
    below, which the attribute holds, or it is chosen from the scans.

    Args:
        scans: Labelled files and folders to train on.
        val: Other scans to score, during training too.
        holdout: The share of each scan that is scored after training, and never looked at before.
        label_field: The field with the labels; by default one such as ``classification``.
        features: Fields, and the computed ``'height'``.
        classes: The labels to learn; by default all that are not negative.
        ignore_label: A label that is no class.
        voxel_size: One edge or three, in metres.
        preset: ``'airborne'``, ``'indoor'`` or ``'driving'``.
        units: The unit of the positions, such as ``'ft'``; by default the file's own, or metres.
        class_map: For some labels, the label that they count as.
        widths: The channels of each level of the network; by default 16, 32, 32, 48 and 48.
        depth: The blocks of each stage; by default 1.
        steps: The optimizer's steps; by default 1,100.
        crops: The crops in a step, for each rank; by default 4.
        crop_voxels: The voxels in a typical crop; by default 4,500.
        learning_rate: The rate at its peak; by default 0.004.
        dtype: The type of the features; by default ``'float32'``, which weights and sums keep.
        sync_batch_norm: Whether ranks share their batch statistics.
        seed: The seed of the weights and the crops; by default 0.
        model: A registered segmentation model, or its name; by default ``'MinkUNet'``.
        model_config: Further arguments for it, as a mapping or as JSON text.
        init: A run whose network, features and weights to start from.
        class_names: A mapping from labels to names, or one name for each class in order.
        score_every: The steps between two scorings of ``val``; by default a tenth of all.
        columns: The number or the names of the columns of text, ``.bin`` and ``.npy`` scans.
        delimiter: The delimiter of text scans.
        decimal: The decimal mark of text scans.
        encoding: The encoding of text scans.
    """

    scans: tuple[str, ...]
    val: tuple[str, ...] = _NOT_GIVEN
    holdout: float = _NOT_GIVEN
    label_field: str | None = None
    features: tuple[str, ...] | None = None
    classes: tuple[int, ...] | None = None
    ignore_label: int | None = None
    voxel_size: VoxelSize | None = None
    widths: tuple[int, ...] = _NOT_GIVEN
    depth: int = _NOT_GIVEN
    steps: int = _NOT_GIVEN
    crops: int = _NOT_GIVEN
    crop_voxels: int = _NOT_GIVEN
    learning_rate: float = _NOT_GIVEN
    dtype: str = _NOT_GIVEN
    sync_batch_norm: bool = _NOT_GIVEN
    seed: int = _NOT_GIVEN
    model: str = _NOT_GIVEN
    model_config: str = _NOT_GIVEN
    init: str | None = None
    preset: str | None = None
    units: str | None = None
    class_map: LabelPairs[int] = _NOT_GIVEN
    class_names: LabelPairs[str] | Sequence[str] = _NOT_GIVEN
    score_every: int | None = None
    columns: Columns = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    _filled: InitVar[Mapping[str, Any] | None] = None  # which dataclasses.replace passes on

    def __post_init__(self, _filled: Mapping[str, Any] | None) -> None:
        values, earlier = vars(self), _filled or {}
        given = {name for name, value in values.items() if value is not None}
        given -= {name for name, default in earlier.items() if values[name] is default}
        filled = [name for name in defaults.SETTINGS if name not in given]
        values |= {name: defaults.SETTINGS[name] for name in filled}
        values |= {name: as_tuple(values[name]) for name in ("features", "classes", "widths")}
        values |= {name: tuple(map(str, as_tuple(values[name]))) for name in ("scans", "val")}
        values["_given"] = given if self.scans else given - {"scans"}
        checked = ReadOptions(**self.reading)
        values |= {name: getattr(checked, name) for name in defaults.READING}
        values["init"] = self.init and os.fspath(self.init)
        values["model"] = getattr(self.model, "__name__", self.model)
        values["class_map"] = pairs(self.class_map, int, "class_map")
        values["class_names"] = _names(self.class_names)
        values["model_config"] = _config(self.model_config)
        if self.voxel_size is not None:
            values["voxel_size"] = float_triple(self.voxel_size, "voxel_size")
        for name in ("depth", "steps", "crop_voxels"):
            integer(getattr(self, name), name, 1)
        integer(self.crops, "crops", 1, _MOST_CROPS)
        integer(len(self.widths), "the number of widths", 0, _MOST_LEVELS)
        integer(1 if self.score_every is None else self.score_every, "score_every", 1)
        integer(self.seed, "seed")
        positive(self.learning_rate, "learning_rate")
        choice(self.dtype, defaults.DTYPES, "dtype")
        choice(self.preset or "airborne", defaults.PRESETS, "preset")
        parse_units(self.units or "m")
        for size in self.voxel_size or ():
            positive(size, "voxel_size")
        for width in self.widths:
            integer(width, "each of the widths", 1)
        for label in (*(self.classes or ()), self.ignore_label or 0):
            integer(label, "a class or ignore_label", -(2**63), 2**63 - 1)
        if not (isinstance(self.holdout, Real) and 0 <= self.holdout < 1):
            raise ValueError(f"holdout must be at least 0 and below 1, got {self.holdout!r}")
        values["_filled"] = {name: values[name] for name in filled}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A filled default is known by its identity, which a pickled number loses."""
        vars(self).update(state, _filled={name: state[name] for name in state["_filled"]})

    @property
    def reading(self) -> dict[str, Any]:
        """The keywords for ``io.read_points``."""
        return {name: getattr(self, name) for name in defaults.READING}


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


def given_settings(settings: Settings) -> dict[str, Any]:
    """Those that the caller named."""
    return {
        name: value for name, value in asdict(settings).items() if name in vars(settings)["_given"]
    }


def _check_kept(asked: Mapping[str, Any], earlier: Settings, schema: Schema, doing: str) -> None:
    """A setting may also name what the earlier run chose from its scans."""
    for name, value in asked.items():
        had = getattr(earlier, name)
        had = getattr(schema, name, None) if had is None else had
        if value != had:
            raise ValueError(f"cannot {doing} with {name}={value}: the run has {had}")


def resumed(asked: Mapping[str, Any], earlier: Settings, schema: Schema) -> Settings:
    """The earlier run's settings, with those of ``asked`` that may change."""
    free = {name: value for name, value in asked.items() if name in _FREE_ON_RESUME}
    _check_kept({k: v for k, v in asked.items() if k not in free}, earlier, schema, "resume")
    return replace(earlier, **free)


def fine_tuning(asked: Mapping[str, Any], start: Settings, schema: Schema) -> Settings:
    """Settings that keep the network of ``start``, and its input."""
    fixed = {name: value for name, value in asked.items() if name in (*_NETWORK, *_INPUT)}
    inherited = replace(start, **{name: getattr(schema, name) for name in _INPUT})
    _check_kept(fixed, inherited, schema, f"start from {asked['init']}")
    return Settings(**{**asked, **{name: getattr(start, name) for name in _NETWORK}})
